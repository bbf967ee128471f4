"""The backends that the user has named, in order of precedence."""

from typing import Any

from vllm_accel import settings
from vllm_accel.selection.facts import Force, Wish

FLAG = "--attention-backend"
DRAFT_FLAG = "attention_backend in --speculative-config"


def for_target(flag: Any) -> tuple[Wish, ...]:
    """`flag` is a member of vLLM's enum of backends, or None."""
    return _given(
        _from_flag(flag, FLAG, Force.STOP),
        _from_variable(settings.ATTENTION_BACKEND, Force.STOP) or _legacy(Force.WARN),
    )


def for_draft(flag: Any, inherited: Any) -> tuple[Wish, ...]:
    """`inherited` is the target's flag, where vLLM hands that on to the draft."""
    target_has_ours = _from_variable(settings.ATTENTION_BACKEND, Force.STOP)
    return _given(
        _from_flag(flag, DRAFT_FLAG, Force.STOP),
        _from_variable(settings.DRAFT_ATTENTION_BACKEND, Force.STOP),
        _from_flag(inherited, FLAG, Force.YIELD),
        None if target_has_ours else _legacy(Force.YIELD),
    )


def _legacy(force: Force) -> Wish | None:
    return _from_variable(settings.LEGACY_ATTENTION_BACKEND, force)


def _from_flag(flag: Any, source: str, force: Force) -> Wish | None:
    return Wish(flag.name, source, force) if flag else None


def _from_variable(variable: settings.Variable, force: Force) -> Wish | None:
    name = (variable.text() or "AUTO").upper()
    return None if name == "AUTO" else Wish(name, variable.name, force)  # as vLLM reads its flag


def _given(*wishes: Wish | None) -> tuple[Wish, ...]:
    return tuple(wish for wish in wishes if wish)
