"""All that the planner asks of a vendor. Each folder in platforms/ answers for its own cards."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from vllm_accel.compat.attention import Kind, Layer, block_sizes
from vllm_accel.compat.configs import Model, Setup
from vllm_accel.findings import Finding
from vllm_accel.plan.device import Device
from vllm_accel.plan.plan import Plan
from vllm_accel.selection.options import BlockSizes, Candidate

if TYPE_CHECKING:
    from vllm.config import VllmConfig

    from vllm_accel.kernels.lookup.search import Search


class Backends(ABC):
    """What upstream offers on a card: asked of its code, or of a record if the card is absent."""

    @abstractmethod
    def paths(self) -> dict[str, str]:
        """The class path of each backend that has a name on this platform."""

    @abstractmethod
    def candidates(self, layer: Layer, named: Collection[str]) -> list[Candidate]:
        """Those that upstream would consider, in its order, and those of `named` that exist."""

    def default(self, layer: Layer) -> str:
        """The class path that the platform gives without this plugin."""
        return self.paths()[self.candidates(layer, ())[0].name]

    def use(self, name: str, layer: Layer) -> str:
        """The class path of the backend that was chosen."""
        return self.paths().get(name, name)

    def examine(self, name: str, layer: Layer, capability: object = None) -> Candidate:
        """Ask a backend that upstream does not list for its own verdict on the layer."""
        from vllm.utils.import_utils import resolve_obj_by_qualname

        try:
            backend = resolve_obj_by_qualname(self.paths()[name])
            why = backend.validate_configuration(device_capability=capability, **layer.options)
        except ImportError as error:
            return Candidate(name, (f"it cannot be imported ({error})",), automatic=False)
        return Candidate(name, tuple(why), BlockSizes(*block_sizes(backend)), automatic=False)


@dataclass(frozen=True)
class Card:
    """A card without rules, which vendors extend.

    A card reads variables when it is made, and files in `with_target`. What the planner calls is
    pure. The methods from `installation_fault` on serve the tools, and look at the machine.
    """

    device: Device
    backends: Backends | None = None
    """None under another plugin's platform, which chooses for itself."""
    present: bool = True

    backends_must_agree: ClassVar[bool] = False
    """Whether the target's backend can rule out some of the draft's."""
    has_own_gdn: ClassVar[bool] = False
    """Whether the vendor replaces vLLM's Gated DeltaNet layers."""
    needs_mla_draft_named: ClassVar[bool] = False
    """Whether decode context parallelism goes by vLLM's list of the model types with MLA."""
    sizes_batches_by_memory: ClassVar[bool] = False
    """Whether vLLM learns its memory in time to choose the default batch sizes by it."""
    synchronous: ClassVar[bool] = False
    """Whether a result can be read without waiting for a device."""
    judges_itself: ClassVar[tuple[str, ...]] = ()
    """The engine arguments for which the vendor's package replaces vLLM's validation."""
    bound_backends: ClassVar[tuple[tuple[str, str], ...]] = ()
    """The start of an architecture's name, and the backend that its class has built in."""
    timed_though_unlisted: ClassVar[tuple[str, ...]] = ()
    """Backends that upstream does not offer by itself, and that `tune` tries."""

    def with_target(self, target: str) -> "Card":
        """Read the vendor's files in the target's folder, and return a card that knows them."""
        return self

    def reserves(self, layer: Layer) -> tuple[str, ...]:
        """Backends that upstream may not list, for when all that it lists are ruled out."""
        return ()

    def honours(self, flag: str) -> bool:
        """Whether this value of vLLM's flag means a backend here."""
        return True

    def left_to_upstream(self, layer: Layer, setup: Setup) -> str | None:
        """Why no rule may choose for this layer."""
        return "this model's layers always use it" if self.bound_backend(layer, setup) else None

    def bound_backend(self, layer: Layer, setup: Setup) -> str | None:
        """The backend that this model's MLA layers use without asking the platform."""
        own = layer.role == "target" or (setup.speculation and setup.speculation.draft_in_target)
        bound = self.bound_backends if own and layer.kind is not Kind.DENSE else ()
        return next((name for of, name in bound if setup.target.architecture.startswith(of)), None)

    def judge(self, candidate: Candidate, layer: Layer, setup: Setup) -> Candidate:
        """Add the candidate's known faults, and what is known of its speed."""
        return candidate

    def limits(self, setup: Setup, plan: Plan) -> Iterable[Finding]:
        """What the card, or its graphs, cannot do."""
        return ()

    def has_windows(self, cache_dtype: str) -> bool:
        return True

    def why_fixed_length(self, setup: Setup) -> str | None:
        """Why the vendor's runner cannot vary this engine's draft length."""
        return None

    def gains_from_sampled_drafts(self, setup: Setup) -> bool:
        """Whether probabilistic drafts and block verification work here, at no known loss."""
        return True

    def captures_itself(self, architecture: str) -> bool:
        """Whether the vendor's class for this target gives aux states, where vLLM's cannot."""
        return False

    def keeps_drafts_whole(self) -> bool:
        """Whether the runner heeds a `draft_tensor_parallel_size` of 1. vLLM's own do not."""
        return False

    def pipelines_drafts(self) -> bool:
        """Whether the vendor lets a draft run beside pipeline stages where vLLM would not."""
        return False

    def relays_aux_states(self, target: Model, is_hooked: bool) -> bool:
        """Whether the vendor passes this target's aux states between pipeline stages by itself."""
        return False

    def dequantises(self, model: Model, method: str) -> bool:
        """Whether the vendor loads this model although it lacks that quantisation method."""
        return False

    def installation_fault(self) -> str | None:
        """For `doctor`, in a process of its own: it may initialise the device."""
        return None

    def lookup_search(self) -> "Search":
        from vllm_accel.kernels.lookup.search import search

        return search

    def unshard_tokens(self, additional_config: dict[str, object]) -> None:
        """Switch off whatever keeps the target from returning the rows of all its tokens."""

    def imitate_graph_settings(self, config: "VllmConfig") -> None:
        """For `check`: set what an absent vendor would change about the graphs of this config."""

    def tuning_name(self) -> str:
        """The same in every process, and found without initialising the device."""
        from vllm.platforms import current_platform

        try:
            return current_platform.get_device_name()
        except Exception:  # Under WSL, or with no card visible. Each library fails in its own way.
            return current_platform.device_name

    def tuning_switches(self) -> dict[str, object]:
        """The vendor's variables that a measurement depends on."""
        return {}
