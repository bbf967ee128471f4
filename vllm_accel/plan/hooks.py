"""The steps of vLLM's that reach the planner, in the order in which they come.

Each reads its facts, asks for a plan, acts on the findings, and applies the plan unless the mode is
`report`. A patch or a platform class calls it from inside the guard, with vLLM's own step first.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from vllm_accel import guard, methods, settings
from vllm_accel.compat.attention import Layer, built_layers
from vllm_accel.compat.configs import DraftArguments, Setup, Speculation, name_of, rename_draft
from vllm_accel.compat.graphs import ChosenSizes, DecodeGraphs
from vllm_accel.compat.version import vllm_release
from vllm_accel.findings import Refused, Severity
from vllm_accel.methods import bundled
from vllm_accel.patching.registry import registry
from vllm_accel.plan import apply, backends, planner, policy, reading
from vllm_accel.plan.apply import plan_of
from vllm_accel.plan.card import Card
from vllm_accel.plan.facts import Facts
from vllm_accel.plan.plan import Plan

if TYPE_CHECKING:
    from vllm import EngineArgs
    from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig, VllmConfig

Step = Callable[["VllmConfig"], None]


@dataclass(frozen=True)
class _OpenedDraft:
    """Carries the draft's plan to the engine's. Until then it belongs to the target's config."""

    owner: "ModelConfig"
    plan: Plan
    speculation: Speculation | None
    """As vLLM builds it under that plan, whether or not the plan is applied."""


_opened: ContextVar[_OpenedDraft | None] = ContextVar("opened", default=None)
_chosen_sizes: ContextVar[ChosenSizes | None] = ContextVar("chosen_sizes", default=None)


def open_draft(
    create: Callable[..., "SpeculativeConfig"],
    engine_args: "EngineArgs",
    model: "ModelConfig",
    parallel: "ParallelConfig",
    card: Card,
) -> "SpeculativeConfig":
    """Plan the draft, and let vLLM's `create` build the speculative config."""
    step = partial(create, engine_args, model, parallel)
    names = [method.name for method in methods.TRAINED]
    if (arguments := DraftArguments.from_arguments(engine_args, model, names)) is None:
        return step()
    if (path := bundled.resolve(arguments.name)) != arguments.name:
        rename_draft(engine_args, path)
        arguments = replace(arguments, name=path)
    if (facts := reading.draft_facts(arguments, engine_args, model, parallel, card)) is None:
        return step()
    plan = planner.plan_draft(facts)
    policy.act_on(plan)
    if policy.applies():
        speculative = planned = _open_as_planned(plan, engine_args, step)
    else:
        # The engine's plan must rest on the draft as mode `on` would have it, so copies get that.
        copies = copy.deepcopy((engine_args, model, parallel))
        speculative = planned = step()
        with suppress(Exception):  # vLLM may need one of the fixes that report mode leaves out.
            planned = apply.to_the_draft(plan, copies[0], partial(create, *copies))
    _opened.set(_OpenedDraft(model, plan, Speculation.from_config(planned)))
    return speculative


def build_config(build: Step, config: "VllmConfig", card: Callable[[], Card]) -> None:
    """Run all of vLLM's checks and defaults, in the midst of which our platforms make the plan."""
    if not _is_new(config):
        return build(config)
    speculates = config.speculative_config is not None
    token = _chosen_sizes.set(ChosenSizes.from_config(config))
    try:
        if speculates and policy.applies() and settings.DRAFT_LENGTH.value() == "auto":
            facts = reading.basic_facts(Setup.from_config(config), card())
            apply.to_the_lengths(planner.draft_length(Plan(), facts), config)
        build(config)
    except Exception as error:
        # Where vLLM refuses before the plan is made, a refusal of ours may name the way out.
        if speculates and _is_new(config) and not isinstance(error, Refused):
            _refuse_in_our_words(config, card())
        raise
    finally:
        _chosen_sizes.reset(token)
    if speculates and card().backends is None:  # The platform is another's, and makes no plan.
        _carry_out(_engine_facts(config, card()), config)
    return None


def adjust_config(adjust: Step, config: "VllmConfig", card: Card) -> None:
    """Plan the graphs, let the vendor `adjust` the config, and then plan the engine."""
    if not _is_new(config):
        _adjust_again(adjust, config)
        return
    # All of the setup is read now, so that nothing has changed if that fails.
    flag, chosen = Setup.from_config(config).backend, _chosen_sizes.get()
    graph_plan = planner.plan_graphs(DecodeGraphs.from_config(config), chosen) if chosen else Plan()
    if policy.applies():
        apply.to_the_graphs(graph_plan, config)
    adjust(config)
    facts = replace(_engine_facts(config, card, flag), graph_plan=graph_plan)
    # In report mode, the config lacks a size that the plan adds.
    if chosen and (policy.applies() or not graph_plan.added_graph_size):
        facts = replace(facts, graphs=DecodeGraphs.from_config(config), chosen_sizes=chosen)
    _carry_out(facts, config)


def confirm_patches(config: "VllmConfig", card: Card) -> None:
    """Act on the patches that only a worker could try, before it loads any weights."""
    facts = reading.basic_facts(Setup.from_config(config), card)
    _listen(facts, plan_of(config) or Plan())
    guard.notify()


def confirm_backends(config: "VllmConfig", card: Card) -> None:
    """Judge the backends that another's platform has given a model, before its weights load."""
    if card.backends is None and registry().missing_fixes(vllm_release()):
        facts = reading.basic_facts(Setup.from_config(config), card)
        policy.enforce(backends.without_their_fixes(built_layers(config), facts))


def choose_backend(default: Callable[[], str], layer: Callable[[], Layer], card: Card) -> str:
    """Return the class path for a real layer, and log it if the plan predicted another."""
    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    if config is None or config.model_config is None:
        return default()
    plan = plan_of(config) or Plan()
    try:
        path = _backend_for(layer(), config, card, plan)
    except Refused:
        raise
    except Exception as error:
        # vLLM 0.18 has one flag for both models.
        own_flag = hasattr(config.speculative_config, "attention_backend")
        flags = {
            "target": backends.FLAG,
            "draft": backends.DRAFT_FLAG if own_flag else backends.FLAG,
        }
        wrong = {role: one.backend for role, one in plan.backends.items() if one.default_is_wrong}
        if wrong and policy.applies():
            planned = " and ".join(f"{name} with {flags[role]}" for role, name in wrong.items())
            raise Refused(
                "vllm-accel failed to choose an attention backend, and vLLM's default is known to "
                f"give wrong output here. Name {planned}."
            ) from error
        raise
    return path or default()


def _adjust_again(adjust: Step, config: "VllmConfig") -> None:
    """Keep the plan in force in a copy of the config. A draft's copy may name another backend."""
    plan = plan_of(config)
    has_the_flag = plan and plan.backend_flag == name_of(config.attention_config.backend)
    adjust(config)
    if plan and has_the_flag and policy.applies():
        apply.to_the_flag(plan, config)


def _open_as_planned(
    plan: Plan, engine_args: "EngineArgs", create: Callable[[], "SpeculativeConfig"]
) -> "SpeculativeConfig":
    """Apply the draft's plan. If vLLM opens the draft only without it, the fault is ours."""
    given = copy.copy(engine_args.speculative_config)
    try:
        return apply.to_the_draft(plan, engine_args, create)
    except Exception as error:
        as_saved, refused = None, any(one.severity is Severity.REFUSAL for one in plan.findings)
        if plan.draft.translation and not refused:
            engine_args.speculative_config = given
            with suppress(Exception):
                as_saved = create()
        if as_saved:
            raise RuntimeError("vLLM cannot open the draft as we have read it.") from error
        policy.enforce(planner.declined_fixes(registry().statuses()))
        raise


def _backend_for(layer: Layer, config: "VllmConfig", card: Card, plan: Plan) -> str | None:
    assert card.backends is not None
    setup = Setup.from_config(config)
    if card.left_to_upstream(layer, setup):
        return None
    facts = reading.layer_facts(layer, setup, card, plan)
    choice = backends.choose(facts.offers[layer.role], facts, plan)
    policy.enforce(finding for finding in choice.findings if finding not in plan.findings)
    predicted = plan.backends.get(layer.role)
    if choice.backend and not (predicted and predicted.backend == choice.backend):
        what = f"the {layer.role}'s {layer.kind.value} attention"
        policy.announce_backend(f"{choice.backend} for {what}: {choice.reason}.")
        plan = replace(plan, backends=plan.backends | {layer.role: choice})
        apply.store(plan, config)
    _listen(facts, plan)
    guard.notify()
    return card.backends.use(choice.backend, layer) if choice.backend and policy.applies() else None


def _engine_facts(config: "VllmConfig", card: Card, flag: str | None = None) -> Facts:
    """`flag` is what --attention-backend named before the vendor's adjustments."""
    setup, opened, draft_plan = Setup.from_config(config), _opened.get(), Plan()
    if flag and card.honours(flag):
        setup = replace(setup, backend=flag)
    if opened and opened.owner is config.model_config and setup.speculation and opened.speculation:
        speculation = setup.speculation.with_the_draft_of(opened.speculation)
        setup, draft_plan = replace(setup, speculation=speculation), opened.plan
    return reading.engine_facts(config, setup, card, draft_plan)


def _carry_out(facts: Facts, config: "VllmConfig") -> None:
    plan = planner.plan_engine(facts)
    policy.act_on(plan)
    (apply.to_the_engine if policy.applies() else apply.store)(plan, config)
    _listen(facts, plan)
    if plan.method or facts.settings.names_a_backend or plan.added_graph_size:
        policy.announce(plan)


def _refuse_in_our_words(config: "VllmConfig", card: Card) -> None:
    try:
        plan = planner.plan_engine(_engine_facts(config, card))
    except Exception:  # The config is half built, and vLLM's own error stands.
        return
    policy.act_on(plan)


def _listen(facts: Facts, plan: Plan) -> None:
    """Act on each patch that is lost from now on: some modules are imported after start-up."""

    def judge_the_patches() -> None:
        now = replace(facts, patches=registry().wanted_by(facts.setup))
        findings = planner.patches(plan, now).findings
        policy.enforce(finding for finding in findings if finding not in plan.findings)

    guard.listener = None if policy.dry_run() else judge_the_patches


def _is_new(config: "VllmConfig") -> bool:
    """The engine core builds the config again, and so does a model for each of its parts."""
    from vllm.config import get_current_vllm_config_or_none

    return bool(config.model_config and not (plan_of(config) or get_current_vllm_config_or_none()))
