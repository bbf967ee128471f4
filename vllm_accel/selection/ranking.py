"""Chooses the target's and the draft's backends together, and says why."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from vllm_accel.findings import Consequence, Finding, refusal, warning
from vllm_accel.selection.options import Binding, Candidate, Fault, Options, RequestedBackend

LONGEST_NAME_SHOWN = 80


@dataclass(frozen=True)
class Choice:
    backend: str | None
    """None if the findings refuse the layer."""
    reason: str = ""
    findings: tuple[Finding, ...] = ()
    passed_over: tuple[tuple[str, str], ...] = ()
    """The name of each other candidate that has a drawback, and that drawback."""
    default_is_wrong: bool = False
    """Whether the backend that upstream would choose is known to give wrong output."""


def possible(draft: Options) -> list[Candidate]:
    """List the backends that the draft may end up with, for the target to keep in mind."""
    granted, _ = _granted(draft)
    named = draft.named(granted.name) if granted else []
    return named if granted and granted.binding is Binding.STRICT else [*named, *draft.usable]


def beside(options: Options, partners: Sequence[Candidate]) -> Options:
    """Add a fault to each candidate that suits none of the other model's backends."""
    other = "draft" if options.role == "target" else "target"
    partners = [partner for partner in partners if not partner.fatal]

    def judged(backend: Candidate) -> Candidate:
        alike = [partner for partner in partners if partner.layout == backend.layout]
        fitting = [one for one in alike if _share_a_block_size(backend, one, options.block_size)]
        if not alike:
            cause = f"could share KV cache memory with the {other}'s backend, in another layout"
            way_out = "Without the patch shared-cache-layout, both models need the same backend."
            return backend.with_fault(Fault(cause, way_out, fatal=True))
        if not fitting:
            cause = f"has no kernel block size in common with the {other}'s backend"
        elif all(one.faults for one in fitting) and not all(one.faults for one in partners):
            cause = f"leaves the {other} only backends with known faults"
        else:
            return backend
        return backend.with_fault(Fault(cause))

    return (
        replace(options, candidates=tuple(map(judged, options.candidates))) if partners else options
    )


def choose(options: Options) -> Choice:
    """Choose one layer's backend: never one that upstream rejects, or that has a fatal fault."""
    granted, findings = _granted(options)
    defaults_faults = options.usable[0].faults if options.usable else ()
    wrong = any(fault.consequence is Consequence.WRONG_OUTPUT for fault in defaults_faults)
    if granted and all(backend.objections for backend in options.named(granted.name)):
        unusable = refusal("backend-unusable", _unusable(granted, options))
        return Choice(None, findings=(unusable,), default_is_wrong=wrong)
    if granted:
        name, reason = granted.name, f"{granted.source} names it"
    elif options.tuned in [backend.name for backend in options.sound]:
        name, reason = str(options.tuned), "vllm-accel tune measured it fastest here"
    elif ranked := _by_the_rules(options):
        name, reason = ranked
        if options.tuned:
            ignored = (
                f"vllm-accel tune chose {options.tuned[:LONGEST_NAME_SHOWN]!r}, which does not "
                f"suit this {options.role}. It is ignored."
            )
            findings.append(warning("tuned-backend-ignored", ignored))
    else:
        none_fits = refusal("no-backend", _none_fits(options))
        return Choice(None, findings=(none_fits,), default_is_wrong=wrong)
    for fault in options.named(name)[0].faults:
        message = f"The {options.role} may fail, because {name} {fault.cause}. {fault.way_out}"
        findings.append(warning("backend-fault", message.strip()))
    others = (backend for backend in options.candidates if backend.name != name)
    drawbacks = ((backend.name, _drawback(backend) or backend.objections) for backend in others)
    return Choice(
        name, reason, tuple(findings), tuple(pair for pair in drawbacks if pair[1]), wrong
    )


def contenders(options: Options) -> list[Candidate]:
    """List the backends worth timing: the one that would be chosen, then the others with no fault.

    A backend that the user has named stands alone.
    """
    chosen = options.named(choose(options).backend)
    if _granted(options)[0]:
        return chosen
    return chosen + [backend for backend in options.sound if backend not in chosen]


def _granted(options: Options) -> tuple[RequestedBackend | None, list[Finding]]:
    """Find the first request that binds or names a sound backend, and warn of those before it."""
    findings: list[Finding] = []
    sound = [backend.name for backend in options.sound]
    for request in options.requested:
        if request.binding is Binding.STRICT or request.name in sound:
            return request, findings
        if request.binding is Binding.LENIENT:
            ignored = f"{_unusable(request, options)} It is ignored."
            findings.append(warning("backend-ignored", ignored))
    return None, findings


def _by_the_rules(options: Options) -> tuple[str, str] | None:
    """Return the best backend's name and the reason, or None if every backend is ruled out."""

    def demerits(backend: Candidate) -> tuple[bool, bool]:
        return bool(backend.faults), bool(backend.slow)

    if not options.usable:
        return None
    default = options.usable[0]
    if not (options.has_rules or default.fatal):
        return default.name, f"vllm-accel has no rules for {options.device}"
    rivals = [backend for backend in options.usable if not backend.fatal] or options.sound
    if not (options.all_layers_seen or default.fatal):
        # Layers that never ask for a backend suit the default's block sizes, and perhaps no others.
        rivals = [rival for rival in rivals if rival.block_sizes.covers(default.block_sizes)]
    if not rivals:
        return None
    best = min(rivals, key=lambda rival: (*demerits(rival), rival.priority))
    if default.fatal or demerits(best) < demerits(default):
        return best.name, f"the default, {default.name}, {_drawback(default)}"
    if default.slow:
        return default.name, f"it {default.slow}, but nothing better fits"
    return default.name, f"it is the default on {options.device}"


def _unusable(request: RequestedBackend, options: Options) -> str:
    name, working = request.name[:LONGEST_NAME_SHOWN], [backend.name for backend in options.sound]
    if known := options.named(request.name):
        why = known[0].objections or f"it {_drawback(known[0])}"
        cause = f"cannot serve the {options.role}: {why}"
    else:
        cause = f"is no attention backend for {options.device}"
    nearest = [] if known else difflib.get_close_matches(name, options.names, n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    instead = f"These would work: {', '.join(working)}." if working else "No other would work."
    ways_out = _ways_out(known, options)
    return f"{request.source} names {name!r}, which {cause}.{hint} {instead}{ways_out}"


def _none_fits(options: Options) -> str:
    reasons = sorted(f"{backend.name}: {backend.objections}" for backend in options.candidates)
    ways_out = _ways_out(options.usable, options)
    return f"No attention backend can serve the {options.role} ({'; '.join(reasons)}).{ways_out}"


def _ways_out(backends: Iterable[Candidate], options: Options) -> str:
    ways = [fault.way_out for backend in backends for fault in backend.faults if fault.way_out]
    if (size := options.block_size) and size % 16 and not options.usable:
        ways.append(f"Replace --block-size {size} with a multiple of 16, or leave it out.")
    return "".join(f" {way}" for way in dict.fromkeys(ways))


def _share_a_block_size(one: Candidate, other: Candidate, block_size: int | None) -> bool:
    """Layers that share a block table need one kernel block size, which divides the cache's."""
    block = block_size or 1024  # Left to itself, vLLM takes a power of two.
    sizes = (size for size in range(1, block + 1) if block % size == 0)
    return any(one.block_sizes.takes(size) and other.block_sizes.takes(size) for size in sizes)


def _drawback(backend: Candidate) -> str:
    """Name the worst thing about a backend that upstream accepts."""
    if backend.rejections:
        return ""
    return next((fault.cause for fault in (*backend.fatal, *backend.faults)), backend.slow)
