"""Faults planted in a small package. `json.gone` stands for a module that vLLM has moved."""

import sys
import textwrap

import pytest

from vllm_accel.tools.doctor import imports

GONE = "ModuleNotFoundError: No module named 'json.gone'"
COMMAND = """
from importlib.util import find_spec
from contextlib import suppress
from typing import TYPE_CHECKING

from toy import compat

if TYPE_CHECKING:
    import json.gone

NEW = find_spec("json") is not None

def run(flag):
"""
COMPAT = """
def broken():
    import json.gone

def indirect():
    return broken()

def is_new():
    return True

class Backend:
    def asked_for_by_another_release(self):
        import json.gone
"""


@pytest.fixture
def failures(tmp_path, monkeypatch):
    def of(body):
        (package := tmp_path / "toy").mkdir()
        files = {
            "__init__": "",
            "command": COMMAND + textwrap.indent(body, "    "),
            "compat": COMPAT,
            "late": "import json.gone",
            "vendor": "import another_vendor",
        }
        for name, source in files.items():
            (package / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return imports.failures("toy.command", package="toy")

    yield of
    for name in [name for name in sys.modules if name.partition(".")[0] == "toy"]:
        del sys.modules[name]


@pytest.mark.parametrize(
    "body",
    [
        "import json.gone",
        "from toy import late",
        "compat.indirect()",
        "from toy.compat import broken as other\nother()",
        "def inner():\n import json.gone\nreturn inner",
        "if flag:\n compat.broken()",
        "if flag:\n return\nimport json.gone",
        "if NEW:\n import json.gone",
        "if hasattr(compat, 'absent'):\n return\nimport json.gone",
        "try:\n import json.moved\nexcept ImportError:\n import json.gone",
        "try:\n compat.broken()\nexcept Exception:\n print('refused')",
        "try:\n pass\nexcept OSError:\n compat.broken()",
        "with open(flag):\n import json.gone",
    ],
)
def test_an_import_that_the_command_would_die_of_is_found(failures, body):
    assert failures(body) == [GONE]


def test_a_name_that_is_gone_is_found(failures):
    [cause] = failures("from json import gone")
    assert cause.startswith("ImportError: cannot import name 'gone' from 'json'")


@pytest.mark.parametrize(
    "body",
    [
        "return compat.Backend",
        "import an_extra",
        "from toy import vendor",
        "if flag:\n import json.gone",
        "if not NEW:\n compat.broken()",
        "return 1 if NEW else compat.broken()",
        "if NEW:\n return\nimport json.gone",
        "if compat.is_new():\n return\nimport json.gone",
        "if hasattr(flag, 'old'):\n compat.broken()",
        "match flag:\n case 'old':\n  import json.gone",
        "try:\n import json\nexcept ImportError:\n import json.gone",
        "try:\n import json.gone\nexcept (OSError, ImportError):\n import json",
        "try:\n compat.broken()\nexcept ImportError:\n pass",
        "try:\n import json.gone\nexcept Exception:\n pass",
        "with suppress(ImportError):\n import json.gone",
    ],
)
def test_one_that_is_optional_or_for_another_release_is_no_alarm(failures, body):
    assert failures(body) == []


def test_no_function_is_run_to_decide_a_condition(failures, capsys):
    assert (failures("if print('ran'):\n pass"), capsys.readouterr().out) == ([], "")
