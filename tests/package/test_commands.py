import subprocess
import sys

import pytest

from vllm_accel.cli.main import COMMANDS, main

HELP = """
import sys
from vllm_accel.cli.main import main
try:
    main(sys.argv[1:])
finally:
    assert not {"torch", "vllm", "transformers"} & sys.modules.keys()
"""


@pytest.mark.parametrize("command", COMMANDS)
def test_help_imports_nothing_heavy(command):
    printed = subprocess.check_output([sys.executable, "-c", HELP, command, "--help"], text=True)
    assert "--json" in printed


def test_the_demo_refuses_a_length_that_cannot_be(capsys):
    assert main(["demo", "--max-tokens", "0"]) == 2
    assert "--max-tokens must be from 1" in capsys.readouterr().err


def test_the_demo_says_why_its_model_did_not_download(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    program = "import sys, vllm_accel.cli.main as cli; sys.exit(cli.main(['demo']))"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 1
    assert "did not download" in done.stderr
    assert "Traceback" not in done.stderr
