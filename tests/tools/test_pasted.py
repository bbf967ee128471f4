"""A `vllm serve` command as it is pasted, and the variables that go to the card."""

import os
import random
import re
from contextlib import suppress
from unittest import mock

import pytest

from tests.tools import bash
from vllm_accel.tools import pasted, serve_command, variables
from vllm_accel.tools.pasted import Command
from vllm_accel.tools.serve_command import UsageError

FLAGS = ("-tp", "8", "-sc", '{"a": "$b"}')


@pytest.mark.parametrize(
    "words",
    [
        ["A=1", "B=x y", "vllm", "serve", "m", *FLAGS],
        ["--", "env", "A=1", "B=x y", "/opt/bin/vllm", "serve", "m", *FLAGS],
        ["""A=1 B="x y" vllm serve m \\\r\n  -tp 8 \\\n -sc '{"a": "$b"}'\n"""],
        ["""# Mine\nexport A=1\nexport B='x y' && vllm serve m -tp 8""", *FLAGS[2:]],
    ],
)
def test_every_form_is_the_same_command(words):
    assert pasted.read(words) == Command("m", FLAGS, {"A": "1", "B": "x y"})


SCRIPTS = [
    "vllm serve m --port 1  # it's the usual $PORT",
    "#!/bin/sh\nset -eu\nexport HF_HOME=~/hf # big disk\n\nvllm serve ~/m a#b '~' ''\n",
    "HF_HOME=~/hf vllm serve m --chat-template 'Hi\n# Tools\n{{ a }} \\\n;' -x ';'",
    'vllm serve m "a\n# b \\$c \\\\ \\" \\d\\\ne" f\\\ng \\\n h\\ i; true',
    'a=1; b="x  $a" E=1\nexport E C=$b\nC=2 true\nvllm serve m $b "$b" ${a}0 $GIVEN',
    'e=; vllm serve m ${u:-a b} "${u:-a b}" "${e-c}" ${e:-d} "${e:+f}" ${GIVEN:+"g h"} ${1:?} $e',
    'GIVEN=2; export A=1 B=2; unset B; set -a; C=3; vllm serve "$1" $2 "$@" $#',
    'n=3; vllm serve m $((8000 + n * $n)) "$(( (n + 4) / 2 % 2 ))" \'{"a": \'"$n"\'}\'',
    'a=(); b=(1 "2 3"\n 4); b+=(5); i=1; vllm serve m "${a[@]}" "${b[@]}" ${b[@]} "${b[i]}" $b',
    's="$(\n printf \'{"m": "%s"}\' "$1"\n)"; exec vllm serve m "$s" $(echo a b) > log 2>&1 &',
    'if [ "$2" -gt 9 ]; then a=1; elif [[ $1 != x ]]; then a=2; else a=3; fi; vllm serve m $a',
    'if (( $# > 2 )) || [ ! -n "$1" ]; then exit 1; fi; [ 1 = 2 ] && A=1; vllm serve m ${A:-no}',
    'case "$1" in a|b) r=1;; fi*) r=2; (r=3);; *) r=4;; esac; vllm serve m $r',
    "A=1; export A=2 B=$A 'C=a b'; A=3 vllm serve m $A",
    "for n in 1 2; do s=${s:-}$n; done; for n in 3 4; do R=$n vllm serve m $s & done; wait",
    "sysctl a || true\necho x | tee y\nmkdir d && export A=1\nnohup vllm serve m 2>&1 | tee log",
    '[ -z "${A:-}" ] || { echo vllm serve no; exit 1; }\nvllm serve yes',
]
ARGUMENTS, GIVEN = ["first one", "7"], {"HOME": "/home/a b", "GIVEN": "x y"}


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_is_read_as_bash_reads_it(script):
    arguments = ARGUMENTS if re.search(r"\$\{?[1-9#]", script) else []
    with mock.patch.dict(os.environ, GIVEN, clear=True):
        command = pasted.read([script, *arguments])
    read = ["serve", command.target, *command.flags], GIVEN | command.variables
    assert read == bash.started(script, GIVEN, arguments)


def test_what_only_a_run_could_tell_is_left_out_and_named(monkeypatch):
    monkeypatch.delenv("LD_PRELOAD", raising=False)
    script = """source /env.sh; cd /app; export IP=`hostname` LD_PRELOAD=/a:$LD_PRELOAD SURE=1
        if [ -d /fast ]; then export FAST=1; fi
        vllm serve m"""
    left_out = ("source", "cd", "$IP", "$LD_PRELOAD", "$FAST")
    assert pasted.read([script]) == Command("m", (), {"SURE": "1"}, left_out)
    with pytest.raises(UsageError, match="would lack its source"):
        serve_command.read([script])


def test_a_damaged_script_is_read_or_refused():
    seeded = random.Random(0)
    for _ in range(1000):
        text = list(seeded.choice(SCRIPTS))
        for _ in range(3):
            text[seeded.randrange(len(text))] = seeded.choice(["", *"$(){}[]'\"\\;&|<>#`\n"])
        with suppress(UsageError):
            assert "\0" not in repr(pasted.read(["".join(text), *ARGUMENTS])).replace(r"\x00", "\0")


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
        (["vllm serve m \\ \n --port 1"], "cut off"),
        (["vllm serve m \\\n# --a\n --port 1"], "cut off"),
        (['vllm serve m --port "$NO_PORT"'], "NO_PORT, which is not set"),
        (["vllm serve m --port $2", "1"], "2, which is not set"),
        (["ip=$(hostname)\nvllm serve m --host $ip"], "the output of a command"),
        (["if grep -q a b; then n=1; fi\nvllm serve m -tp ${n:-2}"], "under a condition"),
        (["[ -d m ] && vllm serve m"], "a condition"),
        (['vllm serve m -sc {"a":1,"b":2}'], "braces without quotes"),
        (["a=b/c; vllm serve ${a%/*}"], "a rare kind"),
        (["\nvllm serve m --port <port>"], "Line 2 has a <PLACEHOLDER>"),
        (["while true; do vllm serve m; done"], "'while' cannot be followed"),
        (["start() { vllm serve m; }"], "Line 1 of the script cannot be followed"),
        (["[ $# = 1 ] || exit 1\nvllm serve m"], "exits before"),
        (["(" * 2000 + " vllm serve m"], "cannot be followed|never closed"),
        (["( " * 2000 + " vllm serve m"], "nested too deeply"),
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
