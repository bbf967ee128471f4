"""For a target alone: the methods that it can use on this card."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, get_args

from vllm_accel import methods
from vllm_accel.compat.configs import Setup, Speculation
from vllm_accel.compat.version import vllm_version
from vllm_accel.findings import Severity
from vllm_accel.methods import Method, targets
from vllm_accel.plan import planner, reading
from vllm_accel.plan.card import Card
from vllm_accel.plan.plan import Plan
from vllm_accel.platforms import catalog
from vllm_accel.tools.check import dry_run
from vllm_accel.tools.check.report import Usable
from vllm_accel.tools.redaction import hidden

if TYPE_CHECKING:
    from vllm.config import VllmConfig

LISTED = (
    *(methods.EAGLE3, methods.MTP, methods.DFLASH, methods.DSPARK),
    *(methods.EAGLE, methods.DRAFT_MODEL, methods.NGRAM, methods.SUFFIX),
)


def survey(
    arguments: Namespace, config: "VllmConfig", absent: Card | None, has_head: bool | None
) -> Iterator[Usable]:
    """Judge each method. `config` is the target's without speculation."""
    from vllm.config.speculative import SpeculativeMethod

    for method in LISTED:
        if method.name not in get_args(SpeculativeMethod):
            yield Usable(method.name, False, f"vLLM {vllm_version()} does not have it.")
        elif method is methods.MTP and has_head is False:
            yield Usable(method.name, False, "The checkpoint has no MTP head.")
        elif method in (methods.MTP, *methods.NGRAMS):
            given = {"method": method.name, "num_speculative_tokens": method.usual_length}
            speculating = Namespace(**vars(arguments) | {"speculative_config": given})
            trial = dry_run.start(speculating, absent)
            yield _judged(method, trial.plan.finding(*filter(None, [trial.error])))
        else:
            yield _with_any_draft(method, config, absent or catalog.current_card())


def _with_any_draft(method: Method, config: "VllmConfig", card: Card) -> Usable:
    """Judge by the planner's steps that need nothing of a draft but its method."""
    from vllm.config import set_current_vllm_config

    setup = Setup.from_config(config)
    architecture = setup.target.architecture
    uncaptured = method in methods.WITH_AUX_STATES and not card.captures_itself(architecture)
    if uncaptured and (why := targets.refusal(architecture)):
        return Usable(method.name, False, why)
    speculation = Speculation(method.name, method.usual_length, setup.target, None, setup.parallel)
    speculation = replace(speculation, draft_tensor_parallel=setup.parallel.tensor)
    facts = reading.basic_facts(replace(setup, speculation=speculation), card)
    if card.backends and not setup.target.attention_free:
        with set_current_vllm_config(config):
            facts = reading.with_offers(facts)
    # Without the backends' findings, since those of a made-up draft prove nothing.
    plan = replace(planner.attention_backends(Plan(), facts), findings=())
    return _judged(method, planner.limits(plan, facts))


def _judged(method: Method, plan: Plan) -> Usable:
    if refusals := [f.message for f in plan.findings if f.severity is Severity.REFUSAL]:
        return Usable(method.name, False, hidden(refusals[0]))
    choice = plan.backends.get("target")
    needs = f"It needs {method.checkpoint}." if method.checkpoint else "It needs no draft."
    return Usable(method.name, True, needs, choice.backend if choice else None)
