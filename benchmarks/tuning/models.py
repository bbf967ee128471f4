"""The demo's target and draft, and the command under test."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import vllm_accel

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFT = Path(vllm_accel.__file__).with_name("demo_draft")


def vllm_accel_json(verb: str, draft: Path, *flags: str) -> Any:
    program = str(Path(sys.executable).with_name("vllm-accel"))
    command = [program, verb, TARGET, "--draft", str(draft), "--json", *flags]
    return json.loads(subprocess.check_output(command))
