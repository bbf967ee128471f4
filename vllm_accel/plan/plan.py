"""What start-up has decided about one engine."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from vllm_accel.findings import Finding
from vllm_accel.methods.aux_layers import AuxLayers
from vllm_accel.plan.tuned_results import Measured, Winner
from vllm_accel.selection.ranking import Choice


@dataclass(frozen=True)
class Plan:
    """What does not apply, or was kept from being answered, is None or empty."""

    device: str = ""
    vllm: str = ""
    method: str | None = None
    tokens: int = 0
    dialect: str | None = None
    draft_bytes: int | None = None
    draft_max_length: int | None = None
    """As its config states it."""
    draft_lacks_head: bool = False
    """True only if its tensors were read."""
    draft_whole: bool = False
    """Whether each tensor-parallel rank holds all of the draft."""
    draft_layout: str | None = None
    """Of a block draft."""
    layout_guessed: bool = False
    draft_cache_dtype: str | None = None
    """Where the draft cannot share the target's."""
    aux_layers: AuxLayers | None = None
    lookup: bool = False
    draft_window: int | None = None
    patches: tuple[str, ...] = ()
    """Those that the configuration cannot work without."""
    tuned: Measured | None = None
    backends: dict[str, Choice] = field(default_factory=dict)
    """By role, as predicted from the configs. A worker corrects its copy as layers are built."""
    graph_sizes_chosen: bool | None = None
    added_graph_size: int | None = None
    """In tokens."""
    findings: tuple[Finding, ...] = ()

    @property
    def winner(self) -> Winner | None:
        return self.tuned.nearest(self.tokens) if self.tuned else None

    def finding(self, *findings: Finding) -> "Plan":
        """This plan with those findings too, each once."""
        return replace(self, findings=tuple(dict.fromkeys((*self.findings, *findings))))

    def labels(self) -> dict[str, str]:
        """What tells one replica of a fleet from another."""
        backends = {role: str(choice.backend) for role, choice in self.backends.items()}
        return {
            "method": self.method or "",
            "draft_length": str(self.tokens),
            "aux_layers": ",".join(map(str, self.aux_layers.ids if self.aux_layers else ())),
            "target_backend": backends.get("target", ""),
            "draft_backend": backends.get("draft", ""),
            "patches": ",".join(self.patches),
            "lookup": "on" if self.lookup else "off",
            "draft_window": str(self.draft_window or ""),
            "tuned": "yes" if self.tuned else "no",
            "device": self.device,
            "vllm": self.vllm,
        }

    def lines(self, passed_over: bool = False) -> Iterator[str]:
        """As a server logs it and `check` prints it."""
        yield f"Device:      {self.device}, with vLLM {self.vllm}"
        if self.method:
            dialect = f", from a draft in the format of {self.dialect}" if self.dialect else ""
            yield f"Method:      {self.method}, {self.tokens} a step{dialect}"
        if self.draft_layout:
            guess = " (a guess): its config has no sample_from_anchor" * self.layout_guessed
            yield f"Layout:      {self.draft_layout}{guess}"
        if self.draft_cache_dtype:
            yield f"Draft cache: {self.draft_cache_dtype}: the target's is for sparse MLA alone"
        if layers := self.aux_layers:
            ids = ", ".join(map(str, layers.ids)) or "none"
            yield f"Aux layers:  {ids}{' (a guess)' if layers.guessed else ''}: {layers.reason}"
        if self.lookup:
            yield "Lookup:      a request copies from its context where it can"
        if self.draft_window:
            yield f"Window:      the draft attends to its last {self.draft_window:,} tokens"
        heading = "Backends:"
        for role, choice in self.backends.items():
            yield f"{heading:13}{role} {choice.backend}: {choice.reason}"
            heading = ""
            if passed_over:
                yield from (f"{'':15}not {name}: {why}" for name, why in choice.passed_over)
        if size := self.added_graph_size:
            yield f"Graphs:      one more, of {size} tokens: the largest batch would have none"
        if self.method:
            yield f"Patches:     {', '.join(self.patches) or 'none needed'}"
