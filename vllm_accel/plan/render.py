"""A plan as text, for the log and `check`, and as labels for /metrics."""

from collections.abc import Iterator

from vllm_accel import settings
from vllm_accel.plan.plan import Plan


def lines(plan: Plan) -> Iterator[str]:
    draft = plan.draft
    yield f"Device:      {plan.device}, with vLLM {plan.vllm}"
    if plan.method:
        tokens = f"{plan.tokens} speculative token{'s' * (plan.tokens != 1)}"
        dialect = f", {draft.dialect} draft" if draft.dialect else ""
        yield f"Method:      {plan.method}, {tokens}{dialect}"
    if draft.layout:
        guess = " (a guess, since the draft's config has no sample_from_anchor)"
        yield f"Layout:      {draft.layout}{guess * draft.layout_guessed}"
    if draft.cache_dtype:
        yield f"Draft cache: {draft.cache_dtype}, since the target's type is only for sparse MLA"
    if layers := plan.aux_layers:
        yield f"Aux layers:  {', '.join(map(str, layers.ids)) or 'none'} ({layers.reason})"
        if layers.guessed:
            yield (
                f"{'':13}This is a guess. If few draft tokens are accepted, run vllm-accel "
                f"calibrate, or set {settings.AUX_LAYERS.name}."
            )
    if lengths := plan.features.lengths:
        choices = f"{', '.join(map(str, lengths[:-1]))} or {lengths[-1]}"
        yield f"Length:      auto, so a step drafts {choices} tokens, whichever is the fastest"
    elif plan.length_could_vary:
        auto = f"{settings.DRAFT_LENGTH.name}=auto"
        yield f"Length:      fixed; set {auto} to draft as many tokens as pay at each load"
    if plan.features.lookup:
        yield "Lookup:      on, so a request copies from its context where that beats the draft"
    if window := plan.features.window:
        yield f"Window:      the draft attends to its last {window:,} tokens"
    heading = "Backends:"
    for role, choice in plan.backends.items():
        yield f"{heading:13}{role} {choice.backend}: {choice.reason}"
        heading = ""
    if size := plan.added_graph_size:
        yield f"Graphs:      one of {size} tokens is added, so that the largest batch has a graph"
    if plan.method:
        yield f"Patches:     {', '.join(plan.patches) or 'none needed'}"


def labels(plan: Plan) -> dict[str, str]:
    """Return what tells one replica of a fleet from another."""
    backends = {role: str(choice.backend) for role, choice in plan.backends.items()}
    return {
        "method": plan.method or "",
        "draft_length": f"auto, up to {plan.tokens}" if plan.features.lengths else str(plan.tokens),
        "aux_layers": ",".join(map(str, plan.aux_layers.ids if plan.aux_layers else ())),
        "target_backend": backends.get("target", ""),
        "draft_backend": backends.get("draft", ""),
        "patches": ",".join(plan.patches),
        "lookup": "on" if plan.features.lookup else "off",
        "draft_window": str(plan.features.window or ""),
        "tuned": "yes" if plan.tuned else "no",
        "device": plan.device,
        "vllm": plan.vllm,
    }
