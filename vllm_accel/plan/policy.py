"""The one place that acts on findings: it raises them, logs them, or keeps them for `check`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from vllm.logger import init_logger

from vllm_accel import settings
from vllm_accel.findings import Finding, Refused, Severity
from vllm_accel.plan.card import Card
from vllm_accel.plan.plan import Plan

logger = init_logger(f"vllm.{__name__}")


@dataclass
class DryRun:
    absent: Card | None
    """A card that takes the place of this machine's."""
    plan: Plan = field(default_factory=Plan)
    """As far as the last config that was begun has got."""


_dry_run: ContextVar[DryRun | None] = ContextVar("dry_run", default=None)


@contextmanager
def dry_running(absent: Card | None = None) -> Iterator[DryRun]:
    """In here start-up goes on past each refusal, and is silent."""
    token = _dry_run.set(run := DryRun(absent))
    try:
        yield run
    finally:
        _dry_run.reset(token)


def dry_run() -> DryRun | None:
    return _dry_run.get()


def applies() -> bool:
    """Whether decisions take effect, or are only reported."""
    return dry_run() is not None or settings.MODE.value() == "on"


def enforce(findings: Iterable[Finding]) -> None:
    """Raises Refused. Notes wait for `announce`."""
    if dry_run():
        return
    certain = [each for each in findings if not each.unconfirmed]
    refusals = [each.message for each in certain if each.severity is Severity.REFUSAL]
    warn(each for each in certain if each.severity is Severity.WARNING)
    if refusals and applies():
        raise Refused("\n".join(refusals))
    for message in refusals:
        logger.warning_once("Would refuse to start: %s", message, scope="local")


def warn(findings: Iterable[Finding]) -> None:
    for each in findings:
        logger.warning_once("%s", each.message, scope="local")


def announce(plan: Plan) -> None:
    if dry_run():
        return
    lines = list(plan.lines())
    for each in plan.findings:
        if each.severity is Severity.NOTE or each.unconfirmed:
            lines.append(f"{'May fail:' if each.unconfirmed else 'Note:':13}{each.message}")
    heading = "vllm-accel's plan:" if applies() else "Would follow this plan, but only reports:"
    logger.info("%s", "\n  ".join([heading, *lines]))


def announce_backend(what: str) -> None:
    logger.info_once("%s %s", "Using" if applies() else "Would use", what, scope="local")
