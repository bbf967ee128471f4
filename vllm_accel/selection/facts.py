"""What a choice of backend is made from."""

from dataclasses import dataclass
from enum import Enum

from packaging.version import Version

from vllm_accel.platforms.catalog import Device


class Kind(Enum):
    DENSE = "dense"
    MLA = "MLA"
    SPARSE = "sparse"


@dataclass(frozen=True)
class Layer:
    """What the rules ask of an attention layer. Upstream's validation judges all the rest."""

    kind: Kind = Kind.DENSE
    dtype: str = "bfloat16"
    cache_dtype: str = "auto"
    heads: int | None = None
    """Query heads on one rank, where known."""
    sinks: bool = False
    sliding_window: bool = False
    causal: bool = True
    head_size: int | None = None

    @property
    def fp8_cache(self) -> bool:
        return self.cache_dtype.startswith("fp8")


@dataclass(frozen=True)
class Aiter:
    """AMD's kernel library, and vLLM's switches for it."""

    installed: bool = False
    version: Version | None = None
    enabled: bool = False
    unified_attention: bool | None = None
    """None where the user has not set that switch."""
    shuffled_cache: bool = False


@dataclass(frozen=True)
class Engine:
    device: Device
    vllm: Version | None
    """None for a build whose version says nothing of its age."""
    eagle3: bool = False
    verify_length: int = 1
    """The query tokens of one request in one step: one more than the speculative tokens."""
    block_size: int | None = None
    """None where the user has left it to vLLM."""
    decode_context_parallel: bool = False
    aiter: Aiter = Aiter()


@dataclass(frozen=True)
class BlockSizes:
    """The block sizes that a backend's kernels take. vLLM can split a larger block into them."""

    exactly: tuple[int, ...] = ()
    multiples_of: tuple[int, ...] = (1,)

    def takes(self, size: int) -> bool:
        return size in self.exactly or any(size % base == 0 for base in self.multiples_of)


@dataclass(frozen=True)
class Candidate:
    """A backend, and upstream's verdict on it for one layer."""

    name: str
    rejections: tuple[str, ...] = ()
    block_sizes: BlockSizes = BlockSizes()
    automatic: bool = True
    """False for one that is used only when someone names it."""


class Force(Enum):
    """What happens when a named backend cannot be used."""

    STOP = "start-up stops"
    WARN = "a warning, and the next in line"
    YIELD = "the next in line: the name was meant for the target, and this is the draft"


@dataclass(frozen=True)
class Wish:
    name: str
    source: str
    """The flag or variable, as the user would write it."""
    force: Force = Force.STOP


@dataclass(frozen=True)
class Request:
    """One layer of the target or the draft, in need of a backend."""

    layer: Layer
    candidates: tuple[Candidate, ...]
    """In upstream's order of preference, and with every wished-for backend that exists here."""
    wishes: tuple[Wish, ...] = ()
    """In order of precedence."""
    names: tuple[str, ...] = ()
    """Every name that means something on this platform."""
    measured: str | None = None
    """The backend that `vllm-accel tune` found fastest. It ranks after every wish."""
