"""What a check found."""

from dataclasses import asdict, dataclass

from vllm_accel.findings import Severity
from vllm_accel.plan.plan import Plan
from vllm_accel.tools.redaction import hidden


@dataclass(frozen=True)
class Capacity:
    """What one data-parallel rank holds, of requests of `request_tokens` each."""

    request_tokens: int
    kv_cache_tokens: int
    requests: int
    kv_cache_tokens_without_draft: int
    requests_without_draft: int
    draft_weights_gib: float
    """On one device, as is the next."""
    state_mib: float
    """The recurrent state of one request."""
    replicas: int
    """The server's data-parallel ranks."""


@dataclass(frozen=True)
class Usable:
    method: str
    usable: bool
    reason: str
    backend: str | None = None
    """The target's."""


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


@dataclass(frozen=True)
class Report:
    plan: Plan
    memory: Memory | None
    command: str
    capacity: Capacity | None = None
    unchecked: tuple[str, ...] = ()
    methods: tuple[Usable, ...] = ()
    """For a target alone, as is the next."""
    mtp_head: bool | None = None
    remedy: str = ""
    """The flag and value that were added to `command` to make the model fit."""

    @property
    def problems(self) -> list[str]:
        return [hidden(f.message) for f in self.plan.findings if f.severity is Severity.REFUSAL]

    @property
    def notes(self) -> list[str]:
        return [hidden(f.message) for f in self.plan.findings if f.severity is not Severity.REFUSAL]

    def as_json(self) -> dict[str, object]:
        """Convert the report for --json, whose keys are public."""
        plan, layers = self.plan, self.plan.aux_layers
        return {
            "device": plan.device,
            "vllm": plan.vllm,
            "method": plan.method,
            "dialect": plan.draft.dialect,
            "layout": plan.draft.layout,
            "aux_layers": layers
            and {"ids": layers.ids, "reason": layers.reason, "guessed": layers.guessed},
            "backends": {
                role: {"name": c.backend, "reason": c.reason, "passed_over": dict(c.passed_over)}
                for role, c in plan.backends.items()
            },
            "lookup": plan.features.lookup,
            "draft_window": plan.features.window,
            "patches": plan.patches,
            "memory": self.memory and asdict(self.memory),
            "capacity": self.capacity and asdict(self.capacity),
            "methods": [asdict(each) | {"reason": hidden(each.reason)} for each in self.methods],
            "mtp_head": self.mtp_head,
            "unchecked": self.unchecked,
            "notes": self.notes,
            "problems": self.problems,
            "findings": [
                {"id": each.id, "severity": each.severity.value, "message": hidden(each.message)}
                for each in plan.findings
            ],
            "command": self.command,
        }
