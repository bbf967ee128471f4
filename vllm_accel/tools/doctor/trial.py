"""Loads vLLM and the plugin in a process of their own, where a crash can be reported."""

import importlib
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vllm_accel.patching.patch import Patch, State
from vllm_accel.patching.registry import registry
from vllm_accel.platforms.catalog import current_card
from vllm_accel.tools import processes, serve_command
from vllm_accel.tools.doctor import imports

TIME_LIMIT_SECONDS = 600
SMALL_MODEL = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "float16"}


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


def run_trial(commands: Sequence[str]) -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        try:
            return processes.call(
                _load, folder, commands, variables={}, log=log, timeout=TIME_LIMIT_SECONDS
            )
        except processes.ProcessFailure as failure:
            last_words = log.read_text(errors="replace").strip().splitlines()[-1:]
            return failed(" ".join([f"Loading vLLM failed: {failure}.", *last_words]))


def failed(why: str) -> Trial:
    waiting = State.WAITING.value
    return Trial(
        why, [PatchReport(p.name, waiting, "vLLM has not loaded") for p in registry().patches]
    )


def _load(empty_folder: str, commands: Sequence[str]) -> Trial:
    os.chdir(empty_folder)  # vLLM starts processes too, which would import a clone of it from here.
    try:
        importlib.import_module("vllm.config")
        importlib.import_module("vllm.plugins").load_general_plugins()
    except Exception as error:
        return failed(f"vLLM fails to load: {imports.cause(error)}")
    # Before the patches' modules, since some of vllm-ascend's import only in a server's order.
    stopped, notes = _try_an_engine(empty_folder)
    # Every module first, since importing one may displace the patch of another.
    absent = {patch.name: _import_module_of(patch) for patch in registry().patches}
    reports = []
    for patch in registry().patches:
        status = registry().status(patch)
        reason = absent[patch.name] if status.state is State.WAITING else None
        reports.append(PatchReport(patch.name, status.state.value, reason or status.reason))
    users = {f"vllm_accel.cli.{command}": f"`vllm-accel {command}`" for command in commands}
    users |= dict.fromkeys(_modules_of_applied_patches(), "`vllm serve`")
    for module, user in users.items():
        for cause in imports.failures(module):
            stopped.setdefault(cause, []).append(user)
    problems = [
        f"An import fails for {', '.join(dict.fromkeys(names))}: {cause}. "
        "Install the pinned set, or a vllm-accel that supports this vLLM."
        for cause, names in stopped.items()
    ]
    problems += filter(None, [current_card().installation_fault()])
    return Trial(None, reports, problems, notes)


def _try_an_engine(folder: str) -> tuple[dict[str, list[str]], list[str]]:
    """What each failed import stops, by its cause, and the notes."""
    try:
        worker = _worker_module(folder)
    except (ImportError, AttributeError) as error:
        return {imports.cause(error): ["`vllm serve`'s flags and config"]}, []
    except Exception as error:
        return {}, [f"No worker was tried, since vLLM makes no config: {imports.cause(error)}"]
    causes = imports.failures(worker) if worker else []
    return {cause: [f"the worker of `vllm serve` ({worker})"] for cause in causes}, []


def _modules_of_applied_patches() -> list[str]:
    applied = {id(p) for p in registry().patches if registry().status(p).state is State.APPLIED}
    files = [name for name in sys.modules if name.startswith("vllm_accel.patches.")]
    return [name for name in files if applied & set(map(id, vars(sys.modules[name]).values()))]


def _worker_module(folder: str) -> str | None:
    """A platform names its worker only in an engine's config. This tries the serve parser too."""
    from vllm import AsyncEngineArgs
    from vllm.platforms import current_platform

    if current_platform.is_unspecified():
        return None
    Path(folder, "config.json").write_text(json.dumps(SMALL_MODEL))
    arguments = serve_command.parse(folder, ["--skip-tokenizer-init", "--enforce-eager"])
    arguments.speculative_config = None
    config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config()
    return config.parallel_config.worker_cls.rpartition(".")[0]


def _import_module_of(patch: Patch) -> str | None:
    """Returns why it could not."""
    try:
        importlib.import_module(patch.module)
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{patch.module}.".startswith(f"{missing}."):
            return f"{missing} is not installed"
        return f"{patch.module} fails to import: {imports.cause(error)}"
    return None
