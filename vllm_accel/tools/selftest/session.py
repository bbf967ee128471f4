"""One run of selftest. Each case has a process of its own, so a crash costs one row."""

import os
import platform
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from vllm_accel import settings
from vllm_accel.tools import processes, variables
from vllm_accel.tools.processes import ProcessFailure
from vllm_accel.tools.selftest import cases, checkpoints, lookup, serving
from vllm_accel.tools.selftest.cases import Case
from vllm_accel.tools.selftest.report import Row, Status, anonymous
from vllm_accel.tools.serve_command import UsageError

Result = TypeVar("Result")
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
# These are about the user's own models.
_OF_A_MODEL = settings.AUX_LAYERS, settings.DRAFT_LOOKUP, settings.DRAFT_WINDOW, *settings.BACKENDS


@dataclass(frozen=True)
class Selftest:
    flags: Sequence[str]
    eager: bool
    only: Sequence[str]
    timeout: float
    logs: Path

    def run(self, progress: Callable[[str, int, int], None]) -> tuple[dict[str, str], list[Row]]:
        """The machine's facts, and a row for each case. Raises UsageError."""
        facts = {"vllm-accel": version("vllm-accel"), "Python": platform.python_version()}
        exported = variables.of_this_machine(os.environ)
        with TemporaryDirectory(prefix="vllm-accel-") as folder:
            progress("Making checkpoints, and listing the cases", 0, 1)
            checkpoints.write_all(root := Path(folder))
            try:
                found = self._call(Case("survey"), cases.survey, root, self.flags, self.eager)
            except ProcessFailure as failure:
                return facts, [Row("vLLM's start", Status.FAILED, str(failure))]
            rows, chosen = [], self._chosen(found.cases)
            for done, case in enumerate(chosen):
                progress(case.name, done, len(chosen))
                rows.append(self._row(case, root))
        # Switches only: other values may name the user's folders or network.
        switches = [f"{name}={value}" for name, value in exported.items() if value in ("0", "1")]
        told = {"Variables": anonymous(" ".join(switches)) or "none"}
        return {"Device": found.device, **facts, **found.versions, **told}, rows

    def _chosen(self, found: list[Case]) -> list[Case]:
        wanted = [each.lower() for each in self.only] or [""]
        chosen = [case for case in found if any(each in case.name.lower() for each in wanted)]
        if not chosen:
            raise UsageError(f"--only matches none of: {'; '.join(each.name for each in found)}.")
        return chosen

    def _row(self, case: Case, root: Path) -> Row:
        if case.skipped:
            return Row(case.name, Status.SKIPPED, case.skipped)
        try:
            if case.kernel is None:
                served = self._call(case, serving.serve, case, root, self.flags)
                return serving.judge(case, served, root)
            if case.kernel == "lookup":
                right, detail = self._call(case, lookup.check)
            else:
                from vllm_accel.tools.selftest import kernels  # Ascend's Triton cannot import it.

                right, detail = self._call(case, kernels.check, case.kernel)
        except ProcessFailure as failure:
            return Row(case.name, Status.FAILED, str(failure))
        return Row(case.name, Status.PASSED if right else Status.FAILED, detail)

    def _call(self, case: Case, function: Callable[..., Result], *args: object) -> Result:
        unset = {each.name: "" for each in _OF_A_MODEL if each.text()}
        chosen = OFFLINE | {settings.TUNING_DIR.name: os.devnull} | unset | case.variables
        log = self.logs / f"{re.sub(r'[^A-Za-z0-9_]+', '-', case.name)}.log"
        return processes.call(function, *args, variables=chosen, log=log, timeout=self.timeout)
