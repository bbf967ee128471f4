"""What a choice of backend is made from."""

from dataclasses import dataclass, replace
from enum import Enum

from vllm_accel.findings import Consequence


@dataclass(frozen=True)
class BlockSizes:
    """The block sizes that a backend's kernels take. vLLM can split a larger block into them."""

    exactly: tuple[int, ...] = ()
    multiples_of: tuple[int, ...] = (1,)

    def takes(self, size: int) -> bool:
        return size in self.exactly or any(size % base == 0 for base in self.multiples_of)

    def covers(self, other: "BlockSizes") -> bool:
        bases = (any(b % own == 0 for own in self.multiples_of) for b in other.multiples_of)
        return all(bases) and all(map(self.takes, other.exactly))


@dataclass(frozen=True)
class Fault:
    cause: str
    """For a backend, this completes a sentence that starts with its name."""
    way_out: str = ""
    consequence: Consequence = Consequence.CRASH
    fatal: bool = False
    """Whether it refuses the start, or rules a backend out even for a user who names it."""


@dataclass(frozen=True)
class Candidate:
    """A backend, with upstream's verdict on it for one layer, and then the vendor's rules'."""

    name: str
    rejections: tuple[str, ...] = ()
    block_sizes: BlockSizes = BlockSizes()
    automatic: bool = True
    """False for one that is used only when someone names it."""
    faults: tuple[Fault, ...] = ()
    layout: str = ""
    """The layout of its KV cache, where the target's and the draft's must be equal."""
    slow: str = ""
    """Completes a sentence that starts with the backend's name."""
    priority: int = 0
    """Among those that could take the default's place, the lowest does."""

    def with_fault(self, fault: Fault) -> "Candidate":
        if fault.consequence is Consequence.LESS_SPEED:
            return replace(self, slow=self.slow or fault.cause)
        return replace(self, faults=tuple(dict.fromkeys((*self.faults, fault))))

    @property
    def fatal(self) -> list[Fault]:
        return [fault for fault in self.faults if fault.fatal]

    @property
    def objections(self) -> str:
        """Why it cannot serve. Empty if it can."""
        return ", ".join(sorted(self.rejections) or (f"it {fault.cause}" for fault in self.fatal))


class Binding(Enum):
    """What happens when a requested backend cannot be used."""

    STRICT = "start-up stops"
    LENIENT = "a warning, and the next in line"
    INHERITED = "the next in line: the name was meant for the target, and this is the draft"


@dataclass(frozen=True)
class RequestedBackend:
    name: str
    source: str
    """The flag or variable, as the user would write it."""
    binding: Binding = Binding.STRICT


@dataclass(frozen=True)
class Options:
    """For one layer of the target or the draft."""

    role: str
    device: str
    candidates: tuple[Candidate, ...]
    """In upstream's order of preference, and with every requested backend that exists here."""
    requested: tuple[RequestedBackend, ...] = ()
    """In order of precedence."""
    tuned: str | None = None
    """The backend that `vllm-accel tune` found fastest. It ranks after every requested one."""
    names: tuple[str, ...] = ()
    """Every name that means something on this platform."""
    block_size: int | None = None
    """None where the user has left it to vLLM."""
    has_rules: bool = True
    all_layers_seen: bool = True
    """False if the model may have layers that bring a backend, and block sizes, of their own."""

    @property
    def usable(self) -> list[Candidate]:
        return [
            backend for backend in self.candidates if backend.automatic and not backend.rejections
        ]

    @property
    def sound(self) -> list[Candidate]:
        return [
            backend for backend in self.candidates if not (backend.rejections or backend.faults)
        ]

    def named(self, name: str | None) -> list[Candidate]:
        return [backend for backend in self.candidates if backend.name == name]
