"""Everything that we decide about an engine, in the order in which we decide it.

vLLM builds its config in steps, so it asks four times: `plan_draft` before it opens the draft,
`draft_length` before it lists the graph sizes, `plan_graphs` before the vendor thins them out, and
`plan_engine` once the vendor is done. The last takes over the others.

These functions are pure. They read no variable, file, registry or vLLM object, and they change,
log and raise nothing. What is particular to a method, they ask of its record in `methods/`, and
what is particular to a vendor, of its card's rules.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from vllm_accel import methods, releases, settings
from vllm_accel.checkpoint import CheckpointError
from vllm_accel.compat.configs import Setup, Speculation
from vllm_accel.compat.graphs import MOST_REQUESTS, ChosenSizes, DecodeGraphs
from vllm_accel.findings import Consequence, Finding, Severity, note, refusal, warning
from vllm_accel.methods import mtp_head
from vllm_accel.methods.aux_layers import AuxLayerError, ascending, name_layers
from vllm_accel.methods.draft import Draft
from vllm_accel.methods.eagle.fields import is_mla
from vllm_accel.patching.patch import Fix, Patch, PatchState, PatchStatus
from vllm_accel.plan import backends, lengths, nodes, vllm_rules
from vllm_accel.plan.card import Card
from vllm_accel.plan.facts import DraftFacts, Facts, TargetSupport
from vllm_accel.plan.plan import Features, Plan, Watching
from vllm_accel.plan.tuned_results import UnusableResult
from vllm_accel.selection.options import Binding

# In tokens. Both vendors stop here by default, since a graph pays little on a larger batch.
LARGEST_GRAPH = 512
SUGGESTED_WINDOWS = (256, 2048)
LOSSY_VERIFICATION = {
    "synthetic": "accepts draft tokens by chance, which is only for measuring speed",
    "fly": "accepts some draft tokens that the target rejects",
}
LENGTH_PATCHES = (
    "draft-length",
    "draft-length-config",
    "draft-length-passes",
    "draft-length-ranks",
)


def plan_draft(facts: DraftFacts) -> Plan:
    """Decide which method a draft is for, whether it fits, and how vLLM is to read it."""
    method, draft = methods.asked_for(facts.arguments), facts.pairing.draft
    if not isinstance(draft, Draft):
        draft_plan, findings = method.plan_draft(facts.pairing)
        return Plan(draft=draft_plan).finding(*findings)
    recognised = draft.method in methods.TRAINED and (draft.dialect or method is methods.EAGLE3)
    if facts.arguments.method is None and recognised and draft.method:
        method = draft.method  # vLLM would guess from the folder's name.
    draft_plan, findings = method.plan_draft(facts.pairing)
    # Otherwise vllm-ascend holds an MLA draft that vLLM does not know to the rule for GQA.
    splits_context = facts.parallel.decode_context > 1 and facts.card.needs_mla_draft_named
    draft_plan = replace(draft_plan, named_as_mla=splits_context and is_mla(draft.config))
    # vLLM's validators are next, and their errors for such a target name no way out.
    speculation = Speculation(
        method.name, 0, facts.target, None, facts.parallel, unparsed_draft=draft.config
    )
    findings += _unsupported_target(speculation, facts.card, facts.support)
    named = method.name if method in methods.TRAINED else None
    return Plan(method=named, draft=draft_plan).finding(*findings)


def plan_graphs(graphs: DecodeGraphs | None, chosen: ChosenSizes) -> Plan:
    """See that the largest decode batch has a graph. Upstream's sizes can step over it."""
    if graphs is None or graphs.covered >= graphs.requests or not graphs.extensible:
        return Plan()
    ceiling = (chosen.ceiling or 0) if chosen.settings else LARGEST_GRAPH
    return Plan(added_graph_size=graphs.tokens if graphs.tokens <= ceiling else None)


def plan_engine(facts: Facts) -> Plan:
    """Decide all the rest. Each step gets the plan so far, and returns it with its own part."""
    speculation, earlier = facts.setup.speculation, facts.draft_plan
    plan = Plan(
        facts.card.device.name,
        facts.vllm,
        speculation.method if speculation else None,
        speculation.tokens if speculation else 0,
        draft=replace(earlier.draft, translation=None, block_config=None),  # They have been used.
        backend_flag=facts.setup.backend,
        added_graph_size=facts.graph_plan.added_graph_size,
    ).finding(*earlier.findings)
    for step in (
        pairing,
        aux_layers,
        nodes.draft_in_agreement,
        features,
        draft_length,
        outside_the_graphs,
        watching,
        tuning,
        attention_backends,
        patches,
        limits,
    ):
        plan = step(plan, facts)
    return plan


def outside_the_graphs(plan: Plan, facts: Facts) -> Plan:
    """Name the batch size from which decode steps miss the graphs that the vendor has kept."""
    graphs, chosen = facts.graphs, facts.chosen_sizes
    if graphs and plan.features.lengths and not chosen.settings:
        # A length without a graph is chosen only if it is the faster, and the shortest has most.
        graphs = replace(graphs, query_length=1, covered=LARGEST_GRAPH)
    if graphs is None or graphs.covered >= graphs.requests:
        return plan
    in_tokens = graphs.setting != MOST_REQUESTS and graphs.query_length > 1
    largest = f"{graphs.query_length} x --max-num-seqs" if in_tokens else "--max-num-seqs"
    outside = (
        f"Decode steps of {graphs.covered + 1} requests or more run outside the graphs, which can "
        f"be several times slower. Set --max-num-seqs {graphs.covered or 1}, or"
    )
    if chosen.settings:
        more = (
            f"extend your {' and '.join(chosen.settings)} to --max-num-seqs requests of "
            f"{graphs.query_length} token{'s' * (graphs.query_length != 1)} each."
        )
        return plan.finding(warning("graphs-too-small", f"{outside} {more}"))
    more = f'set "{graphs.setting}" in --compilation-config to {largest}, which takes memory.'
    return plan.finding(note("graphs-end", f"{outside} {more}"))


def pairing(plan: Plan, facts: Facts) -> Plan:
    """Check that the method suits the target, its cache and the scheduler."""
    setup, speculation = facts.setup, facts.setup.speculation
    if speculation is None:
        return plan
    method = methods.used_by(speculation)
    plan = plan.finding(*_unsupported_target(speculation, facts.card, facts.support))
    if isinstance(facts.head, CheckpointError):
        plan = plan.finding(
            note("mtp-head-unchecked", f"The MTP head is not checked. {facts.head}")
        )
    elif facts.head:
        plan = plan.finding(*mtp_head.findings(facts.head, speculation))
        plan = replace(plan, draft=replace(plan.draft, lacks_head=facts.head.lacks_lm_head))
    for finding in method.findings(setup):
        # That fault is in vLLM's Gated DeltaNet layers, which a vendor may have replaced.
        replaced = finding.id == "lookup-corrupts-state" and facts.card.has_own_gdn
        plan = plan.finding(_unconfirmed(finding) if replaced else finding)
    if how := LOSSY_VERIFICATION.get(speculation.verification):
        lossy = (
            f'rejection_sample_method "{speculation.verification}" {how}. The text is not the '
            "target's, so leave that setting out wherever the text is used or scored."
        )
        plan = plan.finding(warning("verification-lossy", lossy))
    budget, slots = setup.budget, speculation.slots
    if budget and slots * budget.requests >= budget.tokens:
        enough = budget.requests * (slots + method.verify_length(speculation.tokens))
        exhausted = (
            f"Drafting reserves {slots} tokens for each of {budget.requests} requests, which "
            f"leaves nothing of --max-num-batched-tokens {budget.tokens}. It must be at least "
            f"{slots * budget.requests + 1}, and {enough} lets every request step. Or lower "
            "--max-num-seqs."
        )
        plan = plan.finding(refusal("token-budget", exhausted))
    inherited = speculation.cache_dtype is None and setup.cache_dtype.endswith("_ds_mla")
    if inherited and speculation.draft and speculation.may_set_cache_dtype:
        sparse = speculation.draft_in_target or speculation.draft.text_fields.get("index_topk")
        plan = plan if sparse else replace(plan, draft=replace(plan.draft, cache_dtype="auto"))
    return plan


def aux_layers(plan: Plan, facts: Facts) -> Plan:
    """Choose the target's layers that feed the draft."""
    speculation = facts.setup.speculation
    if speculation is None or "aux-layers" in facts.setup.missing_fixes:
        return plan
    method, chosen = methods.used_by(speculation), facts.settings.aux_layers
    try:
        layers = method.aux_layers(speculation, plan.draft, chosen, facts.shrunk)
    except AuxLayerError as error:
        return plan.finding(refusal("aux-layers-unavailable", str(error)))
    if layers and speculation.parallel.pipeline > 1 and not ascending(layers.ids):
        unordered = (
            f"The draft takes hidden states from {name_layers(layers.ids)}, but pipeline stages "
            "pass them on in ascending order, each once. Use --pipeline-parallel-size 1."
        )
        return plan.finding(refusal("aux-layers-unordered", unordered))
    if layers and layers.warning:
        plan = plan.finding(warning("aux-layers-mapped", layers.warning))
    return replace(plan, aux_layers=layers)


def setup_in_workers(facts: Facts) -> Setup:
    """Return the setup once the two steps above are applied, which layers and patches must suit."""
    speculation = facts.setup.speculation
    if speculation is None or speculation.draft is None:
        return facts.setup
    plan = aux_layers(pairing(facts.draft_plan, facts), facts)
    draft = replace(speculation.draft, fields=speculation.draft.fields | plan.draft_fields)
    cache_dtype = plan.draft.cache_dtype or speculation.cache_dtype
    speculation = replace(speculation, draft=draft, cache_dtype=cache_dtype)
    return replace(facts.setup, speculation=speculation)


def features(plan: Plan, facts: Facts) -> Plan:
    """Give the draft lookup and a window, where the user has asked for them and they can work."""
    setup, lookup, window = facts.setup, facts.settings.lookup, facts.settings.window
    if lookup and (why := why_no_lookup(setup) or _why_off("draft-lookup", facts)):
        ignored = f"{settings.DRAFT_LOOKUP.name} is ignored: {why}."
        plan, lookup = plan.finding(warning("lookup-unavailable", ignored)), False
    why = why_no_window(setup, facts.card) or _why_off("draft-window", facts)
    trained = plan.draft.max_length
    if window and why:
        ignored = f"{settings.DRAFT_WINDOW.name} is ignored: {why}."
        plan, window = plan.finding(warning("window-unavailable", ignored)), None
    elif not (window or why) and trained and trained < setup.target.max_length:
        advice = (
            f"{settings.DRAFT_WINDOW.name}={min(trained, SUGGESTED_WINDOWS[-1])} keeps the draft "
            "to contexts like those that it was trained on. To measure whether that pays, run "
            "vllm-accel tune on long prompts."
        )
        plan = plan.finding(note("window-suggested", advice))
    return replace(plan, features=Features(lookup, window))


def draft_length(plan: Plan, facts: Facts) -> Plan:
    """Let the scheduler choose the draft length, where the user has asked for that and it can."""
    setup, name = facts.setup, settings.DRAFT_LENGTH.name
    why = lengths.why_fixed(setup, facts.card)
    if not facts.settings.auto_length:
        return replace(plan, length_could_vary=not why)
    why = why or next(filter(None, (_why_off(patch, facts) for patch in LENGTH_PATCHES)), None)
    if why or setup.speculation is None:
        ignored = f"{name} is ignored, and the draft length stays as it is: {why}."
        return plan.finding(warning("length-fixed", ignored))
    candidates = lengths.candidates(setup.speculation.tokens)
    return replace(plan, features=replace(plan.features, lengths=candidates))


def watching(plan: Plan, facts: Facts) -> Plan:
    """Give the acceptance watch the statistics that vLLM does not keep by default."""
    setup = facts.setup
    if not methods.used_by(setup.speculation).proposes or _why_off("acceptance-watch", facts):
        return plan
    lacks_graph_stats = setup.graph_mode != "NONE" and not setup.graph_stats
    counts_lookup = plan.features.lookup and not _why_off("lookup-stats", facts)
    return replace(plan, watching=Watching(lacks_graph_stats, counts_lookup))


def why_no_lookup(setup: Setup) -> str | None:
    speculation = setup.speculation
    if speculation is None or not methods.used_by(speculation).has_draft:
        return "it works beside a draft, and this engine has none"
    if speculation.prefill_only:
        return "this prefill node verifies no draft tokens"
    if speculation.unpadded:
        return "disable_padded_drafter_batch keeps the sampled tokens off the device"
    if speculation.verification == "probabilistic":  # Before 0.23, which keeps its logits apart.
        return 'rejection_sample_method "probabilistic" cannot verify a copied token'
    if setup.watermarked:
        return "a copied token would carry no watermark"
    if speculation.samples_drafts and setup.sharded_sampling:
        return "batch-sharded sampling keeps a probabilistic draft's logits on other ranks"
    return None


def why_no_window(setup: Setup, card: Card) -> str | None:
    speculation = setup.speculation
    if why := methods.used_by(speculation).why_no_window():
        return why
    if speculation is None or speculation.draft is None:
        return "vLLM has no config for the draft"
    if methods.drafts_with_mla(speculation):
        return "the draft uses MLA, whose backends have no window"
    if speculation.draft.window and speculation.draft_windowed:
        return "the draft has a window of its own"
    if setup.all_layers_windowed:
        return "vLLM already gives the draft the window that all of the target's layers have"
    if setup.parallel.decode_context > 1:
        return "decode context parallelism has no windows"
    if setup.target.window and not setup.hybrid_cache:
        return "without the hybrid KV cache manager, it would share a group with the target's own"
    if not card.has_windows(speculation.cache_dtype or setup.cache_dtype):
        return f"{card.device.name} has no windows for a draft with this release and KV cache type"
    return None


def tuning(plan: Plan, facts: Facts) -> Plan:
    """Take what `vllm-accel tune` has measured for this engine on this card."""
    measured = facts.measured
    if isinstance(measured, UnusableResult):
        ignored = f"{measured}, so it is ignored. Run vllm-accel tune to replace it."
        return plan.finding(warning("tuning-unusable", ignored))
    if facts.other_results:
        missed = (
            f"No result of vllm-accel tune in {facts.other_results} is for this card, these "
            "shapes and these flags, so the rules choose the backends."
        )
        plan = plan.finding(note("tuning-missed", missed))
    if measured and measured.caveat:
        plan = plan.finding(warning("tuning-unchecked", measured.caveat))
    return replace(plan, tuned=measured)


def attention_backends(plan: Plan, facts: Facts) -> Plan:
    """Choose the backend for a typical layer of the target, and then of the draft."""
    if facts.why_no_offers:
        later = f"Each layer's backend is chosen as it is built ({facts.why_no_offers})."
        return plan.finding(note("backends-unforeseen", later))
    for role in facts.offers:
        offer = backends.offer_for(role, facts, plan)
        requested = backends.requested(offer.layer, facts)
        strict = [request for request in requested if request.binding is Binding.STRICT]
        exists = role == "target" or methods.used_by(facts.setup.speculation).has_draft
        if not exists and all(request.name in offer.names for request in strict):
            continue  # Without a draft, only a misspelt name is worth a word.
        choice = backends.choose(offer, facts, plan)
        if role == "target":  # A model may bring a backend of its own, and heed vLLM's flag there.
            certain = bool(requested) and requested[0].source != backends.FLAG
        else:
            certain = bool(strict or facts.setup.block_size)
        plan = plan.finding(*(choice.findings if certain else map(_unconfirmed, choice.findings)))
        if choice.backend and exists:
            plan = replace(plan, backends=plan.backends | {role: choice})
    return plan


def patches(plan: Plan, facts: Facts) -> Plan:
    """List the fixes that the engine needs, and say what follows from each patch that is off."""
    listed, disabled = [], []
    for patch, status in facts.patches.items():
        if not _is_needed(patch, status, plan, facts):
            continue
        if status.state in (PatchState.APPLIED, PatchState.WAITING):
            listed += [patch.name] * patch.is_listed
        elif finding := _without(patch, status, facts):
            plan = plan.finding(finding)
        elif status.state is PatchState.DISABLED:
            disabled.append(patch.name)
    if disabled:
        left_out = (
            f"{settings.DISABLE_PATCHES.name} turns off patches that this configuration may need: "
            f"{', '.join(disabled)}."
        )
        plan = plan.finding(note("patch-disabled", left_out))
    return replace(plan, patches=tuple(listed))


def declined_fixes(statuses: Mapping[Patch, PatchStatus]) -> Iterator[Finding]:
    """Point to the declined fixes, for when vLLM has refused a draft before any plan was made."""
    if names := [
        patch.name for patch, (state, _) in statuses.items() if state is PatchState.DECLINED
    ]:
        yield warning(
            "patch-declined",
            "vLLM refuses this draft. Some patches do not fit this vLLM, which may be why: "
            f"{', '.join(names)}. For the reasons, run vllm-accel doctor.",
        )


def limits(plan: Plan, facts: Facts) -> Plan:
    """Name what vLLM or the card cannot do, which they find out only in the workers."""
    setup, card, speculation = facts.setup, facts.card, facts.setup.speculation
    if card.backends is None:
        return plan
    shares_the_runner = methods.used_by(speculation) in (*methods.EAGLES, methods.MTP)
    draft_ranks = speculation and shares_the_runner and speculation.draft_tensor_parallel
    if draft_ranks and draft_ranks < setup.parallel.tensor:
        if card.keeps_drafts_whole():
            plan = replace(plan, draft=replace(plan.draft, unsharded=True))
        else:
            ignored = (
                f"draft_tensor_parallel_size is {draft_ranks}, but this model runner ignores "
                f"that, and shards the draft over all {setup.parallel.tensor} ranks. Leave it out."
            )
            plan = plan.finding(warning("draft-tensor-parallel-ignored", ignored))
    return plan.finding(*vllm_rules.refusals(setup, card.device.vendor), *card.limits(setup, plan))


def _unsupported_target(
    speculation: Speculation, card: Card, support: TargetSupport
) -> Iterator[Finding]:
    """Check that the target can hand over the aux states that the method takes."""
    if not methods.uses_aux_states(speculation):
        return
    if support.why_no_aux_states and not card.captures_itself(speculation.target.architecture):
        # A vendor may register a class of its own under that name, so the built model decides.
        yield refusal("target-unsupported", support.why_no_aux_states, unconfirmed=True)
    relayed = card.relays_aux_states(speculation.target, support.is_hooked)
    if speculation.parallel.pipeline > 1 and not relayed and support.why_no_pipeline:
        yield refusal("target-pipeline", support.why_no_pipeline)


def _is_needed(patch: Patch, status: PatchStatus, plan: Plan, facts: Facts) -> bool:
    if status.state is PatchState.NOT_NEEDED:
        return False
    chosen = {choice.backend for choice in plan.backends.values()}
    if isinstance(patch, Fix) and patch.backends and chosen.isdisjoint(patch.backends):
        # A wrapper that has failed was running, so its backend is in use whoever chose it.
        return status.state is PatchState.FAILED and not patch.precautionary
    if status.state in (PatchState.WAITING, PatchState.DISABLED):  # It has probed nothing.
        here = patch.module.startswith(("vllm.", f"vllm_{facts.card.device.vendor}."))
        return here and patch.releases.may_include(facts.setup.release)
    return True


def _without(patch: Patch, status: PatchStatus, facts: Facts) -> Finding | None:
    """Say what follows from a patch that is not in place. The guard has told of one that failed."""
    state, reason = status
    verb = "has" if state is PatchState.FAILED else "is"
    fault = f"The patch {patch.name} {verb} {state.value}: {reason}."
    if state is PatchState.DISPLACED:  # It may only have been wrapped.
        return warning("patch-displaced", fault)
    release = releases.pinned_set(facts.card.device.vendor or "host", facts.vllm).pins["vllm"][0]
    way_out = {
        PatchState.DISABLED: f"Take it out of {settings.DISABLE_PATCHES.name}.",
        PatchState.FAILED: "Please report this with the output of vllm-accel doctor.",
    }.get(state, f"It works on vLLM {release}.")
    if isinstance(patch, Fix) and patch.without is Consequence.WRONG_OUTPUT:
        if patch.backends and patch.name in facts.setup.missing_fixes:
            return None  # The card's rules have chosen the backend knowing that it is off.
        wrong = f"{fault} Without it, this configuration gives wrong output. {way_out}"
        return refusal(
            "patch-disabled" if state is PatchState.DISABLED else "patch-declined", wrong
        )
    if state is not PatchState.DECLINED:
        return None
    risk = patch.without.value if isinstance(patch, Fix) else "losing what it does"
    return warning("patch-declined", f"{fault} Without it, this engine risks {risk}. {way_out}")


def _why_off(name: str, facts: Facts) -> str | None:
    for patch, (state, _) in facts.patches.items():
        if patch.name == name and state not in (PatchState.APPLIED, PatchState.WAITING):
            return f"the patch {name} is {state.value}"
    return None


def _unconfirmed(finding: Finding) -> Finding:
    return replace(finding, unconfirmed=finding.severity is Severity.REFUSAL)
