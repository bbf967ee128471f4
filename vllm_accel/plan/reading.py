"""Gathers the planner's facts from vLLM's configs, the variables, the patches and the disk."""

import os
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from vllm_accel import methods
from vllm_accel.checkpoint import CheckpointError
from vllm_accel.checkpoint.hubs import Access, locate
from vllm_accel.compat import configs
from vllm_accel.compat.attention import Layer, Role
from vllm_accel.compat.configs import DraftArguments, Model, Parallel, Setup, Speculation
from vllm_accel.compat.version import vllm_version
from vllm_accel.methods import aux_layers, mtp_head, reader, targets
from vllm_accel.methods.base import Opener, Pairing
from vllm_accel.methods.draft import Draft
from vllm_accel.patching.registry import registry
from vllm_accel.plan import backends, layers, planner, policy, tuned, tuned_results
from vllm_accel.plan.card import Card
from vllm_accel.plan.facts import DraftFacts, Facts, Offer, TargetSupport
from vllm_accel.plan.plan import Plan
from vllm_accel.plan.tuned_results import Measured, UnusableResult, Winner
from vllm_accel.settings import Settings

if TYPE_CHECKING:
    from vllm import EngineArgs
    from vllm.config import ModelConfig, ParallelConfig, VllmConfig


def draft_facts(
    arguments: DraftArguments,
    engine_args: "EngineArgs",
    model: "ModelConfig",
    parallel: "ParallelConfig",
    card: Card,
) -> DraftFacts | None:
    """Read a draft before vLLM opens it. Return None for one that is left to vLLM."""
    from vllm import ModelRegistry

    method, name = methods.asked_for(arguments), arguments.name
    # Without a method, `model` may also be a word such as ngram.
    unnamed = arguments.method is None and ("/" in name or os.path.isdir(name))  # noqa: PTH112
    in_target = method in methods.BLOCK and name == model.model
    if in_target or not (unnamed or method in methods.TRAINED):
        return None
    access = Access(model.revision, engine_args.download_dir, model.hf_token)
    dummy = str(engine_args.load_format).lower() == "dummy"
    serving = policy.applies() and not policy.dry_run()
    draft = read_draft(arguments, serving, None if dummy else partial(locate, model.model, access))
    target, classes = Model.from_config(model), frozenset(ModelRegistry.get_supported_archs())
    layers_chosen = bool(Settings.from_environment().aux_layers)
    pairing = Pairing(draft, target, classes, arguments.parallel, layers_chosen)
    sizes = Parallel.from_config(parallel)
    return DraftFacts(arguments, pairing, target, sizes, card, target_support(target))


def read_draft(
    arguments: DraftArguments, serving: bool, target: Opener = None
) -> Draft | CheckpointError:
    """Only a server, which is about to need them, may download the draft's weights."""
    may_download = serving and arguments.load_format in reader.PLAIN_LOAD_FORMATS
    access = Access(arguments.revision, arguments.download_dir, may_download=may_download)
    try:
        return reader.read(arguments.name, access, arguments.load_format, target)
    except CheckpointError as error:
        return error


def engine_facts(config: "VllmConfig", setup: Setup, card: Card, draft_plan: Plan) -> Facts:
    """Read all that `plan_engine` needs but the plan of the graphs."""
    facts = replace(basic_facts(setup, card.with_target(setup.target.name)), draft_plan=draft_plan)
    if setup.speculation is None:
        return _with_predictions(facts, config)
    measured, other_results = _stored_result(setup, card)
    facts = replace(
        facts,
        support=target_support(setup.target),
        shrunk=_is_shrunk(config, setup.speculation),
        head=_head(config, setup),
        measured=measured,
        other_results=other_results,
    )
    in_workers = with_patches(replace(facts, setup=planner.setup_in_workers(facts)))
    facts = _with_predictions(in_workers, config)
    return replace(facts, setup=replace(facts.setup, speculation=setup.speculation))


def basic_facts(setup: Setup, card: Card) -> Facts:
    """Add the variables and the patches' states. It reads no file and imports no backend."""
    return with_patches(Facts(setup, card, Settings.from_environment(), vllm_version()))


def layer_facts(layer: Layer, setup: Setup, card: Card, plan: Plan) -> Facts:
    """Ask upstream about a real layer, and about the other model's where the two must agree."""
    facts = Facts(setup, card, Settings.from_environment(), vllm_version())
    offers = {layer.role: offer(layer, facts, plan.winner)}
    if card.backends_must_agree and methods.used_by(setup.speculation).has_draft:
        if layer.role == "target":
            draft = layers.predicted(setup, "draft", plan.features.window)
            offers["draft"] = offer(draft, facts, plan.winner)
        elif target := plan.backends.get("target"):
            also = [target.backend] if target.backend else []
            offers["target"] = offer(layers.predicted(setup, "target"), facts, None, also)
    # That has imported the backends, and so their fixes have been tried.
    return with_patches(replace(facts, offers=offers))


def with_patches(facts: Facts) -> Facts:
    # A dry run has no workers, so it imports the modules that they would.
    patches = registry().wanted_by(facts.setup, load=policy.dry_run() is not None)
    setup = replace(facts.setup, missing_fixes=registry().missing_fixes(facts.setup.release))
    return replace(facts, setup=setup, patches=patches)


def with_offers(facts: Facts, winner: Winner | None = None, also: Collection[str] = ()) -> Facts:
    """Ask upstream about a typical layer of each model. `also` names more backends to ask about."""
    roles: tuple[Role, ...] = ("target", "draft")
    setup, window = facts.setup, facts.settings.window
    offers = {role: offer(layers.predicted(setup, role), facts, winner, also) for role in roles}
    windowed = offer(layers.predicted(setup, "draft", window), facts, winner) if window else None
    # That has imported the backends, and so their fixes have been tried.
    return with_patches(replace(facts, offers=offers, windowed_draft=windowed))


def offer(layer: Layer, facts: Facts, winner: Winner | None, also: Collection[str] = ()) -> Offer:
    card, upstream = facts.card, facts.card.backends
    assert upstream is not None
    named = [request.name for request in backends.requested(layer, facts)]
    named += filter(None, [winner.backend_of(layer.role) if winner else None, *also])
    named += card.reserves(layer)
    candidates = tuple(upstream.candidates(layer, named))
    flag_is_unfit = False
    if card.left_to_upstream(layer, facts.setup):
        options = {**layer.options, "kv_cache_dtype": "auto"}
        unpacked = upstream.candidates(replace(layer, cache_dtype="auto", options=options), named)
        with_cache, without = (
            {why for one in group if one.name == layer.flag for why in one.rejections}
            for group in (candidates, unpacked)
        )
        flag_is_unfit = bool(with_cache & without)
    return Offer(layer, candidates, tuple(upstream.paths()), flag_is_unfit)


def target_support(target: Model) -> TargetSupport:
    name = target.architecture
    return TargetSupport(
        targets.refusal(name), targets.pipeline_refusal(name), targets.is_hooked(name)
    )


def _with_predictions(facts: Facts, config: "VllmConfig") -> Facts:
    from vllm.config import set_current_vllm_config

    speculation = facts.setup.speculation
    # Predicting imports the backends into the API server, so it needs a cause.
    involved = speculation or facts.settings.names_a_backend or policy.dry_run()
    if not involved or facts.card.backends is None or facts.setup.target.attention_free:
        return facts
    winner = None
    if speculation and isinstance(facts.measured, Measured):
        winner = facts.measured.nearest(speculation.tokens)
    try:
        with set_current_vllm_config(config):
            return with_offers(facts, winner)
    except Exception as error:  # Upstream wrote its backends to be asked in a worker.
        return replace(facts, why_no_offers=repr(error))


def _is_shrunk(config: "VllmConfig", speculation: Speculation) -> bool:
    """Ask only if the draft's layers are missing: some configs do not load without overrides."""
    if not methods.uses_aux_states(speculation):
        return False
    claims = methods.used_by(speculation).claims(speculation.draft_fields)
    depth = speculation.target.depth
    fits = aux_layers.in_range(aux_layers.interpret(claims, depth).ids, depth)
    return not fits and configs.is_shrunk(config)


def _head(config: "VllmConfig", setup: Setup) -> mtp_head.Head | CheckpointError | None:
    speculation, model = setup.speculation, config.model_config
    if not (speculation and methods.used_by(speculation) is methods.MTP):
        return None
    plain = configs.draft_load_format(config) in reader.PLAIN_LOAD_FORMATS
    if not (plain and speculation.draft_in_target):
        return None
    access = Access(model.revision, config.load_config.download_dir, model.hf_token)
    try:
        return mtp_head.read(locate(model.model, access), setup.target.depth)
    except CheckpointError as error:
        return error


def _stored_result(setup: Setup, card: Card) -> tuple[Measured | UnusableResult | None, str | None]:
    folder = tuned.folder()
    # os.path, because pathlib raises on a folder that may not be searched.
    exists = card.present and os.path.isdir(folder)  # noqa: PTH112
    if not (exists and methods.used_by(setup.speculation).proposes):
        return None, None
    try:
        measured = tuned_results.load(folder, tuned.key(setup, card))
    except UnusableResult as error:
        return error, None
    return measured, str(folder) if not measured and any(folder.glob("*.json")) else None
