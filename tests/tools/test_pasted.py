"""A `vllm serve` command as it is pasted, and the variables that go to the card."""

import subprocess

import pytest

from vllm_accel.tools import pasted, variables
from vllm_accel.tools.pasted import Command
from vllm_accel.tools.serve_command import UsageError

FLAGS = ("-tp", "8", "-sc", '{"a": "$b"}')


@pytest.mark.parametrize(
    "words",
    [
        ["A=1", "B=x y", "vllm", "serve", "m", *FLAGS],
        ["--", "env", "A=1", "B=x y", "/opt/bin/vllm", "serve", "m", *FLAGS],
        ["""A=1 B="x y" vllm serve m \\\r\n  -tp 8 \\ \n -sc '{"a": "$b"}'\n"""],
        ["""# Mine\nexport A=1\nexport B='x y' && vllm serve m -tp 8""", *FLAGS[2:]],
    ],
)
def test_every_form_is_the_same_command(words):
    assert pasted.read(words) == Command("m", FLAGS, {"A": "1", "B": "x y"})


@pytest.mark.parametrize(
    "script",
    [
        "vllm serve m --port 1  # it's the usual $PORT",
        "#!/bin/sh\nset -eu\nexport HF_HOME=~/hf # big disk\n\nvllm serve ~/m a#b '~' ''\n",
        "HF_HOME=~/hf vllm serve m --chat-template 'Hi\n# Tools\n{{ a }} \\\n;' -x ';'",
        'vllm serve m "a\n# b \\$c \\\\ \\" \\d\\\ne" f\\\ng \\\n h\\ i; true',
    ],
)
def test_a_script_is_read_as_a_shell_reads_it(script, tmp_path, monkeypatch):
    (tmp_path / "vllm").write_text('#!/bin/sh\nprintf "%s\\0" "$HF_HOME" "$@"\n')
    (tmp_path / "vllm").chmod(0o755)
    monkeypatch.setenv("HOME", "/home/a b")
    environment = {"PATH": tmp_path, "HOME": "/home/a b"}
    output = subprocess.check_output(["/bin/sh", "-c", script], env=environment, text=True)
    command = pasted.read([script])
    home = command.variables.get("HF_HOME", "")
    assert [home, "serve", command.target, *command.flags] == output.split("\0")[:-1]


def test_the_target_may_be_left_to_the_flags():
    server = ["python3", "-m", "vllm.entrypoints.openai.api_server", "--model", "m"]
    assert pasted.read(server) == Command(None, ("--model", "m"))
    assert pasted.read(["my model", "--port", "1"]) == Command("my model", ("--port", "1"))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "Name a model"),
        (["vllm", "serve"], "Name a model"),
        (["docker", "run", "image", "vllm", "serve", "m"], "'docker' before 'vllm serve'"),
        (["cd /app\nvllm serve m"], "'cd' before"),
        (["vllm serve m \\\n# --a\n --port 1"], "cut off"),
        (['vllm serve m --port "$PORT"'], "only a shell can fill in"),
        (["vllm serve m > log"], "redirections"),
        (["vllm serve m -sc '{"], "never closed"),
    ],
)
def test_what_cannot_be_read_gets_its_cause(words, cause):
    with pytest.raises(UsageError, match=cause):
        pasted.read(words)


def test_only_switches_and_the_vendors_variables_go_to_a_card():
    laptops = """OMP_NUM_THREADS CUDA_VISIBLE_DEVICES HF_HOME VLLM_CACHE_ROOT VLLM_ACCEL_PLATFORM
        VLLM_HOST_IP VLLM_CPU_KVCACHE_SPACE VLLM_ACCEL_TUNING_DIR VLLM_LOGGING_LEVEL VLLM_API_KEY
        PATH TRITON_INTERPRET GLOO_SOCKET_IFNAME"""
    kept = ["HCCL_BUFFSIZE", "VLLM_ACCEL_DRAFT_LOOKUP", "VLLM_ROCM_USE_AITER"]
    exported = variables.of_this_machine(dict.fromkeys([*laptops.split(), *kept], "1"))
    assert list(variables.for_a_card(exported, "rocm")) == kept[1:]
    assert list(variables.for_a_card(exported, "ascend")) == kept[:2]
