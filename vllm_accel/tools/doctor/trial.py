"""Tries start-up in a process of its own, where a crash can be reported."""

import importlib
import json
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from vllm_accel import guard, settings
from vllm_accel.compat.version import vllm_release
from vllm_accel.findings import Severity
from vllm_accel.methods import bundled
from vllm_accel.patching.patch import Patch, PatchState
from vllm_accel.patching.registry import registry
from vllm_accel.platforms import catalog
from vllm_accel.tools import processes, serve_command

TIME_LIMIT_SECONDS = 600
REINSTALL = "Install the pinned set, or a vllm-accel that supports this vLLM."
# Beside the bundled draft's own sizes, this is the target that the draft was trained for.
TARGET = {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 30, "torch_dtype": "float16"}
SPECULATION = {
    "without speculation": {},
    "with a draft": {"method": "eagle3", "model": str(bundled.FOLDER), "num_speculative_tokens": 3},
}


@dataclass(frozen=True)
class PatchReport:
    name: str
    state: str
    reason: str


@dataclass(frozen=True)
class Trial:
    failure: str | None
    patches: list[PatchReport]
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def run_trial() -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        try:
            return processes.call(_load, folder, variables={}, log=log, timeout=TIME_LIMIT_SECONDS)
        except processes.ProcessFailure as failure:
            last_words = log.read_text(errors="replace").strip().splitlines()[-1:]
            return failed(" ".join([f"Loading vLLM failed: {failure}.", *last_words]))


def failed(why: str) -> Trial:
    waiting = PatchState.WAITING.value
    return Trial(
        why, [PatchReport(p.name, waiting, "vLLM has not loaded") for p in registry().patches]
    )


def _load(empty_folder: str) -> Trial:
    os.chdir(empty_folder)  # vLLM starts processes too, which would import a clone of it from here.
    for variable in (*settings.BACKENDS, settings.AUX_LAYERS):  # They are for the user's model.
        os.environ.pop(variable.name, None)
    try:
        importlib.import_module("vllm.config")
        importlib.import_module("vllm.plugins").load_general_plugins()
    except Exception as error:
        return failed(f"vLLM fails to load: {_cause(error)}")
    # Before the patches' modules, since some of vllm-ascend's import only in a server's order.
    problems, notes = _build_configs(Path(empty_folder))
    # Every module first, since importing one may displace the patch of another.
    absent = {patch.name: _import_module_of(patch) for patch in registry().patches}
    reports = []
    for patch in registry().patches:
        status = registry().status(patch)
        reason = absent[patch.name] if status.state is PatchState.WAITING else None
        dropped = patch.module.startswith("vllm.") and vllm_release() not in patch.releases
        state = PatchState.NOT_NEEDED if reason and dropped else status.state
        reports.append(PatchReport(patch.name, state.value, reason or status.reason))
    problems += map(guard.explanation, guard.failures)
    problems += filter(None, [catalog.current_card().installation_fault()])
    return Trial(None, reports, list(dict.fromkeys(problems)), notes)


def _build_configs(folder: Path) -> tuple[list[str], list[str]]:
    """Start as `vllm serve` would, up to the import of its worker. Return problems and notes."""
    from vllm.platforms import current_platform

    from vllm_accel.tools.check import dry_run

    if current_platform.is_unspecified():
        return [], ["Start-up was not tried, since vLLM finds no device."]
    sizes = json.loads((bundled.FOLDER / "config.json").read_bytes())
    sizes = {key: value for key, value in sizes.items() if not key.startswith(("eagle", "draft"))}
    (folder / "config.json").write_text(json.dumps(sizes | TARGET))
    # While an image is built, a vendor's platform has no card to ask.
    has_device = current_platform.device_type == "cpu" or catalog.detect() is not None
    problems, notes = list[str](), list[str]()
    for case, speculative_config in SPECULATION.items():
        try:
            arguments = serve_command.parse(str(folder), ["--skip-tokenizer-init"])
            arguments.speculative_config = speculative_config
            outcome = dry_run.start(arguments, None)
            if outcome.config:
                importlib.import_module(
                    outcome.config.parallel_config.worker_cls.rpartition(".")[0]
                )
        except Exception as error:
            return [*problems, f"A server cannot start {case}: {_cause(error)}. {REINSTALL}"], notes
        for finding in (*outcome.plan.findings, *filter(None, [outcome.error])):
            if finding.id == "plugin-fault":
                problems.append(finding.message)
            elif finding.id == "vllm-refuses" and not has_device:
                notes.append(f"With no card, start-up cannot be tried {case}. {finding.message}")
            elif finding.id == "import-missing" or finding.severity is Severity.REFUSAL:
                problems.append(f"A small model does not start {case}. {finding.message}")
        if outcome.config is None:
            break
    return problems, notes


def _cause(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


def _import_module_of(patch: Patch) -> str | None:
    """Import the module that a patch changes, and return the reason if that fails."""
    try:
        importlib.import_module(patch.module)
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{patch.module}.".startswith(f"{missing}."):
            return f"{missing} is not installed"
        return f"{patch.module} fails to import: {_cause(error)}"
    return None
