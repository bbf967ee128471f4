"""Runs start-up's own code in a process that will never serve, for this card or an absent one."""

import copy
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, replace
from traceback import walk_tb
from typing import TYPE_CHECKING

from vllm_accel import guard, releases
from vllm_accel.causes import one_line
from vllm_accel.compat.configs import Model
from vllm_accel.compat.version import vllm_version
from vllm_accel.findings import Finding, note, refusal
from vllm_accel.plan import policy
from vllm_accel.plan.card import Card
from vllm_accel.plan.plan import Plan
from vllm_accel.tools.check import stand_ins
from vllm_accel.tools.check.stand_ins import Unanswered

if TYPE_CHECKING:
    from vllm import EngineArgs
    from vllm.config import VllmConfig

LONGEST_CAUSE = 600


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    config: "VllmConfig | None" = None
    error: Finding | None = None
    """Why vLLM built no config."""


def start(arguments: Namespace, absent: Card | None) -> Outcome:
    """Build the engine's config, and return the plan that start-up makes of it."""
    from vllm import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    config, error = None, None
    with policy.dry_running(absent) as run, stand_ins.standing_in(absent) as unanswered:
        try:
            given = AsyncEngineArgs.from_cli_args(copy.deepcopy(arguments))
            given.speculative_config = given.speculative_config or None
            unanswered.notes += _leave_to_the_card(given, absent) if absent else ()
            config = given.create_engine_config(UsageContext.OPENAI_API_SERVER, arguments.headless)
        except Exception as raised:  # vLLM's validators raise many kinds.
            error = _explained(raised, unanswered, absent is not None)
    if error and unanswered.tokenizer and not arguments.skip_tokenizer_init:
        return _without_a_tokenizer(arguments, absent, unanswered.tokenizer)
    if config is None:
        return Outcome(_with_faults(run.plan), error=error)
    target = Model.from_config(config.model_config)
    lacking = _lacking(unanswered.quantizations, absent, target) if absent else ()
    return Outcome(_with_faults(run.plan).finding(*unanswered.notes, *lacking), config)


def _leave_to_the_card(given: "EngineArgs", absent: Card) -> Iterator[Finding]:
    """Take out the options that only the card's machine can judge."""
    if given.distributed_executor_backend in (None, "ray"):
        given.distributed_executor_backend = "mp"  # so that vLLM counts no devices
    if given.quantization in _vendors_own_methods(absent):
        given.quantization = None
    for name in absent.judges_itself:
        if getattr(given, name, None):
            setattr(given, name, getattr(type(given), name))
            flag = f"--{name.replace('_', '-')}"
            yield note("option-unchecked", f"Only the vendor's package can judge {flag}.")


def _without_a_tokenizer(arguments: Namespace, absent: Card | None, error: Exception) -> Outcome:
    """A reasoning parser and a few other options make vLLM load the tokenizer this early."""
    left_out = {"skip_tokenizer_init": True, "reasoning_parser": "", "reasoning_config": None}
    outcome = start(Namespace(**vars(arguments) | left_out), absent)
    unread = f"The tokenizer does not load here: {one_line(error)[:LONGEST_CAUSE]}"
    return replace(outcome, plan=outcome.plan.finding(note("tokenizer-unread", unread)))


def _with_faults(plan: Plan) -> Plan:
    """Add our own faults. A server would go on past them, but the command is then unchecked."""
    faults = (refusal("plugin-fault", guard.explanation(part)) for part in guard.failures)
    return plan.finding(*faults)


def _explained(raised: Exception, unanswered: Unanswered, card_is_absent: bool) -> Finding:
    """Tell an import that this machine lacks, and a fault of ours, from a refusal of vLLM's."""
    error = unanswered.model_class or raised
    cause = one_line(error)[:LONGEST_CAUSE]
    *_, (frame, _) = walk_tb(error.__traceback__)
    if isinstance(error, ModuleNotFoundError):
        return stand_ins.lacking(error.name, card_is_absent)
    if unanswered.model_class and card_is_absent:
        foreign = f"vLLM's class for this model cannot be imported without a card: {cause}"
        return note("target-unchecked", foreign)
    if frame.f_globals["__name__"].startswith("vllm_accel.") and not isinstance(error, ValueError):
        fault = f"vllm-accel has failed, and vLLM has refused nothing: {cause}. Please report this."
        return refusal("plugin-fault", fault)
    return refusal("vllm-refuses", f"vLLM refuses this: {cause}")


def _lacking(methods: list[str], card: Card, target: Model) -> Iterator[Finding]:
    if releases.line_of(vllm_version()) is None:
        return  # The record is of another release, whose list may differ.
    known = stand_ins.record_of(card).quantization
    for method in methods:
        if method not in known and not card.dequantises(target, method):
            yield refusal(
                "quantization-unsupported",
                f"With vLLM {vllm_version()}, {card.device.name} has no {method} quantisation. "
                f"Use a checkpoint that is not quantised, or is in one of: {', '.join(known)}.",
            )


def _vendors_own_methods(card: Card) -> set[str]:
    """List the quantisation methods that only the vendor's package registers."""
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

    return set(stand_ins.record_of(card).quantization) - set(QUANTIZATION_METHODS)
