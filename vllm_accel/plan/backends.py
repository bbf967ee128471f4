"""Chooses one layer's backend: the user's request, then `tune`'s result, then the rules."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from vllm_accel import methods, settings
from vllm_accel.compat.attention import Layer, Role
from vllm_accel.findings import Finding, refusal
from vllm_accel.plan import nodes
from vllm_accel.plan.facts import Facts, Offer
from vllm_accel.plan.plan import Plan
from vllm_accel.plan.tuned_results import Winner
from vllm_accel.selection import ranking
from vllm_accel.selection.options import Binding, Candidate, Options, RequestedBackend
from vllm_accel.selection.ranking import Choice

FLAG = "--attention-backend"
DRAFT_FLAG = "attention_backend in --speculative-config"


def choose(offer: Offer, facts: Facts, plan: Plan) -> Choice:
    """Choose for a predicted or a real layer. The target keeps in mind what the draft could use."""
    layer, card = offer.layer, facts.card
    if (why := card.left_to_upstream(layer, facts.setup)) and not offer.flag_is_unfit:
        return Choice(card.bound_backend(layer, facts.setup) or layer.flag, why)
    partners = []
    if card.backends_must_agree and methods.used_by(facts.setup.speculation).has_draft:
        if layer.role == "target":
            partners = ranking.possible(
                options(offer_for("draft", facts, plan), facts, plan.winner)
            )
        elif target := plan.backends.get("target"):
            partners = options(facts.offers["target"], facts, None).named(target.backend)
    judged, setup = ranking.beside(options(offer, facts, plan.winner), partners), facts.setup
    heeded = (FLAG, DRAFT_FLAG) if setup.heeds_draft_backend else (FLAG,)
    flags = [request.name for request in judged.requested if request.source in heeded]
    if setup.shares_cache:
        choice = nodes.backend_in_agreement(judged, flags, setup)
    else:
        choice = ranking.choose(judged)
    # vLLM heeds its own flags without us, so its default does not matter then.
    return replace(choice, default_is_wrong=False) if choice.backend in flags else choice


def without_their_fixes(built: Collection[tuple[str, Layer]], facts: Facts) -> Iterator[Finding]:
    """Refuse each backend that is wrong for want of a fix, where we could not choose another."""
    card, setup = facts.card, facts.setup
    mended, causes, layouts = replace(setup, missing_fixes=frozenset()), [], set()
    for name, layer in built:
        now, with_fixes = (card.judge(Candidate(name), layer, each) for each in (setup, mended))
        causes += [f"{name} {one.cause}." for one in now.fatal if one not in with_fixes.fatal]
        layouts.add(now.layout)
    if len(layouts) > 1 and setup.hybrid_cache and any(one.sliding_window for _, one in built):
        names = " and ".join(sorted(layouts))
        causes.append(f"{names} share KV cache memory without the patch shared-cache-layout.")
    for cause in dict.fromkeys(causes):
        yield refusal(
            "backend-unusable",
            f"{cause} The output would be wrong. Restore that patch, name another backend, or "
            f"unset {settings.PLATFORM.name} so that vllm-accel chooses one.",
        )


def offer_for(role: Role, facts: Facts, plan: Plan) -> Offer:
    if role == "draft" and plan.features.window and facts.windowed_draft:
        return facts.windowed_draft
    return facts.offers[role]


def options(offer: Offer, facts: Facts, winner: Winner | None) -> Options:
    """Add the card's rules and the user's requests to what upstream offers."""
    layer, setup, card = offer.layer, facts.setup, facts.card
    return Options(
        layer.role,
        card.device.name,
        tuple(card.judge(candidate, layer, setup) for candidate in offer.candidates),
        requested(layer, facts),
        winner.backend_of(layer.role) if winner else None,
        offer.names,
        setup.block_size,
        card.device.known,
        # Recurrent layers stretch the attention block to hold their state, to sizes such as 544.
        all_layers_seen=not (setup.target.may_bring_backends or setup.target.recurrent),
    )


def requested(layer: Layer, facts: Facts) -> tuple[RequestedBackend, ...]:
    """List the backends that the user has named for this layer, in order of precedence."""

    def flag(name: str | None, source: str, binding: Binding) -> RequestedBackend | None:
        honoured = name and facts.card.honours(name)
        return RequestedBackend(name, source, binding) if name and honoured else None

    given, speculation = facts.settings, facts.setup.speculation
    variable = _variable(given.attention_backend, settings.ATTENTION_BACKEND, Binding.STRICT)
    legacy = None if variable else given.legacy_attention_backend
    if layer.role == "target":
        requests = [
            flag(layer.flag, FLAG, Binding.STRICT),
            variable,
            _variable(legacy, settings.LEGACY_ATTENTION_BACKEND, Binding.LENIENT),
        ]
    else:
        own = given.draft_attention_backend
        requests = [
            flag(speculation.backend if speculation else None, DRAFT_FLAG, Binding.STRICT),
            _variable(own, settings.DRAFT_ATTENTION_BACKEND, Binding.STRICT),
            flag(layer.flag, FLAG, Binding.INHERITED),
            _variable(legacy, settings.LEGACY_ATTENTION_BACKEND, Binding.INHERITED),
        ]
    return tuple(filter(None, requests))


def _variable(
    text: str | None, variable: settings.Variable, binding: Binding
) -> RequestedBackend | None:
    name = (text or "AUTO").upper()  # as vLLM reads its flag
    return None if name == "AUTO" else RequestedBackend(name, variable.name, binding)
