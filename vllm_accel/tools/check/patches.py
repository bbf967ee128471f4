"""The patches that a configuration cannot work without, on this machine or on the card's."""

import importlib
from contextlib import suppress
from typing import Any

from vllm_accel import releases
from vllm_accel.patching.patch import State
from vllm_accel.patching.registry import PatchError, registry
from vllm_accel.tools.check.report import Report


def list_needed(report: Report, speculative: Any, vendor: str | None) -> None:
    line = releases.nearest_line(report.vllm)
    for patch in registry().patches:
        if not patch.required_by(speculative):
            continue
        with suppress(ImportError):
            importlib.import_module(patch.module)
        status = registry().status(patch)
        on_the_card = patch.module.startswith(f"vllm_{vendor}.")
        if status.state is State.WAITING and on_the_card and line in patch.tested_on:
            report.patches.append(patch.name)
        elif status.state is State.DISABLED:
            report.notes.append(f"It may need the patch {patch.name}: {status.reason}.")
        elif status.state not in (State.WAITING, State.NOT_NEEDED):
            report.patches.append(patch.name)
    try:
        registry().confirm(speculative)
    except PatchError as error:
        report.problems.append(str(error))
