"""The one place that acts on findings: it raises them, logs them, or keeps them for `check`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from vllm.logger import init_logger

from vllm_accel import settings
from vllm_accel.findings import Finding, Refused, Severity
from vllm_accel.plan import render
from vllm_accel.plan.card import Card
from vllm_accel.plan.plan import Plan

logger = init_logger(f"vllm.{__name__}")


@dataclass
class DryRun:
    absent: Card | None
    """A card that takes the place of this machine's."""
    plan: Plan = field(default_factory=Plan)
    """The last plan that was made: the engine's, or the draft's if vLLM stopped after that."""


_dry_run: ContextVar[DryRun | None] = ContextVar("dry_run", default=None)


@contextmanager
def dry_running(absent: Card | None = None) -> Iterator[DryRun]:
    """Let start-up go on past each refusal, in silence."""
    token = _dry_run.set(run := DryRun(absent))
    try:
        yield run
    finally:
        _dry_run.reset(token)


def dry_run() -> DryRun | None:
    return _dry_run.get()


def applies() -> bool:
    """Tell whether plans take effect, or are only reported."""
    return dry_run() is not None or settings.MODE.value() == "on"


def act_on(plan: Plan) -> None:
    """Enforce a plan's findings, or keep the plan for a dry run."""
    if run := dry_run():
        run.plan = plan
    enforce(plan.findings)


def enforce(findings: Iterable[Finding]) -> None:
    """Log the warnings, and raise Refused for the refusals. Notes wait for `announce`."""
    if dry_run():
        return
    refusals = []
    for finding in findings:
        if finding.severity is Severity.WARNING:
            logger.warning_once("%s", finding.message, scope="local")
        elif finding.severity is Severity.REFUSAL and not finding.unconfirmed:
            refusals.append(finding.message)
    if refusals and applies():
        raise Refused("\n".join(refusals))
    for message in refusals:
        logger.warning_once("Would refuse to start: %s", message, scope="local")


def announce(plan: Plan) -> None:
    if dry_run():
        return
    lines = list(render.lines(plan))
    for finding in plan.findings:
        if finding.severity is Severity.NOTE or finding.unconfirmed:
            lines.append(f"{'May fail:' if finding.unconfirmed else 'Note:':13}{finding.message}")
    heading = (
        "vllm-accel's plan:"
        if applies()
        else "Would follow this plan, but VLLM_ACCEL_MODE is report:"
    )
    logger.info("%s", "\n  ".join([heading, *lines]))


def announce_backend(what: str) -> None:
    logger.info_once("%s %s", "Using" if applies() else "Would use", what, scope="local")
