"""What passes between tune and the processes that it starts."""

from dataclasses import dataclass, field

from vllm_accel import settings
from vllm_accel.compat.configs import Fields
from vllm_accel.plan.tuned_results import Key
from vllm_accel.tools.engines import SCHEDULE_KEY
from vllm_accel.tools.prompts import Prompt


@dataclass(frozen=True)
class Task:
    """What the user asked for. None leaves it to the device, or to the method."""

    target: str
    drafts: tuple[str, ...]
    flags: tuple[str, ...]
    prompts: tuple[Prompt, ...]
    draft_lengths: tuple[int, ...] | None
    concurrencies: tuple[int, ...] | None = None
    input_len: int | None = None
    methods: tuple[str, ...] | None = None
    """Those without a draft of their own."""
    tiles: bool = True


@dataclass(frozen=True)
class Setting:
    backend: str | None
    """None on a platform whose backends are not ours to choose."""
    draft_length: int = 0
    draft_backend: str | None = None
    """None leaves it to the rules."""
    schedule: tuple[tuple[int, int, int], ...] = ()
    """vLLM's table: from this batch size, to that one, so many draft tokens."""
    lookup: bool = False
    window: int | None = None

    def length_at(self, concurrency: int) -> int:
        spans = (length for low, high, length in self.schedule if low <= concurrency <= high)
        return next(spans, self.draft_length)

    @property
    def drafting(self) -> str:
        parts = [f"{length} up to {high}" for _, high, length in self.schedule[:-1]]
        parts.append(f"then {self.schedule[-1][2]}" if parts else str(self.draft_length or "none"))
        parts += ["lookup"] * self.lookup + [f"window {self.window}"] * bool(self.window)
        return ", ".join(parts)

    @property
    def has_options(self) -> bool:
        """Whether it takes a variable that a server would not set by itself."""
        return self.lookup or bool(self.window)

    @property
    def backends(self) -> str:
        target = self.backend or "vLLM's choice"
        return f"{target} + {self.draft_backend}" if self.draft_backend else target


def label_of(speculative: Fields) -> str:
    return " with ".join(filter(None, (speculative.get("method"), speculative.get("model"))))


@dataclass(frozen=True)
class Unfit:
    """One of several methods, which cannot be configured here."""

    label: str
    why: str


@dataclass(frozen=True)
class Heads:
    """One rank's share of a kind of attention layer, for the sweep of our kernels' tiles."""

    queries: int
    kv: int
    size: int
    rope: int
    window: int
    dtype: str
    fp8: bool

    def __str__(self) -> str:
        window = f", window {self.window}" * bool(self.window)
        return f"{self.queries} heads of {self.size} on {self.kv}{window}"


@dataclass(frozen=True)
class Swept:
    heads: Heads
    stored: str | None = None
    speed_up: float | None = None
    """Of the kernel alone, over its usual tiles."""
    failure: str | None = None


@dataclass(frozen=True)
class Candidates:
    """What is worth timing of one method, as the engine's own config says."""

    key: Key
    folder: str
    contenders: dict[int, dict[str | None, list[str]]]
    """By draft length, the target's backends and the draft's beside each. The rules' are first."""
    speculative: Fields
    """The user's speculative config, without a length."""
    takes_schedule: bool
    max_num_seqs: int
    concurrencies: tuple[int, ...]
    input_len: int
    answer_len: int
    may_look_up: bool = False
    windows: tuple[int, ...] = ()
    from_file: tuple[str, ...] = ()
    """What the --config file stands for."""
    heads: tuple[Heads, ...] = ()
    """Where our kernels contend on a card."""

    @property
    def label(self) -> str:
        return label_of(self.speculative)

    def speculative_config(self, setting: Setting) -> Fields | None:
        if not setting.draft_length:
            return None
        config = self.speculative | {"num_speculative_tokens": setting.draft_length}
        return config | {SCHEDULE_KEY: list(setting.schedule)} if setting.schedule else config

    def contested(self, setting: Setting) -> str | None:
        """The setting's backend, unless it has no rival: then the user or the rules give it."""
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
class Outcome:
    """Of one trial."""

    failure: str | None = None
    hopeless: bool = False
    """Whether the backend is so slow that no other trial of it is worth the time."""
    lone_step_seconds: float = 0.0
    """The quickest step of one short request."""
    step_seconds: dict[int, float] = field(default_factory=dict)
    """By concurrency. One whose requests do not all fit in the cache is absent."""
    acceptance_length: float = 1.0
    answers: list[list[int]] = field(default_factory=list)
    near_ties: list[list[list[int]]] = field(default_factory=list)
    """Without speculation: for each token of each answer, those that rounding could have given."""
    step_errors: dict[int, float] = field(default_factory=dict)
    """Standard errors, each as a share of its figure."""
    acceptance_error: float = 0.0
    longest_text: int = 0
    baselines: list[dict[int, float]] = field(default_factory=list)
    """The steps of plain decoding, timed just before this trial and just after it."""
