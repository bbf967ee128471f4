"""What passes between tune and the processes that it starts."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vllm_accel import settings
from vllm_accel.compat.configs import Fields
from vllm_accel.plan.tuned_results import Key
from vllm_accel.tools.engines import SCHEDULE_KEY
from vllm_accel.tools.prompts import Prompt

if TYPE_CHECKING:
    from vllm_accel.kernels.verify.problems import Shape


@dataclass(frozen=True)
class Task:
    """The user's arguments. None leaves a value to the device, or to the method."""

    target: str
    drafts: tuple[str, ...]
    flags: tuple[str, ...]
    prompts: tuple[Prompt, ...]
    draft_lengths: tuple[int, ...] | None
    concurrencies: tuple[int, ...] | None = None
    input_len: int | None = None
    methods: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Setting:
    """How one trial's engine is configured. A backend of None is left to vLLM, or to the rules."""

    backend: str | None
    draft_length: int = 0
    draft_backend: str | None = None
    schedule: tuple[tuple[int, int, int], ...] = ()
    """vLLM's table: from this batch size, to that one, so many speculative tokens."""
    lookup: bool = False
    window: int | None = None

    def length_at(self, concurrency: int) -> int:
        spans = (length for low, high, length in self.schedule if low <= concurrency <= high)
        return next(spans, self.draft_length)

    @property
    def drafting(self) -> str:
        table = "/".join(str(length) for *_, length in self.schedule)
        parts = [f"{table} by load" if table else str(self.draft_length or "none")]
        parts += ["lookup"] * self.lookup + [f"window {self.window}"] * bool(self.window)
        return ", ".join(parts)

    @property
    def backends(self) -> str:
        target = self.backend or "vLLM's choice"
        return f"{target} + {self.draft_backend}" if self.draft_backend else target

    def __str__(self) -> str:
        return f"{self.backends}, draft length {self.drafting}"


def label_of(speculative: Fields) -> str:
    return " with ".join(filter(None, (speculative.get("method"), speculative.get("model"))))


@dataclass(frozen=True)
class SearchSpace:
    """What is worth timing of one method, as the engine's own config says."""

    key: Key
    folder: str
    contenders: dict[int, dict[str | None, list[str]]]
    """By draft length, the target's backends and the draft's beside each. Defaults come first."""
    speculative: Fields
    takes_schedule: bool
    max_num_seqs: int
    concurrencies: tuple[int, ...]
    input_len: int
    answer_len: int
    may_look_up: bool = False
    windows: tuple[int, ...] = ()
    from_file: tuple[str, ...] = ()
    """The flags that the --config file stands for."""
    kernel_shapes: tuple["Shape", ...] = ()

    @property
    def label(self) -> str:
        return label_of(self.speculative)

    def speculative_config(self, setting: Setting) -> Fields | None:
        if not setting.draft_length:
            return None
        config = self.speculative | {"num_speculative_tokens": setting.draft_length}
        return config | {SCHEDULE_KEY: list(setting.schedule)} if setting.schedule else config

    def contested(self, setting: Setting) -> str | None:
        """Return the setting's backend, unless it has no rival and so need not be named."""
        return setting.backend if len(self.contenders[setting.draft_length]) > 1 else None

    def variables(self, setting: Setting) -> dict[str, str]:
        chosen = {
            settings.ATTENTION_BACKEND.name: self.contested(setting),
            settings.DRAFT_ATTENTION_BACKEND.name: setting.draft_backend,
            settings.DRAFT_LOOKUP.name: "on" if setting.lookup else None,
            settings.DRAFT_WINDOW.name: str(setting.window or ""),
        }
        return {name: value for name, value in chosen.items() if value}


@dataclass(frozen=True)
class Measurement:
    """The result of one trial. Its errors are standard errors, each as a share of its figure."""

    failure: str | None = None
    hopeless: bool = False
    """Whether the backend is so slow that no other trial of it is worth the time."""
    lone_step_seconds: float = 0.0
    step_seconds: dict[int, float] = field(default_factory=dict)
    """By concurrency. One whose requests do not all fit in the cache is absent."""
    acceptance_length: float = 1.0
    answers: list[list[int]] = field(default_factory=list)
    logprobs: list[list[dict[int, float]]] = field(default_factory=list)
    coarse: bool = False
    """Whether quantisation, or the choice of experts, magnifies rounding."""
    step_errors: dict[int, float] = field(default_factory=dict)
    acceptance_error: float = 0.0
    longest_text: int = 0
    baselines: list[dict[int, float]] = field(default_factory=list)
    """The steps of plain decoding, timed just before this trial and just after it."""
