"""Secrets stay out of what is printed, and the printed command still means the same."""

import json
import logging
import random
import shlex
import string
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_accel.cli import doctor
from vllm_accel.cli.main import main
from vllm_accel.tools import redaction


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch):
    monkeypatch.setattr(redaction, "_withheld", set())
    monkeypatch.setattr(redaction, "_printable", set())


def through_a_shell(line, **env):
    script = f'show() {{ printf "%s\\0" "$@"; }}; {line}'
    ended = subprocess.run(["/bin/sh", "-c", script], env=env, capture_output=True, text=True)
    return ended.stdout.split("\0")[:-1] if ended.returncode == 0 else None


@pytest.mark.parametrize(
    ("words", "env"),
    [
        (["--api-key", "k1", "k2", "--port", "8000"], {"API_KEY": "k1", "API_KEY_2": "k2"}),
        (["--api_key=s3cret"], {"API_KEY": "s3cret"}),
        (["--api-k", "s3cret"], {"API_K": "s3cret"}),
        (["--hf-token", "s3cret"], {"HF_TOKEN": "s3cret"}),
        (
            ["--watermark-config", '{"key": 987654, "alpha": 0.5}'],
            {"WATERMARK_CONFIG_KEY": "987654"},
        ),
        (["--a-config", '{"model": "it\'s", "password": 1234}'], {"A_CONFIG_PASSWORD": "1234"}),
        (["--watermark-config.key", "42"], {"WATERMARK_CONFIG_KEY": "42"}),
        (["--a-config", '{"sasl.password": "s3cret"}'], {"A_CONFIG_SASL_PASSWORD": "s3cret"}),
        (["--a-config", '{"users": {"s3cret": true}}'], {"A_CONFIG_USERS": '{"s3cret": true}'}),
        (["--a-config", '{"pwd": ["s3cret", 1]}'], {"A_CONFIG_PWD": "s3cret"}),
        (["--a-config", '{"pwd": "s3cret'], {"A_CONFIG": '{"pwd": "s3cret'}),
        (["--a-config.password", "--s3cret"], {"A_CONFIG_PASSWORD": "--s3cret"}),
        (["--a-config.login.type=s3cret"], {"A_CONFIG_LOGIN_TYPE": "s3cret"}),
        (["--a-config.backend", "redis://:s3cret@h"], {"A_CONFIG_BACKEND": "redis://:s3cret@h"}),
        (["--otlp-traces-endpoint", "http://a:b/c@h/a"], {"OTLP_TRACES_ENDPOINT_USER": "a:b/c"}),
        (["https://host/model?sv=1&sig=s3cret"], {"MODEL_QUERY": "sv=1&sig=s3cret"}),
    ],
)
def test_a_secret_is_read_from_a_variable_that_has_to_be_set(words, env):
    line = redaction.for_a_shell({}, ["show", *words])
    assert [value for value in env.values() if value in line] == []
    assert redaction.variables_needed(line) == list(env)
    assert through_a_shell(line, **env) == words
    assert through_a_shell(line) is None


@pytest.mark.parametrize(
    "name", ["PGPASSWORD", "REDIS_PASS", "hf_token", "AZURE_STORAGE_CONNECTION_STRING", "DB_HOST"]
)
def test_a_variable_is_referred_to_by_its_name(name):
    assert redaction.for_a_shell({name: "a=b;Key=c"}, ["x"]) == f'{name}="${{{name}:?}}" x'


@pytest.mark.parametrize("seed", range(30))
def test_secrets_under_names_that_no_list_could_know(seed, monkeypatch):
    draw = random.Random(seed)

    def name():
        return "_".join("".join(draw.choices(string.ascii_lowercase, k=7)) for _ in range(2))

    def secret():
        alphabets = [string.digits[1:], string.ascii_lowercase, string.ascii_letters + "'\"\\/+=$é"]
        secrets.append("".join(draw.choices(draw.choice(alphabets), k=draw.randint(9, 40))))
        return secrets[-1]

    secrets = []
    monkeypatch.setenv(name().upper(), secret())
    variables = {name(): secret(), f"VLLM_{name().upper()}": secret()}
    extra = {name(): secret(), name(): [secret()], name(): {name(): secret()}}
    secrets.append(str(number := draw.randint(10**5, 10**12)))
    config = {"kv_role": "kv_both", "kv_connector_extra_config": extra, name(): number}
    words = ["m", "--kv-transfer-config", json.dumps(config), f"--{name()}={secret()}"]
    words += [f"--hf-overrides.{name()}", secret(), f"--{name()}", secret(), secret()]
    redaction.remember(words, variables)
    command = redaction.for_a_shell(variables, words)
    echoes = [f"Cannot use {secrets[0]} here", repr(variables), repr(config), " ".join(words)]
    printed = "\n".join([command, *map(redaction.hidden, echoes)])
    runs = (run for value in secrets for run in (value[:9], value[-9:]))
    assert [run for run in runs if run in printed] == []
    assert printed.count("kv_both") == 3


def test_a_published_deployment_is_printed_whole():
    variables = {
        "HCCL_BUFFSIZE": "1024",
        "HCCL_OP_EXPANSION_MODE": "AIV",
        "HCCL_IF_IP": "192.0.2.1",
        "GLOO_SOCKET_IFNAME": "eth0",
        "HIP_VISIBLE_DEVICES": "0,1,2,3",
        "HF_HOME": "/my disk/hf",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "true",
        "LD_PRELOAD": "/usr/lib/libjemalloc.so.2",
        "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",
        "VLLM_ACCEL_AUX_LAYERS": "2,30,58",
        "VLLM_ACCEL_DRAFT_WINDOW": "256",
        "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION": "INT4",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    }
    words = shlex.split("""
        vllm serve org/model --host 0.0.0.0 --port 8000 --seed 1024 -tp 16 -dpl 16 -q ascend -O3
        --hf-token --max-model-len 32k --max-num-batched-tokens 16384 --gpu-memory-utilization 0.85
        --served-model-name 'my model' --tool-call-parser hermes --config serve.yaml
        -cc.cudagraph_mode=PIECEWISE --compilation-config '{"cudagraph_capture_sizes":[4,160]}'
        --speculative-config '{"method":"eagle3","model":"./d","num_speculative_tokens":3}'
        --hf-overrides '{"rope_parameters":{"rope_type":"yarn","rope_theta":1000000,"factor":4.0}}'
        --kv-transfer-config '{"kv_connector":"MooncakeConnectorV1","kv_port":"30000",
          "kv_connector_extra_config":{"prefill":{"dp_size":2,"tp_size":128}}}'
    """)
    assignments = [f"{name}={value}" for name, value in variables.items()]
    assert shlex.split(redaction.for_a_shell(variables, words)) == assignments + words


@given(st.lists(st.text(st.sampled_from("a '\"$`\\\n;*é"), max_size=5), min_size=1, max_size=3))
def test_any_other_word_stays_text(words):
    assert through_a_shell(redaction.for_a_shell({}, ["show", *words])) == words


def test_a_library_does_not_repeat_a_secret_or_a_part_of_one(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_exported")
    monkeypatch.setenv("PGPASSWORD", "postgres")
    redaction.remember(["--api-key", "changeme"], {"STORAGE": "Name=me;AccountKey=Zm9vYmFy12"})
    for text, blanked in {
        "hf_exported, at https://me:pw@host/a?sig=b.": "***, at https://***@host/a?***.",
        "api_key=['changeme'], 'PGPASSWORD': 'postgres'": "api_key=['***'], 'PGPASSWORD': '***'",
        "the key Zm9vYmFy12 is wrong": "the key *** is wrong",
        '[input_value=\'{"a": "Zm9...y12\', input_type=str]': "[input_value=***, input_type=str]",
    }.items():
        assert redaction.hidden(text) == blanked


def test_no_harmless_word_is_blanked(monkeypatch, tmp_path):
    exported = {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "true", "CONDA_ENV": "vllm", "CONTEXT": "4096"}
    for name, value in (exported | {"MINE": "org/Llama-3", "OLDPWD": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    redaction.remember(["org/Llama-3", "--a-config", '{"token": true}'], {"TEAM": "target"})
    text = f"Set a=true for the target org/Llama-3 in {tmp_path}/x: 'vllm' has max_len=4096. Why?"
    assert redaction.hidden(text) == text


@pytest.mark.parametrize(
    "words",
    [
        ["doctor", "--hf-token", "s3cret"],
        ["doctor", "--hf-token=s3cret"],
        ["doctor", "--json=s3cret"],
        ["s3cret"],
        ["--api-key", "s3cret", "check"],
        ["check", "m", "--device-memory", "s3cret"],
        ["tune", "m", "--timeout=s3cret"],
    ],
)
def test_wrong_usage_repeats_no_value(capsys, words):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert "s3cret" not in capsys.readouterr().err


def test_a_log_line_and_a_traceback_lose_their_secrets(capsys, monkeypatch):
    def run(_):
        logger = logging.Logger("of a library")
        logger.addHandler(logging.StreamHandler())
        logger.warning("Using %s", {"password": secret})
        raise RuntimeError(f"{secret} is refused")

    monkeypatch.setenv("ANYTHING", secret := "s3cret-value")
    monkeypatch.setattr(doctor, "run", run)
    assert main(["doctor"]) == 1
    errors = capsys.readouterr().err
    assert errors.startswith("Using {'password': '***'}\nTraceback")
    assert "RuntimeError: *** is refused\nvllm-accel stopped" in errors
