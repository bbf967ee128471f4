"""What a check found."""

from dataclasses import asdict, dataclass

from vllm_accel.findings import Severity
from vllm_accel.startup.plan import Plan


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

    @property
    def problems(self) -> list[str]:
        return [each.message for each in self.plan.findings if each.severity is Severity.REFUSAL]

    @property
    def notes(self) -> list[str]:
        return [f.message for f in self.plan.findings if f.severity is not Severity.REFUSAL]

    def as_json(self) -> dict[str, object]:
        """The keys are public."""
        plan, layers = self.plan, self.plan.aux_layers
        return {
            "device": plan.device,
            "vllm": plan.vllm,
            "method": plan.method,
            "dialect": plan.dialect,
            "layout": plan.draft_layout,
            "aux_layers": layers
            and {"ids": layers.ids, "reason": layers.reason, "guessed": layers.guessed},
            "backends": {
                role: {"name": c.backend, "reason": c.reason, "passed_over": dict(c.passed_over)}
                for role, c in plan.backends.items()
            },
            "lookup": plan.lookup,
            "draft_window": plan.draft_window,
            "patches": plan.patches,
            "memory": self.memory and asdict(self.memory),
            "notes": self.notes,
            "problems": self.problems,
            "findings": [
                {"id": each.id, "severity": each.severity.value, "message": each.message}
                for each in plan.findings
            ],
            "command": self.command,
        }
