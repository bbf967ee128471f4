"""All that the planner goes by. `reading.py` gathers it, once, from vLLM, variables and files."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from vllm_accel.checkpoint import CheckpointError
from vllm_accel.compat.attention import Layer, Role
from vllm_accel.compat.configs import DraftArguments, Model, Parallel, Setup
from vllm_accel.compat.graphs import ChosenSizes, DecodeGraphs
from vllm_accel.methods.base import Pairing
from vllm_accel.methods.mtp_head import Head
from vllm_accel.patching.patch import Patch, PatchStatus
from vllm_accel.plan.card import Card
from vllm_accel.plan.plan import Plan
from vllm_accel.plan.tuned_results import Measured, UnusableResult
from vllm_accel.selection.options import Candidate
from vllm_accel.settings import Settings


@dataclass(frozen=True)
class TargetSupport:
    """What the support matrix holds against a target's architecture."""

    why_no_aux_states: str | None = None
    why_no_pipeline: str | None = None
    is_hooked: bool = False
    """Whether its aux states come from our capture, and not from its own code."""


@dataclass(frozen=True)
class DraftFacts:
    """What is known before vLLM opens the draft."""

    arguments: DraftArguments
    pairing: Pairing
    target: Model
    parallel: Parallel
    card: Card
    support: TargetSupport = TargetSupport()


@dataclass(frozen=True)
class Offer:
    """The backends that upstream has for one layer, with its verdict on each."""

    layer: Layer
    candidates: tuple[Candidate, ...]
    names: tuple[str, ...]
    """Every name that means a backend on this platform."""
    flag_is_unfit: bool = False
    """Whether upstream rejects the flag's backend for more than the cache's type."""


@dataclass(frozen=True)
class Facts:
    """What is known once vLLM and the vendor have settled the engine's config."""

    setup: Setup
    card: Card
    settings: Settings = field(default_factory=Settings)
    vllm: str = ""
    draft_plan: Plan = field(default_factory=Plan)
    """What `plan_draft` returned, if vLLM was given a draft that we read."""
    graph_plan: Plan = field(default_factory=Plan)
    """What `plan_graphs` returned."""
    graphs: DecodeGraphs | None = None
    """As the vendor has left them."""
    chosen_sizes: ChosenSizes = field(default_factory=ChosenSizes)
    patches: Mapping[Patch, PatchStatus] = field(default_factory=dict)
    """The patches that this engine asks for."""
    support: TargetSupport = TargetSupport()
    shrunk: bool = False
    """Whether the user has made the target smaller than its draft expects, on purpose."""
    head: Head | CheckpointError | None = None
    """The MTP head, where vLLM loads it from the target's own files."""
    measured: Measured | UnusableResult | None = None
    other_results: str | None = None
    """The folder of `tune`'s results, if it holds only those of other engines."""
    offers: Mapping[Role, Offer] = field(default_factory=dict)
    """For a typical layer of each model. It is empty where the backends are not predicted."""
    windowed_draft: Offer | None = None
    """For the draft's layer under the window that the user has asked for."""
    why_no_offers: str | None = None
