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


def choose_both(target: Options, draft: Options) -> tuple[Choice, Choice]:
    """The target chooses first, but keeps in mind what the draft could use beside it."""
    granted, _ = _granted(draft)
    for_target = choose(beside(target, draft.named(granted.name) if granted else draft.usable))
    return for_target, choose(beside(draft, target.named(for_target.backend)))


def beside(options: Options, partners: Sequence[Candidate]) -> Options:
    """With a fault for each candidate that suits none of the other model's backends."""
    other = "draft" if options.role == "target" else "target"
    fault = f"has no kernel block size in common with the {other}'s backend"

    def judged(each: Candidate) -> Candidate:
        suits = (_share_a_block_size(each, partner, options.block_size) for partner in partners)
        return replace(each, faults=(*each.faults, fault)) if partners and not any(suits) else each

    return replace(options, candidates=tuple(map(judged, options.candidates)))


def choose(options: Options) -> Choice:
    """One layer's backend: never one that upstream has rejected."""
    granted, findings = _granted(options)
    if granted and granted.name not in _valid(options):
        return Choice(None, findings=(refusal("backend-unusable", _unusable(granted, options)),))
    if granted:
        name, reason = granted.name, f"{granted.source} names it"
    elif options.tuned in [each.name for each in options.sound]:
        name, reason = str(options.tuned), "`vllm-accel tune` measured it fastest here"
    elif options.usable:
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
    objections = ((each.name, each.objections or _drawback(each)) for each in others)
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
    """The first request that binds or can be met, and warnings about those before it."""
    findings: list[Finding] = []
    for each in options.requested:
        if each.binding is Binding.STRICT or each.name in _valid(options):
            return each, findings
        if each.binding is Binding.LENIENT:
            findings.append(
                warning("backend-ignored", f"{_unusable(each, options)} It is ignored.")
            )
    return None, findings


def _by_the_rules(options: Options) -> tuple[str, str]:
    def demerits(each: Candidate) -> tuple[bool, bool]:
        return bool(each.faults), bool(each.slow)

    default = options.usable[0]
    if not options.has_rules:
        return default.name, f"vllm-accel has no rules for {options.device}"
    best = min(options.usable, key=lambda each: (*demerits(each), each.priority))
    if demerits(best) < demerits(default):
        return best.name, f"the default, {default.name}, {_drawback(default)}"
    if default.slow:
        return default.name, f"it {default.slow}, but nothing better fits"
    return default.name, f"it is the default on {options.device}"


def _unusable(requested: RequestedBackend, options: Options) -> str:
    name, working = requested.name[:LONGEST_NAME_SHOWN], [each.name for each in options.sound]
    if known := options.named(requested.name):
        cause = f"cannot serve the {options.role}: {known[0].objections}"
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
    return next(iter(candidate.faults), candidate.slow)


def _valid(options: Options) -> list[str]:
    return [each.name for each in options.candidates if not each.rejections]
