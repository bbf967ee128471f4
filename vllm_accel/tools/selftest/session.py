"""One run of selftest. Each case has a process of its own, so a crash costs one row."""

import os
import platform
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from vllm_accel import settings
from vllm_accel.tools import processes, variables
from vllm_accel.tools.processes import ProcessFailure, Result
from vllm_accel.tools.selftest import cases, checkpoints, kernels, lookup, serving
from vllm_accel.tools.selftest.cases import Case
from vllm_accel.tools.selftest.report import CaseResult
from vllm_accel.tools.selftest.traffic import Served
from vllm_accel.tools.serve_command import UsageError

OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
# These are about the user's own models.
_OF_A_MODEL = settings.AUX_LAYERS, settings.DRAFT_LENGTH, *settings.PROPOSALS, *settings.BACKENDS


def selftest(
    flags: Sequence[str], eager: bool, only: list[str], timeout: float, logs: Path
) -> tuple[dict[str, str], list[CaseResult]]:
    """Return the machine's facts, and a result for each case. Raises UsageError."""
    # Switches only: other values may name the user's folders or network.
    exported = variables.of_this_machine(os.environ)
    switches = [f"{name}={value}" for name, value in exported.items() if value in ("0", "1")]
    facts = {"vllm-accel": version("vllm-accel"), "Python": platform.python_version()}
    facts["Variables"] = " ".join(switches) or "none"
    unset = {variable.name: "" for variable in _OF_A_MODEL if variable.text()}
    engines: dict[str, Served] = {}

    def call(case: Case, function: Callable[..., Result], *args: object) -> Result:
        chosen = OFFLINE | {settings.TUNING_DIR.name: os.devnull} | unset | case.variables
        log = processes.log_file(logs, case.name)
        return processes.call(function, *args, variables=chosen, log=log, timeout=timeout)

    def served(case: Case) -> Served:
        if case.name not in engines:  # Several cases share each baseline.
            engines[case.name] = call(case, serving.serve, case, root, flags)
        return engines[case.name]

    def check(number: int, case: Case) -> CaseResult:
        processes.announce(f"[{number}/{len(chosen)}] {case.name}")
        if case.skipped:
            return CaseResult(case.name, "skipped", case.skipped)
        try:
            if case.kernel is None:
                baseline = served(case.baseline) if case.baseline else None
                return serving.judge(case, served(case), root, baseline)
            job = (lookup.check,) if case.kernel == "lookup" else (kernels.check, case.kernel)
            right, detail = call(case, *job)
        except ProcessFailure as failure:
            right, detail = False, str(failure)
        return CaseResult(case.name, "passed" if right else "failed", detail)

    with TemporaryDirectory(prefix="vllm-accel-") as folder:
        processes.announce("Making checkpoints, and listing the cases")
        checkpoints.write_all(root := Path(folder))
        try:
            machine, offered = call(Case("survey"), cases.survey, root, flags, eager)
        except ProcessFailure as failure:
            return facts, [CaseResult("vLLM's start", "failed", str(failure))]
        wanted = [text.lower() for text in only] or [""]
        chosen = [case for case in offered if any(text in case.name.lower() for text in wanted)]
        if not chosen:
            raise UsageError(f"--only matches none of: {'; '.join(c.name for c in offered)}.")
        return machine | facts, [check(n, case) for n, case in enumerate(chosen, start=1)]
