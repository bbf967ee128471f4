"""Chooses the target's and the draft's backends together, and says why."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vllm_accel.findings import Finding, refusal, warning
from vllm_accel.selection.options import Binding, Candidate, Options, RequestedBackend

LONGEST_NAME_SHOWN = 80


@dataclass(frozen=True)
class Choice:
    backend: str | None
    """None if the findings refuse the layer."""
    reason: str = ""
    findings: tuple[Finding, ...] = ()
    passed_over: tuple[tuple[str, str], ...] = ()
    """Each other candidate that has something against it, and what."""


def possible(draft: Options) -> list[Candidate]:
    """The backends that the draft may end up with, for the target to keep in mind."""
    granted, _ = _granted(draft)
    named = draft.named(granted.name) if granted else []
    return named if granted and granted.binding is Binding.STRICT else [*named, *draft.usable]


def beside(options: Options, partners: Sequence[Candidate]) -> Options:
    """With a fault for each candidate that suits none of the other model's backends."""
    other = "draft" if options.role == "target" else "target"

    def judged(each: Candidate) -> Candidate:
        alike = [partner for partner in partners if partner.layout == each.layout]
        fitting = [one for one in alike if _share_a_block_size(each, one, options.block_size)]
        if not alike:
            fault = f"would share KV cache memory with the {other}'s backend, in another layout"
            return replace(each, fatal=(*each.fatal, fault))
        if not fitting:
            fault = f"has no kernel block size in common with the {other}'s backend"
        elif all(one.faults for one in fitting) and not all(one.faults for one in partners):
            fault = f"leaves the {other} only backends with known faults"
        else:
            return each
        return replace(each, faults=(*each.faults, fault))

    partners = [each for each in partners if not each.fatal]
    return (
        replace(options, candidates=tuple(map(judged, options.candidates))) if partners else options
    )


def choose(options: Options) -> Choice:
    """One layer's backend: never one that upstream has rejected."""
    granted, findings = _granted(options)
    if granted and granted.name not in _valid(options):
        return Choice(None, findings=(refusal("backend-unusable", _unusable(granted, options)),))
    if granted:
        name, reason = granted.name, f"{granted.source} names it"
    elif options.tuned in [each.name for each in options.sound]:
        name, reason = str(options.tuned), "`vllm-accel tune` measured it fastest here"
    elif any(not each.fatal for each in options.usable):
        name, reason = _by_the_rules(options)
        if options.tuned:
            ignored = (
                f"`vllm-accel tune` chose {options.tuned[:LONGEST_NAME_SHOWN]!r}, which does not "
                f"suit this {options.role}. It is ignored."
            )
            findings.append(warning("tuned-backend-ignored", ignored))
    else:
        return Choice(None, findings=(refusal("no-backend", _none_fits(options)),))
    faults = options.named(name)[0].faults
    findings += [warning("backend-fault", f"{name} {fault}.") for fault in faults]
    others = (each for each in options.candidates if each.name != name)
    objections = ((each.name, _drawback(each) or each.objections) for each in others)
    return Choice(name, reason, tuple(findings), tuple(pair for pair in objections if pair[1]))


def contenders(options: Options) -> list[Candidate]:
    """The backends worth timing: the one that would be chosen, then the others with no fault.

    A backend that the user has named stands alone.
    """
    chosen = options.named(choose(options).backend)
    if _granted(options)[0]:
        return chosen
    return chosen + [each for each in options.sound if each not in chosen]


def _granted(options: Options) -> tuple[RequestedBackend | None, list[Finding]]:
    """The first request that binds or names a sound backend, and warnings about those before it."""
    findings: list[Finding] = []
    for each in options.requested:
        if each.binding is Binding.STRICT or set(options.named(each.name)) & set(options.sound):
            return each, findings
        if each.binding is Binding.LENIENT:
            findings.append(
                warning("backend-ignored", f"{_unusable(each, options)} It is ignored.")
            )
    return None, findings


def _by_the_rules(options: Options) -> tuple[str, str]:
    def demerits(each: Candidate) -> tuple[bool, ...]:
        return bool(each.fatal), bool(each.faults), bool(each.slow)

    default = options.usable[0]
    if not options.has_rules:
        return default.name, f"vllm-accel has no rules for {options.device}"
    # Layers that we never see agree with the default's block sizes, and perhaps with no others.
    free = options.all_layers_seen or default.fatal
    rivals = [
        each for each in options.usable if free or each.block_sizes.covers(default.block_sizes)
    ]
    best = min(rivals, key=lambda each: (*demerits(each), each.priority))
    if demerits(best) < demerits(default):
        return best.name, f"the default, {default.name}, {_drawback(default)}"
    if default.slow:
        return default.name, f"it {default.slow}, but nothing better fits"
    return default.name, f"it is the default on {options.device}"


def _unusable(requested: RequestedBackend, options: Options) -> str:
    name, working = requested.name[:LONGEST_NAME_SHOWN], [each.name for each in options.sound]
    if known := options.named(requested.name):
        cause = (
            f"cannot serve the {options.role}: {known[0].objections or f'it {_drawback(known[0])}'}"
        )
    else:
        cause = f"is no attention backend for {options.device}"
    nearest = difflib.get_close_matches(name, working if known else options.names, n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    way_out = f"These would work: {', '.join(working)}." if working else "No other would work."
    return (
        f"{requested.source} names {name!r}, which {cause}.{hint} {way_out}{_block_hint(options)}"
    )


def _none_fits(options: Options) -> str:
    rejected = "; ".join(sorted(f"{each.name}: {each.objections}" for each in options.candidates))
    return f"No attention backend can serve the {options.role} ({rejected}).{_block_hint(options)}"


def _block_hint(options: Options) -> str:
    if (size := options.block_size) and size % 16 and not options.usable:
        return f" Replace --block-size {size} with a multiple of 16, or leave it out."
    return ""


def _share_a_block_size(one: Candidate, other: Candidate, block_size: int | None) -> bool:
    """Layers that share a block table need one kernel block size, which divides the cache's."""
    block = block_size or 1024  # Left to itself, vLLM takes a power of two.
    sizes = (size for size in range(1, block + 1) if block % size == 0)
    return any(one.block_sizes.takes(size) and other.block_sizes.takes(size) for size in sizes)


def _drawback(candidate: Candidate) -> str:
    """Of one that upstream has let through."""
    if candidate.rejections:
        return ""
    return next(iter((*candidate.fatal, *candidate.faults)), candidate.slow)


def _valid(options: Options) -> list[str]:
    return [each.name for each in options.candidates if not each.objections]
