"""Chooses the target's and the draft's backends together, and says why."""

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from vllm_accel.platforms.rocm import speed
from vllm_accel.platforms.rocm.faults import known_faults
from vllm_accel.selection.facts import Candidate, Engine, Force, Request, Wish

LONGEST_NAME_SHOWN = 80


class SelectionError(ValueError):
    """No backend, or not the one that was named, can serve a layer."""


@dataclass(frozen=True)
class Choice:
    backend: str
    reason: str
    warnings: tuple[str, ...] = ()
    passed_over: tuple[tuple[str, str], ...] = ()
    """Each other candidate that has something against it, and what."""


@dataclass(frozen=True)
class Plan:
    target: Choice
    draft: Choice


def plan(engine: Engine, target: Request, draft: Request) -> Plan:
    """The target chooses first, but keeps in mind what the draft could use beside it."""
    wish, _ = _granted("draft", draft, engine)
    options = _named(draft, wish.name) if wish else _usable(draft)
    for_target = choose(engine, "target", target, options)
    return Plan(for_target, choose(engine, "draft", draft, _named(target, for_target.backend)))


def choose(
    engine: Engine, role: str, request: Request, partners: Sequence[Candidate] = ()
) -> Choice:
    """One layer's backend: never one that upstream has rejected. Raises SelectionError.

    `partners` are the backends that the other model may use.
    """
    wish, warnings = _granted(role, request, engine)
    faults = {
        each.name: list(_faults(each, request, engine, role, partners))
        for each in request.candidates
    }
    if wish:
        choice = Choice(wish.name, f"{wish.source} names it")
    elif request.measured in _sound(request, faults):
        choice = Choice(str(request.measured), "`vllm-accel tune` measured it fastest here")
    else:
        choice = _by_the_rules(engine, role, request, faults)
        if request.measured:
            name = request.measured[:LONGEST_NAME_SHOWN]
            warnings.append(
                f"`vllm-accel tune` chose {name!r}, which does not suit this {role}. It is ignored."
            )
    warnings += [f"{choice.backend} {fault}." for fault in faults[choice.backend]]
    objections = {
        each.name: "; ".join(each.rejections) or _drawback(each.name, engine, faults)
        for each in request.candidates
        if each.name != choice.backend
    }
    passed_over = tuple((name, why) for name, why in objections.items() if why)
    return replace(choice, warnings=tuple(warnings), passed_over=passed_over)


def contenders(
    engine: Engine, role: str, request: Request, partners: Sequence[Candidate] = ()
) -> list[Candidate]:
    """The backends worth timing: the one that would be chosen, then the others with no fault.

    A backend that the user has named stands alone. Raises SelectionError.
    """
    chosen = _named(request, choose(engine, role, request, partners).backend)
    if _granted(role, request, engine)[0]:
        return chosen
    return chosen + [
        each
        for each in request.candidates
        if each not in chosen
        and not each.rejections
        and not any(_faults(each, request, engine, role, partners))
    ]


def _by_the_rules(
    engine: Engine, role: str, request: Request, faults: dict[str, list[str]]
) -> Choice:
    names = [each.name for each in _usable(request)]
    if not names:
        rejected = "; ".join(
            f"{each.name}: {', '.join(each.rejections)}" for each in request.candidates
        )
        raise SelectionError(
            f"No attention backend can serve the {role} ({rejected}).{_block_hint(engine, request)}"
        )
    default = names[0]
    if not engine.device.known:
        return Choice(default, f"vllm-accel has no rules for {engine.device.name}")

    def demerits(name: str) -> tuple[bool, bool]:
        return bool(faults[name]), speed.verifies_slowly(name, engine)

    def rank(name: str) -> tuple[bool, ...]:
        suits_role = role == "draft" and engine.eagle3 and name == speed.FOR_DRAFTS
        return *demerits(name), speed.switched_off(name, engine), not suits_role

    best = min(names, key=rank)
    if demerits(best) < demerits(default):
        return Choice(best, f"the default, {default}, {_drawback(default, engine, faults)}")
    if speed.verifies_slowly(default, engine):
        return Choice(default, "it verifies through a prefill kernel, but nothing better fits")
    return Choice(default, f"it is the default on {engine.device.name}")


def _granted(role: str, request: Request, engine: Engine) -> tuple[Wish | None, list[str]]:
    """The first wish that can be met, and warnings about those before it."""
    warnings: list[str] = []
    for wish in request.wishes:
        candidate = next(iter(_named(request, wish.name)), None)
        if candidate and not candidate.rejections:
            return wish, warnings
        message = _refusal(wish, candidate, role, request, engine)
        if wish.force is Force.STOP:
            raise SelectionError(message)
        if wish.force is Force.WARN:
            warnings.append(f"{message} It is ignored.")
    return None, warnings


def _refusal(
    wish: Wish, candidate: Candidate | None, role: str, request: Request, engine: Engine
) -> str:
    working = [
        each.name
        for each in request.candidates
        if not each.rejections and not known_faults(each.name, engine, request.layer)
    ]
    name = wish.name[:LONGEST_NAME_SHOWN]
    if candidate:
        cause = f"cannot serve the {role}: {', '.join(candidate.rejections)}"
    else:
        cause = f"is no attention backend for {engine.device.name}"
    nearest = difflib.get_close_matches(name, working if candidate else request.names, n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    way_out = f"These would work: {', '.join(working)}." if working else "No other would work."
    return (
        f"{wish.source} names {name!r}, which {cause}.{hint} {way_out}"
        f"{_block_hint(engine, request)}"
    )


def _block_hint(engine: Engine, request: Request) -> str:
    if engine.block_size and engine.block_size % 16 and not _usable(request):
        return f" Replace --block-size {engine.block_size} with a multiple of 16, or leave it out."
    return ""


def _faults(
    candidate: Candidate, request: Request, engine: Engine, role: str, partners: Sequence[Candidate]
) -> Iterator[str]:
    yield from map(str, known_faults(candidate.name, engine, request.layer))
    if partners and not any(_share_a_block_size(candidate, each, engine) for each in partners):
        other = "draft" if role == "target" else "target"
        yield f"has no kernel block size in common with the {other}'s backend"


def _share_a_block_size(one: Candidate, other: Candidate, engine: Engine) -> bool:
    """Layers that share a block table need one kernel block size, which divides the cache's."""
    block = engine.block_size or 1024  # Left to itself, vLLM takes a power of two.
    sizes = (size for size in range(1, block + 1) if block % size == 0)
    return any(one.block_sizes.takes(size) and other.block_sizes.takes(size) for size in sizes)


def _drawback(name: str, engine: Engine, faults: dict[str, list[str]]) -> str:
    if faults[name]:
        return faults[name][0]
    if speed.verifies_slowly(name, engine):
        return "verifies draft tokens through a prefill kernel"
    return ""


def _usable(request: Request) -> list[Candidate]:
    return [each for each in request.candidates if each.automatic and not each.rejections]


def _sound(request: Request, faults: dict[str, list[str]]) -> list[str]:
    return [each.name for each in request.candidates if not (each.rejections or faults[each.name])]


def _named(request: Request, name: str) -> list[Candidate]:
    return [each for each in request.candidates if each.name == name]
