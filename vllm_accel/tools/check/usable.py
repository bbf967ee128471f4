"""For a target alone: the methods that it can use on this card."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, get_args

from vllm_accel import methods
from vllm_accel.compat.configs import Setup, Speculation
from vllm_accel.compat.version import vllm_version
from vllm_accel.findings import Finding, Severity
from vllm_accel.methods import Method, Source, targets
from vllm_accel.plan import planner
from vllm_accel.plan.card import Card
from vllm_accel.plan.plan import Plan
from vllm_accel.platforms import catalog
from vllm_accel.tools.check import dry_run
from vllm_accel.tools.check.report import Usable

if TYPE_CHECKING:
    from vllm.config import VllmConfig

LISTED = (
    *(methods.EAGLE3, methods.MTP, methods.DFLASH, methods.DSPARK),
    *(methods.EAGLE, methods.DRAFT_MODEL, methods.NGRAM, methods.SUFFIX),
)


def survey(
    arguments: Namespace, config: "VllmConfig", absent: Card | None, has_head: bool | None
) -> Iterator[Usable]:
    """`config` is the target's without speculation."""
    from vllm.config.speculative import SpeculativeMethod

    for method in LISTED:
        if method.name not in get_args(SpeculativeMethod):
            yield Usable(method.name, False, f"vLLM {vllm_version()} does not have it.")
        elif method.source is Source.HEAD and has_head is False:
            yield Usable(method.name, False, "The checkpoint has no MTP head.")
        elif method.source in (Source.HEAD, Source.TEXT):
            given = {"method": method.name, "num_speculative_tokens": method.usual_length}
            tried = dry_run.start(
                Namespace(**vars(arguments) | {"speculative_config": given}), absent
            )
            yield _judged(method, tried.plan, filter(None, [tried.error]))
        else:
            yield _with_any_draft(method, config, absent or catalog.current_card())


def _with_any_draft(method: Method, config: "VllmConfig", card: Card) -> Usable:
    """By the stages that need nothing of a draft but its method."""
    from vllm.config import set_current_vllm_config

    setup = Setup.from_config(config)
    architecture = setup.target.architecture
    uncaptured = method.takes_aux_states and not card.captures_itself(architecture)
    if uncaptured and (why := targets.refusal(architecture)):
        return Usable(method.name, False, why)
    drafting = method.name, method.usual_length, setup.target, None, setup.parallel
    speculation = Speculation(*drafting, None, None, False, blocks=method.drafts_blocks)
    setup = replace(setup, speculation=speculation)
    with set_current_vllm_config(config):
        plan = planner.backends(Plan(), setup, card)
    # Without the backends' findings, since those of a made-up draft prove nothing.
    return _judged(method, planner.limits(replace(plan, findings=()), setup, card), ())


def _judged(method: Method, plan: Plan, errors: Iterable[Finding]) -> Usable:
    refusals = (each for each in (*plan.findings, *errors) if each.severity is Severity.REFUSAL)
    if first := next(refusals, None):
        return Usable(method.name, False, first.message)
    choice = plan.backends.get("target")
    needs = f"It needs {method.checkpoint}." if method.checkpoint else "It needs no draft."
    return Usable(method.name, True, needs, choice.backend if choice else None)
