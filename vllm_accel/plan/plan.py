"""What has been decided about one engine. Nothing else reaches vLLM."""

from dataclasses import dataclass, field, replace

from vllm_accel.findings import Finding
from vllm_accel.methods.aux_layers import AuxLayers, Origin
from vllm_accel.methods.base import DraftPlan
from vllm_accel.methods.eagle.fields import IDS_KEY
from vllm_accel.plan.tuned_results import Measured, Winner
from vllm_accel.selection.ranking import Choice


@dataclass(frozen=True)
class Features:
    lookup: bool = False
    window: int | None = None
    """The draft attends to this many of its last tokens."""
    lengths: tuple[int, ...] = ()
    """The draft lengths that the scheduler chooses among. It is empty if the length is fixed."""


@dataclass(frozen=True)
class Watching:
    turns_on_graph_stats: bool = False
    """Whether the model runner is asked to say which graph each step ran in."""
    counts_lookup: bool = False


@dataclass(frozen=True)
class Plan:
    """A part that does not apply, or that could not be decided, is None or empty."""

    device: str = ""
    vllm: str = ""
    method: str | None = None
    tokens: int = 0
    draft: DraftPlan = field(default_factory=DraftPlan)
    aux_layers: AuxLayers | None = None
    backends: dict[str, Choice] = field(default_factory=dict)
    """By role, as predicted from the configs. A worker corrects its copy as layers are built."""
    backend_flag: str | None = None
    """What --attention-backend names. vllm-ascend clears it, and the plan restores it."""
    added_graph_size: int | None = None
    """In tokens."""
    features: Features = Features()
    watching: Watching = Watching()
    length_could_vary: bool = False
    """Whether the draft length is fixed only because the user has not asked for `auto`."""
    patches: tuple[str, ...] = ()
    """The fixes that this engine is known to need."""
    tuned: Measured | None = None
    findings: tuple[Finding, ...] = ()

    @property
    def winner(self) -> Winner | None:
        return self.tuned.nearest(self.tokens) if self.tuned else None

    @property
    def draft_fields(self) -> dict[str, list[int]]:
        """What is added to the draft's config. Default ids are not: a model may have its own."""
        layers = self.aux_layers
        chosen = layers and layers.ids and layers.origin is not Origin.DEFAULT
        return {IDS_KEY: list(layers.ids)} if layers and chosen and not layers.left_to_vllm else {}

    def finding(self, *findings: Finding) -> "Plan":
        """Return this plan with those findings too, each once."""
        return replace(self, findings=tuple(dict.fromkeys((*self.findings, *findings))))
