"""What a check found. The fields are the keys of `vllm-accel check --json`, and so are public."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Layers:
    ids: tuple[int, ...]
    reason: str
    guessed: bool


@dataclass(frozen=True)
class Backend:
    name: str
    reason: str
    passed_over: dict[str, str]


@dataclass(frozen=True)
class Memory:
    """On one device."""

    weights_gib: float
    kv_cache_gib: float
    """For one request of `tokens`."""
    reserve_gib: float
    available_gib: float | None
    tokens: int
    basis: str
    fits: bool | None


@dataclass
class Report:
    """What a problem kept from being answered is None or empty."""

    device: str = ""
    vllm: str = ""
    dialect: str | None = None
    aux_layers: Layers | None = None
    backends: dict[str, Backend] = field(default_factory=dict)
    patches: list[str] = field(default_factory=list)
    memory: Memory | None = None
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    command: str = ""
