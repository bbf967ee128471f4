"""Loads vLLM and the plugin in a process of their own, where a crash can be reported."""

import importlib
import json
import signal
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from vllm_accel.patching.patch import Patch, State
from vllm_accel.patching.registry import registry

TIME_LIMIT_SECONDS = 600


@dataclass(frozen=True)
class PatchReport:
    name: str
    state: str
    reason: str


@dataclass(frozen=True)
class Trial:
    failure: str | None
    patches: list[PatchReport]


def run_trial() -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        # From an empty folder, so that a clone of vLLM in the current one is not imported.
        command = [sys.executable, "-m", __name__, str(result)]
        try:
            ended = subprocess.run(
                command, cwd=folder, capture_output=True, timeout=TIME_LIMIT_SECONDS
            )
        except subprocess.TimeoutExpired:
            return failed(f"vLLM did not load within {TIME_LIMIT_SECONDS} seconds.")
        if not result.exists():
            return failed(f"Loading vLLM {_how_it_ended(ended)}")
        found = json.loads(result.read_text())
    return Trial(found["failure"], [PatchReport(**patch) for patch in found["patches"]])


def failed(why: str) -> Trial:
    waiting = State.WAITING.value
    return Trial(
        why, [PatchReport(p.name, waiting, "vLLM has not loaded") for p in registry().patches]
    )


def _how_it_ended(ended: subprocess.CompletedProcess[bytes]) -> str:
    code = ended.returncode
    cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
    last_words = ended.stderr.decode(errors="replace").strip().splitlines()[-1:]
    return " ".join([f"ended the process ({cause}).", *last_words])


def _load() -> Trial:
    try:
        importlib.import_module("vllm.config")
        importlib.import_module("vllm.plugins").load_general_plugins()
    except Exception as error:
        return failed(f"vLLM fails to load: {_one_line(error)}")
    # Every module first, since importing one may displace the patch of another.
    absent = {patch.name: _import_module_of(patch) for patch in registry().patches}
    reports = []
    for patch in registry().patches:
        status = registry().status(patch)
        reason = absent[patch.name] if status.state is State.WAITING else None
        reports.append(PatchReport(patch.name, status.state.value, reason or status.reason))
    return Trial(None, reports)


def _import_module_of(patch: Patch) -> str | None:
    """Returns why it could not."""
    try:
        importlib.import_module(patch.module)
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{patch.module}.".startswith(f"{missing}."):
            return f"{missing} is not installed"
        return f"{patch.module} fails to import: {_one_line(error)}"
    return None


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(asdict(_load())))
