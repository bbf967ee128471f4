"""Runs the stages as vLLM reaches them, and applies their decisions.

vLLM builds its config in steps, so the plan is made in steps too. The patches and the platform
classes call these functions, which stand here in the order of those calls.
"""

import os
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from vllm_accel import methods
from vllm_accel.checkpoint import CheckpointError
from vllm_accel.checkpoint.hubs import Access, locate
from vllm_accel.checkpoint.sources import Source
from vllm_accel.compat import graphs
from vllm_accel.compat.attention import Layer
from vllm_accel.compat.configs import (
    DraftArguments,
    Model,
    Setup,
    Speculation,
    amend_draft,
    draft_load_format,
    rename_draft,
    set_method,
)
from vllm_accel.compat.version import vllm_version
from vllm_accel.findings import Severity, note, warning
from vllm_accel.methods import bundled, mtp, reader, translation
from vllm_accel.methods.aux_layers import Origin
from vllm_accel.methods.block import config as block
from vllm_accel.methods.draft import Draft
from vllm_accel.methods.eagle import fields, fit
from vllm_accel.patching.registry import registry
from vllm_accel.plan import backends, planner, policy
from vllm_accel.plan.card import Card
from vllm_accel.plan.plan import Plan

if TYPE_CHECKING:
    from vllm import EngineArgs
    from vllm.config import ModelConfig, SpeculativeConfig, VllmConfig

# On the device config, which every copy of an engine's config shares and no cache key covers.
_ATTRIBUTE = "vllm_accel_plan"
_PLAIN_DATA = TypeAdapter(Plan)
# Until there is an engine config, a plan belongs to the target's.
_begun: ContextVar[tuple[object, Plan]] = ContextVar("plan")


def before_the_draft_is_opened(
    engine_args: "EngineArgs",
    arguments: DraftArguments,
    model: "ModelConfig",
    create: Callable[[], "SpeculativeConfig"],
) -> "SpeculativeConfig":
    """`create` is vLLM's own step, which then finds the draft's config as we have read it."""
    from vllm import ModelRegistry

    if (name := bundled.resolve(arguments.name)) != arguments.name:
        rename_draft(engine_args, name)
        arguments = replace(arguments, name=name)
    asked = methods.asked_for(arguments)
    # Without a method, `model` may also be a word such as ngram.
    unnamed = arguments.method is None and ("/" in name or os.path.isdir(name))  # noqa: PTH112
    in_target = asked.drafts_blocks and name == model.model
    if in_target or not (unnamed or asked in methods.TRAINED):
        return create()
    plan, target, config, amended = Plan(), Model.from_config(model), None, None
    try:
        serving = policy.applies() and not policy.dry_run()
        found = read_draft(arguments, serving, _weights_of(model, engine_args))
        sure = isinstance(found, Draft) and (found.dialect or asked.has_eagle3_draft)
        told = found.method if sure and isinstance(found, Draft) else None
        if unnamed and told and told in methods.TRAINED:
            asked = told  # vLLM would guess from the folder's name.
            if policy.applies():
                set_method(engine_args, asked.name)
        if asked.has_eagle3_draft:
            classes = ModelRegistry.get_supported_archs()
            plan = planner.draft(plan, found, target, classes, arguments.parallel)
            if isinstance(found, Draft) and (ours := fit.config_for_serving(found, target)):
                config = found.saved, ours
        elif asked in methods.TRAINED:
            plan = planner.draft_of_another_method(plan, found, asked, target)
            if isinstance(found, Draft) and (ours := fit.long_enough(found, target)):
                config = found.saved, ours
            amended = found if plan.draft_layout and isinstance(found, Draft) else None
    except Exception as error:  # A fault of ours must not stop a start that would have worked.
        unchecked = f"The draft is not checked, because reading it failed: {error!r}"
        plan = plan.finding(warning("draft-unchecked", unchecked))
    _advance(model, plan)
    config = config if policy.applies() else None
    with translation.reading(config):
        speculative = create()
    if config and speculative.max_model_len is None:
        # vLLM takes the least of many fields, and would shorten the server to it.
        speculative.draft_model_config.max_model_len = target.max_length
    if amended and policy.applies():
        parsed = vars(speculative.draft_model_config.hf_config)
        amend_draft(speculative, block.amendments(amended.config, parsed, asked.name))
    return speculative


def speculation_configured(speculative: "SpeculativeConfig", card: Card) -> None:
    """Before vLLM's own validators, whose refusals would name no way out."""
    if speculation := Speculation.from_config(speculative):
        model = speculative.target_model_config
        plan = planner.target_support(_so_far(model), speculation, card)
        _advance(model, _with_patches(plan, speculation, card))


def before_defaults(config: "VllmConfig") -> None:
    """While the config holds only what the user has set. Of several calls, the first counts."""
    if _is_new(config) and (plan := _so_far(config.model_config)).graph_sizes_chosen is None:
        chosen = graphs.sizes_are_chosen(config)
        _advance(config.model_config, replace(plan, graph_sizes_chosen=chosen))


def engine_begun(config: "VllmConfig", card: Card) -> None:
    """Before vLLM and the vendor derive anything from the draft's layer ids."""
    setup = Setup.from_config(config)
    if plan_of(config) or setup.speculation is None:
        return
    plan, speculation = _so_far(config.model_config), setup.speculation
    if methods.used_by(speculation).source is methods.Source.HEAD and (
        head := _read_head(config, setup)
    ):
        plan = planner.mtp_head(plan, speculation, head)
    plan = planner.aux_layers(planner.pairing(plan, setup, card), setup)
    layers = _advance(config.model_config, plan).aux_layers
    # A default stays unwritten, since a model may have its own.
    if layers and layers.ids and layers.origin is not Origin.DEFAULT and policy.applies():
        amend_draft(config.speculative_config, {fields.IDS_KEY: list(layers.ids)})
    if plan.draft_cache_dtype and policy.applies():
        config.speculative_config.kv_cache_dtype = plan.draft_cache_dtype
    if card.backends is None:  # Another's platform will not call the next function.
        engine_configured(config, card)


def graphs_sized(config: "VllmConfig") -> None:
    """Before the vendor's own adjustments, which thin the sizes out to what the card can hold."""
    if _is_new(config):
        plan = planner.graphs(_so_far(config.model_config), graphs.DecodeGraphs.from_config(config))
        if (size := _advance(config.model_config, plan).added_graph_size) and policy.applies():
            graphs.add_size(config, size)


def engine_configured(config: "VllmConfig", card: Card) -> None:
    """After the vendor's own adjustments. Completes the plan, and leaves it in the config."""
    if not _is_new(config):
        return
    setup, plan = Setup.from_config(config), _so_far(config.model_config)
    plan = replace(plan, device=card.device.name, vllm=vllm_version())
    plan = planner.proposals(plan, setup, card)
    if speculation := setup.speculation:
        plan = replace(plan, method=speculation.method, tokens=speculation.tokens)
        plan = planner.tuning(_with_patches(plan, speculation, card), setup, card)
    # Foreseeing imports backends into the API server, so it needs a cause.
    if involved := bool(speculation or backends.named_by_a_variable() or policy.dry_run()):
        plan = _with_backends(plan, config, setup, card)
    if card.backends is not None:
        plan = planner.limits(
            plan, setup, card.with_target(setup.target.name) if speculation else card
        )
    _leave(config, plan)
    _advance(config.model_config, plan)
    if involved or plan.added_graph_size:
        policy.announce(plan)


def model_built(config: "VllmConfig", speculation: Speculation, card: Card) -> None:
    """In a worker, whose own modules and the model's have been patched by now."""
    told = (plan_of(config) or Plan()).findings
    found = _with_patches(Plan(), speculation, card).findings
    policy.enforce(each for each in found if each not in told)


def backend_for(layer: Layer, card: Card) -> str:
    """In a worker: a real layer's class path. It is logged only if the plan did not foresee it."""
    from vllm.config import get_current_vllm_config_or_none

    assert card.backends is not None
    config = get_current_vllm_config_or_none()
    if config is None or config.model_config is None:
        return card.backends.default(layer)
    setup, plan = Setup.from_config(config), plan_of(config) or Plan()
    if card.left_to_upstream(layer, setup):
        return card.backends.default(layer)
    choice = backends.choose(layer, setup, card, plan)
    policy.enforce(each for each in choice.findings if each not in plan.findings)
    predicted = plan.backends.get(layer.role)
    if choice.backend and not (predicted and predicted.backend == choice.backend):
        what = f"the {layer.role}'s {layer.kind.value} attention"
        policy.announce_backend(f"{choice.backend} for {what}: {choice.reason}.")
        _leave(config, replace(plan, backends=plan.backends | {layer.role: choice}))
    if choice.backend and policy.applies():
        return card.backends.use(choice.backend, layer)
    return card.backends.default(layer)


def plan_of(config: "VllmConfig") -> Plan | None:
    """In any process. It travels as plain data, so a worker without the plugin can unpickle it."""
    stored = getattr(config.device_config, _ATTRIBUTE, None)
    return _PLAIN_DATA.validate_python(stored) if stored else None


def read_draft(
    draft: DraftArguments, serving: bool, target: Callable[[], Source] | None = None
) -> Draft | CheckpointError:
    may_download = serving and draft.load_format in reader.PLAIN_LOAD_FORMATS
    access = Access(draft.revision, draft.download_dir, may_download=may_download)
    try:
        return reader.read(draft.name, access, draft.load_format, target)
    except CheckpointError as error:
        return error


def _read_head(config: "VllmConfig", setup: Setup) -> mtp.Head | CheckpointError | None:
    """None for a head that is not loaded from the target's own files."""
    model, loading = config.model_config, config.load_config
    plain = draft_load_format(config) in reader.PLAIN_LOAD_FORMATS
    if not (plain and setup.speculation and setup.speculation.draft_in_target):
        return None
    try:
        source = locate(model.model, Access(model.revision, loading.download_dir, model.hf_token))
        return mtp.read(source, setup.target.depth)
    except CheckpointError as error:
        return error


def _is_new(config: "VllmConfig") -> bool:
    """The engine core builds the config again, and so does a model for each of its parts."""
    from vllm.config import get_current_vllm_config_or_none

    return bool(config.model_config and not (plan_of(config) or get_current_vllm_config_or_none()))


def _leave(config: "VllmConfig", plan: Plan) -> None:
    setattr(config.device_config, _ATTRIBUTE, _PLAIN_DATA.dump_python(plan, mode="json"))


def _weights_of(model: "ModelConfig", engine_args: "EngineArgs") -> Callable[[], Source] | None:
    access = Access(model.revision, engine_args.download_dir, model.hf_token)
    dummy = str(engine_args.load_format).lower() == "dummy"
    return None if dummy else partial(locate, model.model, access)


def _so_far(model: "ModelConfig") -> Plan:
    owner, plan = _begun.get((None, Plan()))
    return plan if owner is model else Plan()


def _advance(model: "ModelConfig", plan: Plan) -> Plan:
    _begun.set((model, plan))
    if run := policy.dry_run():
        run.plan = plan
    policy.enforce(plan.findings)
    return plan


def _with_backends(plan: Plan, config: "VllmConfig", setup: Setup, card: Card) -> Plan:
    from vllm.config import set_current_vllm_config

    try:
        with set_current_vllm_config(config):
            return planner.backends(plan, setup, card)
    except Exception as error:  # Upstream wrote its backends to be asked in a worker.
        unforeseen = f"Each layer's backend is chosen as it is built ({error!r})."
        return plan.finding(note("backends-unforeseen", unforeseen))


def _with_patches(plan: Plan, speculation: Speculation, card: Card) -> Plan:
    def warn_of_a_late_decline() -> None:
        found = planner.patches(Plan(), registry().wanted_by(speculation), card).findings
        policy.warn(each for each in found if each.severity is not Severity.NOTE)

    # A dry run has no workers, so it imports what they would.
    dry = policy.dry_run() is not None
    registry().on_decline = None if dry else warn_of_a_late_decline
    return planner.patches(plan, registry().wanted_by(speculation, load=dry), card)
