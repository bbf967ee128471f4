"""Everything that we decide about an engine, in the order in which we decide it.

    draft -> target support -> MTP head -> pairing -> aux layers
          -> graphs -> proposals -> patches -> tuning -> backends -> limits

A stage takes the plan so far and plain data, and returns the plan with its decision and its
findings. It changes nothing, logs nothing and refuses nothing: `seams` applies the decisions as
vLLM builds its config, and `policy` acts on the findings.
"""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace

from vllm_accel import methods, releases, settings
from vllm_accel.checkpoint import CheckpointError, NoWeights, Uninspectable, Unreachable
from vllm_accel.compat.attention import Layer, Role
from vllm_accel.compat.configs import Model, Setup, Speculation
from vllm_accel.compat.graphs import DecodeGraphs
from vllm_accel.compat.version import vllm_release
from vllm_accel.findings import Finding, Severity, note, refusal, warning
from vllm_accel.methods import Method, mtp, pairings, targets
from vllm_accel.methods import aux_layers as layer_ids
from vllm_accel.methods.aux_layers import AuxLayerError, AuxLayers, Origin
from vllm_accel.methods.block import config as block
from vllm_accel.methods.block import fit as block_fit
from vllm_accel.methods.draft import Draft
from vllm_accel.methods.eagle import fit
from vllm_accel.patching.patch import Patch, State, Status
from vllm_accel.plan import backends as layer_backends
from vllm_accel.plan import obstacles, tuned
from vllm_accel.plan import tuned_results as results
from vllm_accel.plan.card import Card
from vllm_accel.plan.plan import Plan
from vllm_accel.selection.options import Binding

# In tokens. Both vendors stop here by default, since a graph pays little on a larger batch.
LARGEST_GRAPH = 512


def draft(
    plan: Plan,
    found: Draft | CheckpointError,
    target: Model | None,
    classes: Collection[str],
    parallel: bool = False,
) -> Plan:
    """Whether an Eagle3 draft can serve this target. `classes` are vLLM's architectures."""
    if isinstance(found, CheckpointError):
        return plan.finding(unread("draft-unreadable", found))
    plan = replace(plan, dialect=found.dialect, draft_bytes=found.weight_bytes)
    plan = replace(plan, draft_lacks_head=bool(found.tensors) and not found.shape("lm_head.weight"))
    if other := fit.of_the_method(found, methods.EAGLE3, classes):
        return plan.finding(other)
    if found.uninspected:
        plan = plan.finding(unread("draft-tensors-unread", found.uninspected))
    if found.dialect is None or target is None or not target.hidden_size:
        return plan
    plan = plan.finding(*fit.findings(found, fit.Target.of(target), classes))
    plan = plan.finding(*fit.of_parallel_drafting(found)) if parallel else plan
    if found.corrections:
        overruled = f"The draft's tensors overrule its config: {', '.join(found.corrections)}."
        plan = plan.finding(note("draft-config-overruled", overruled))
    length = found.config.get("max_position_embeddings")
    plan = replace(plan, draft_max_length=length)
    if length and length < target.max_length:
        too_short = (
            f"The draft was made for {length:,} tokens, and requests may have "
            f"{target.max_length:,}. Beyond its length, expect it to cost more than it saves."
        )
        plan = plan.finding(note("draft-length", too_short))
    return plan


def block_draft(plan: Plan, found: Draft, asked: Method, target: Model | None) -> Plan:
    """Whether a DFlash or DSpark draft can serve this target."""
    plan = replace(plan, dialect=found.dialect, draft_bytes=found.weight_bytes)
    if found.dialect is None:  # A class of one model's own, which vLLM knows better.
        return plan
    undeclared = block.setting(found.config, block.LAYOUT) is None
    first = block.anchor_first(found.config, asked.name)
    plan = replace(plan, draft_layout=block.LAYOUTS[first], layout_guessed=undeclared and first)
    if found.uninspected:
        plan = plan.finding(unread("draft-tensors-unread", found.uninspected))
    if target is None or not target.hidden_size:
        return plan
    return plan.finding(*block_fit.findings(found, fit.Target.of(target)))


def draft_of_another_method(
    plan: Plan, found: Draft | CheckpointError, asked: Method, target: Model | None
) -> Plan:
    """What we cannot read is left to vLLM."""
    if isinstance(found, CheckpointError) or found.method is None:
        return plan
    known = found.dialect and found.method.takes_aux_states
    if known and (other := fit.of_the_method(found, asked, ())):
        return plan.finding(other)
    of_blocks = asked.drafts_blocks and found.method.drafts_blocks
    return block_draft(plan, found, asked, target) if of_blocks else plan


def target_support(plan: Plan, speculation: Speculation, card: Card) -> Plan:
    """Whether the target can hand over aux states."""
    if not methods.uses_aux_states(speculation):
        return plan
    architecture = speculation.target.architecture
    if (why := targets.refusal(architecture)) and not card.captures_itself(architecture):
        # A vendor may register a class of its own under that name, so the built model decides.
        plan = plan.finding(refusal("target-unsupported", why, unconfirmed=True))
    pipelined = speculation.parallel.pipeline > 1 and not card.relays_aux_states(speculation)
    if pipelined and (why := targets.pipeline_refusal(architecture)):
        plan = plan.finding(refusal("target-pipeline", why))
    return plan


def mtp_head(plan: Plan, speculation: Speculation, found: mtp.Head | CheckpointError) -> Plan:
    """Whether the target holds the head. vLLM finds out late, or for a quantised one never."""
    if isinstance(found, CheckpointError):
        return plan.finding(note("mtp-head-unchecked", f"The MTP head is not checked. {found}"))
    return plan.finding(*mtp.findings(found, speculation))


def pairing(plan: Plan, setup: Setup, card: Card) -> Plan:
    """Whether the method suits the target, its cache and the scheduler."""
    speculation, method = setup.speculation, methods.used_by(setup.speculation)
    assert speculation is not None
    plan = plan.finding(*pairings.findings(setup, card.has_own_gdn))
    if method.drafts_blocks:
        plan = plan.finding(*block_fit.of_the_block(speculation))
    inherited = speculation.cache_dtype is None and setup.cache_dtype.endswith("_ds_mla")
    if inherited and speculation.draft and speculation.may_set_cache_dtype:
        sparse = speculation.draft_in_target or speculation.draft.text_fields.get("index_topk")
        plan = plan if sparse else replace(plan, draft_cache_dtype="auto")
    return plan


def aux_layers(plan: Plan, setup: Setup) -> Plan:
    """Which of the target's layers feed the draft."""
    speculation, method = setup.speculation, methods.used_by(setup.speculation)
    if speculation is None or not method.takes_aux_states:
        return plan
    if method.drafts_blocks and speculation.draft_in_target:
        return plan
    if not methods.uses_aux_states(speculation):
        return replace(plan, aux_layers=AuxLayers((), reason="it takes the target's final state"))
    claims, count = methods.claims(speculation), methods.state_count(speculation)
    chosen, depth = settings.AUX_LAYERS.value() if method.has_draft else None, setup.target.depth
    if method.drafts_blocks and not (claims.ids or chosen):
        if not (plan.dialect and depth):
            return plan
        reason = "its config names none, and these are z-lab's default"
        spread = AuxLayers(block.default_ids(count, depth), None, Origin.SPREAD, reason, True)
        return replace(plan, aux_layers=spread)
    try:
        layers = layer_ids.choose(claims, depth, count, chosen, lambda: layer_ids.shrunk(setup))
    except AuxLayerError as error:
        return plan.finding(refusal("aux-layers-unavailable", str(error)))
    if setup.parallel.pipeline > 1 and not layer_ids.ascending(layers.ids):
        unordered = (
            f"The draft takes hidden states from layers {layers.ids}, but pipeline stages pass "
            "them on in ascending order, each once. Use --pipeline-parallel-size 1."
        )
        return plan.finding(refusal("aux-layers-unordered", unordered))
    plan = replace(plan, aux_layers=layers)
    return plan.finding(warning("aux-layers-mapped", layers.warning)) if layers.warning else plan


def graphs(plan: Plan, found: DecodeGraphs | None) -> Plan:
    """Whether the largest decode batch has a graph. Upstream's sizes can step over it."""
    if found is None or found.covered >= found.requests:
        return plan
    if plan.graph_sizes_chosen:
        uncovered = (
            f"With the graph sizes that you chose, steps of more than {found.covered} requests run "
            "without a full graph, which can be several times slower. Set --max-num-seqs "
            f"{found.covered or 1}, or add the size of {found.query_length} x --max-num-seqs."
        )
        return plan.finding(warning("graphs-too-small", uncovered))
    fits = found.extensible and found.tokens <= LARGEST_GRAPH
    return replace(plan, added_graph_size=found.tokens) if fits else plan


def proposals(plan: Plan, setup: Setup, card: Card) -> Plan:
    """Whether the draft gets lookup and a window, where the user has asked for them."""
    if settings.DRAFT_LOOKUP.value() == "on":
        plan = replace(plan, lookup=not (why := obstacles.to_lookup(setup)))
        if why:
            ignored = f"{settings.DRAFT_LOOKUP.name} is ignored: {why}."
            plan = plan.finding(warning("lookup-unavailable", ignored))
    window, why = settings.DRAFT_WINDOW.value(), obstacles.to_a_window(setup)
    if not (why or card.has_windows()):
        why = f"{card.device.name} has no windowed attention for a draft in this release"
    if window and why:
        ignored = f"{settings.DRAFT_WINDOW.name} is ignored: {why}."
        return plan.finding(warning("window-unavailable", ignored))
    trained = plan.draft_max_length
    if not (window or why) and trained and trained < setup.target.max_length:
        suggested = min(trained, obstacles.SUGGESTED_WINDOWS[-1])
        advice = (
            f"{settings.DRAFT_WINDOW.name}={suggested} keeps the draft to a context like those "
            "that it has learnt from. `vllm-accel tune` on long prompts measures whether that pays."
        )
        plan = plan.finding(note("window-suggested", advice))
    return replace(plan, draft_window=window)


def patches(plan: Plan, wanted: Mapping[Patch, Status], card: Card) -> Plan:
    """Whether the patches that the configuration asks for are in place."""
    needed = []
    for patch, (state, reason) in wanted.items():
        verb = "works better with" if not patch.is_listed else "needs"
        fault = (
            f"This configuration {verb} the patch {patch.name}, which is {state.value}: {reason}."
        )
        if state is State.DECLINED:
            way_out = f"It works on {releases.working_release(releases.LINES)}."
            kind = warning if not patch.is_listed else refusal
            plan = plan.finding(kind("patch-declined", f"{fault} {way_out}"))
        elif state is State.DISPLACED:  # It may only have been wrapped.
            plan = plan.finding(warning("patch-displaced", fault))
        elif state is State.DISABLED and patch.is_listed:
            plan = plan.finding(note("patch-disabled", f"It may need {patch.name}: {reason}."))
        # Only a worker imports its own modules, so until then the release has to tell.
        here = patch.module.startswith(("vllm.", f"vllm_{card.device.vendor}."))
        coming = state is State.WAITING and here and patch.is_needed_on(vllm_release())
        if (
            patch.is_listed
            and not getattr(patch, "backends", ())
            and (coming or state in (State.APPLIED, State.DECLINED, State.DISPLACED))
        ):
            needed.append(patch.name)
    return replace(plan, patches=tuple(needed))


def tuning(plan: Plan, setup: Setup, card: Card) -> Plan:
    """What `vllm-accel tune` has measured for this engine on this card."""
    # os.path, because pathlib raises on a folder that may not be searched.
    stored = card.present and os.path.isdir(tuned.folder())  # noqa: PTH112
    if not stored or methods.used_by(setup.speculation).source is None:
        return plan
    try:
        found = results.load(tuned.folder(), tuned.key(setup, card))
    except results.UnusableResult as error:
        ignored = f"{error}, so it is ignored. Run `vllm-accel tune` to replace it."
        return plan.finding(warning("tuning-unusable", ignored))
    if found is None and any(tuned.folder().glob("*.json")):
        missed = (
            f"No result of `vllm-accel tune` in {tuned.folder()} is for this card, these shapes "
            "and these flags, so the rules choose."
        )
        plan = plan.finding(note("tuning-missed", missed))
    return replace(plan, tuned=found)


def backends(plan: Plan, setup: Setup, card: Card) -> Plan:
    """The attention backend for a typical layer of the target, and of the draft."""
    if card.backends is None or setup.target.attention_free:
        return plan
    roles: tuple[Role, ...] = ("target", "draft")
    for role in roles:
        layer = Layer.predicted(setup, role, plan.draft_window)
        requested = layer_backends.requested(layer, setup, card)
        strict = [each for each in requested if each.binding is Binding.STRICT]
        exists = role == "target" or methods.used_by(setup.speculation).has_draft
        if not exists and all(each.name in card.backends.paths() for each in strict):
            continue  # Without a draft, only a misspelt name is worth a word.
        choice = layer_backends.choose(layer, setup, card, plan)
        if role == "target":  # A model may bring a backend of its own, and heed vLLM's flag there.
            certain = bool(requested) and requested[0].source != layer_backends.FLAG
        else:
            certain = bool(strict or setup.block_size)
        plan = plan.finding(*(each if certain else _unconfirmed(each) for each in choice.findings))
        if choice.backend and exists:
            plan = replace(plan, backends=plan.backends | {role: choice})
    return plan


def limits(plan: Plan, setup: Setup, card: Card) -> Plan:
    """What the card and its graphs cannot do, and the vendor finds out only once weights load."""
    speculation, ranks = setup.speculation, setup.parallel.tensor
    shares_the_runner = methods.used_by(speculation) in (*methods.EAGLES, methods.MTP)
    asked = speculation and shares_the_runner and speculation.draft_tensor_parallel
    if asked and asked < ranks and card.keeps_drafts_whole():
        plan = replace(plan, draft_whole=True)
    elif asked and asked < ranks:
        ignored = (
            f"draft_tensor_parallel_size is {asked}, but this model runner ignores that, and "
            f"shards the draft over all {ranks} ranks. Leave it out."
        )
        plan = plan.finding(warning("draft-tensor-parallel-ignored", ignored))
    return plan.finding(*card.limits(setup, plan))


def unread(id: str, error: CheckpointError) -> Finding:
    """For a checkpoint that we could not look into. vLLM's loaders reach further than we do."""
    if not isinstance(error, Uninspectable):
        return refusal(id, str(error))
    if isinstance(error, Unreachable | NoWeights):
        return refusal(id, str(error), unconfirmed=True)
    return note(id, f"{error} The tensors are not checked.")


def _unconfirmed(finding: Finding) -> Finding:
    return replace(finding, unconfirmed=finding.severity is Severity.REFUSAL)
