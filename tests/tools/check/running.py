"""Runs the command in this process, which should be an isolated one."""

import io
import json
import os
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace
from unittest import mock

from vllm_accel.cli.main import main


def check(target, draft, *flags, env=None, text=False):
    out, err = io.StringIO(), io.StringIO()
    with mock.patch.dict(os.environ, env or {}), redirect_stdout(out), redirect_stderr(err):
        named = ["--draft", str(draft)] if draft else []
        status = main(["check", str(target), *named, *flags, *([] if text else ["--json"])])
    fields = json.loads(out.getvalue()) if status != 2 and not text else {}
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue(), **fields)
