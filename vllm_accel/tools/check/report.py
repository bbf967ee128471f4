"""What `check` is asked, and what it found."""

from dataclasses import asdict, dataclass, replace

from vllm_accel.findings import Finding, Severity
from vllm_accel.plan.device import Device
from vllm_accel.plan.plan import Plan
from vllm_accel.tools.redaction import hidden

# What each finding leaves open. Unless it is a certain refusal, it is then no problem.
UNCHECKED = {
    "target-tensors-unread": "that the target's weights are whole, and their exact size",
    "draft-tensors-unread": "the draft's tensors: their names, shapes and vocabulary map",
    "mtp-head-unchecked": "that the MTP head's tensors are there, and quantised as its config says",
    "quantization-unknown": "the size of the quantised weights",
    "import-missing": "what depends on a module that this machine lacks",
    "option-unchecked": "the options that only the vendor's package can judge",
    "target-unchecked": "everything that depends on the model's class",
    "tokenizer-unread": "the tokenizer and the reasoning parser",
}


@dataclass(frozen=True)
class Question:
    """What `check` is told beside the command."""

    draft: str | None = None
    device: Device | None = None
    """None means this machine."""
    memory_gib: float | None = None
    request_len: int | None = None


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
    memory: Memory | None = None
    capacity: Capacity | None = None
    methods: tuple[Usable, ...] = ()
    """For a target alone, as is the next."""
    mtp_head: bool | None = None
    remedies: tuple[tuple[str, str], ...] = ()
    """The flags and values that would each make the model fit. `command` has the first."""
    command: str = ""

    def finding(self, *findings: Finding) -> "Report":
        return replace(self, plan=self.plan.finding(*findings))

    @property
    def findings(self) -> list[Finding]:
        return [
            Finding(Severity.NOTE if _leaves_open(f) else f.severity, f.id, hidden(f.message))
            for f in self.plan.findings
        ]

    @property
    def problems(self) -> list[str]:
        return [f.message for f in self.findings if f.severity is Severity.REFUSAL]

    @property
    def notes(self) -> list[str]:
        return [f.message for f in self.findings if f.severity is not Severity.REFUSAL]

    @property
    def unchecked(self) -> list[str]:
        return list(dict.fromkeys(UNCHECKED[f.id] for f in self.plan.findings if _leaves_open(f)))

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
            "draft_lengths": plan.features.lengths,
            "lookup": plan.features.lookup,
            "draft_window": plan.features.window,
            "patches": plan.patches,
            "memory": self.memory and asdict(self.memory),
            "capacity": self.capacity and asdict(self.capacity),
            "methods": list(map(asdict, self.methods)),
            "mtp_head": self.mtp_head,
            "unchecked": self.unchecked,
            "notes": self.notes,
            "problems": self.problems,
            "findings": [
                {"id": finding.id, "severity": finding.severity.value, "message": finding.message}
                for finding in self.findings
            ],
            "command": self.command,
        }


def _leaves_open(finding: Finding) -> bool:
    certain = finding.severity is Severity.REFUSAL and not finding.unconfirmed
    return finding.id in UNCHECKED and not certain
