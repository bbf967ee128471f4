"""The backend for one layer, predicted or real: the user's choice, then `tune`, then rules."""

from collections.abc import Collection
from dataclasses import replace

from vllm_accel import methods, settings
from vllm_accel.compat.attention import Layer
from vllm_accel.compat.configs import Setup
from vllm_accel.plan.card import Card
from vllm_accel.plan.plan import Plan
from vllm_accel.plan.tuned_results import Winner
from vllm_accel.selection import ranking
from vllm_accel.selection.options import Binding, Options, RequestedBackend
from vllm_accel.selection.ranking import Choice

FLAG = "--attention-backend"
DRAFT_FLAG = "attention_backend in --speculative-config"


def choose(layer: Layer, setup: Setup, card: Card, plan: Plan) -> Choice:
    """The target chooses first, but keeps in mind what the draft could use beside it."""
    if (why := card.left_to_upstream(layer, setup)) and not _unfit_for_any_cache(layer, card):
        return Choice(layer.flag, why)
    own, partners = options(layer, setup, card, plan.winner), []
    if card.backends_must_agree and methods.used_by(setup.speculation).has_draft:
        if layer.role == "target":
            draft = Layer.predicted(setup, "draft")
            partners = ranking.possible(options(draft, setup, card, plan.winner))
        elif (target := plan.backends.get("target")) and (name := target.backend):
            for_target = options(Layer.predicted(setup, "target"), setup, card, None, [name])
            partners = for_target.named(name)
    return ranking.choose(ranking.beside(own, partners))


def options(
    layer: Layer, setup: Setup, card: Card, winner: Winner | None, also: Collection[str] = ()
) -> Options:
    assert card.backends is not None
    wanted = requested(layer, setup, card)
    tuned = None if winner is None else winner.backend_of(layer.role)
    named = [*(each.name for each in wanted), *filter(None, [tuned]), *also, *card.reserves(layer)]
    found = tuple(card.judge(each, layer, setup) for each in card.backends.candidates(layer, named))
    names, device = tuple(card.backends.paths()), card.device
    # Recurrent layers stretch the attention block to hold their state, to sizes such as 544.
    seen = not (setup.target.may_bring_backends or setup.target.recurrent)
    return Options(
        layer.role, device.name, found, wanted, tuned, names, setup.block_size, device.known, seen
    )


def requested(layer: Layer, setup: Setup, card: Card) -> tuple[RequestedBackend, ...]:
    """In order of precedence."""

    def flag(name: str | None, source: str, binding: Binding) -> RequestedBackend | None:
        return RequestedBackend(name, source, binding) if name and card.honours(name) else None

    ours = _variable(settings.ATTENTION_BACKEND, Binding.STRICT)
    if layer.role == "target":
        given = [
            flag(layer.flag, FLAG, Binding.STRICT),
            ours or _variable(settings.LEGACY_ATTENTION_BACKEND, Binding.LENIENT),
        ]
    else:
        own = setup.speculation.backend if setup.speculation else None
        given = [
            flag(own, DRAFT_FLAG, Binding.STRICT),
            _variable(settings.DRAFT_ATTENTION_BACKEND, Binding.STRICT),
            flag(layer.flag, FLAG, Binding.INHERITED),
            None if ours else _variable(settings.LEGACY_ATTENTION_BACKEND, Binding.INHERITED),
        ]
    return tuple(filter(None, given))


def named_by_a_variable() -> bool:
    return any(variable.text() for variable in settings.BACKENDS)


def _unfit_for_any_cache(layer: Layer, card: Card) -> bool:
    """Whether upstream holds something against the flag's backend that is not the cache's type."""
    assert card.backends is not None
    plain = replace(layer, cache_dtype="auto", options={**layer.options, "kv_cache_dtype": "auto"})
    found = (card.backends.candidates(each, [layer.flag or ""]) for each in (layer, plain))
    held = [{why for c in each if c.name == layer.flag for why in c.rejections} for each in found]
    return bool(held[0] & held[1])


def _variable(variable: settings.Variable, binding: Binding) -> RequestedBackend | None:
    name = (variable.text() or "AUTO").upper()  # as vLLM reads its flag
    return None if name == "AUTO" else RequestedBackend(name, variable.name, binding)
