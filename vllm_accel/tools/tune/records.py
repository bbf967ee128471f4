"""What passes between tune and the processes that it starts."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from vllm_accel import settings
from vllm_accel.compat.configs import Fields
from vllm_accel.plan.lengths import candidates
from vllm_accel.plan.tuned_results import Key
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
    method: str = ""
    """The method and its draft, which name a search space."""
    auto: bool = False
    """Whether the engine chooses its draft length, up to `draft_length`."""
    sampled: bool = False
    lookup: bool = False
    window: int | None = None

    @property
    def parts(self) -> list["Setting"]:
        """List this setting, and for `auto` the fixed lengths that it chooses among."""
        lengths = candidates(self.draft_length)[1:] if self.auto else ()
        return [self, *(replace(self, draft_length=n, auto=False) for n in lengths)]

    @property
    def timed_length(self) -> int:
        """Time `auto` at length 0, which is not quite plain decoding. Its parts have the rest."""
        return 0 if self.auto else self.draft_length

    @property
    def drafting(self) -> str:
        parts = ["auto up to " * self.auto + str(self.draft_length or "none")]
        parts += ["sampled drafts"] * self.sampled + ["lookup"] * self.lookup
        return ", ".join(parts + [f"window {self.window}"] * bool(self.window))

    @property
    def backends(self) -> str:
        target = self.backend or "vLLM's choice"
        return f"{target} + {self.draft_backend}" if self.draft_backend else target

    def __str__(self) -> str:
        return f"{self.method}, {self.backends}, draft length {self.drafting}".removeprefix(", ")


@dataclass(frozen=True)
class SearchSpace:
    """What is worth timing of one method, as the engine's own config says."""

    key: Key
    folder: str
    contenders: dict[int, dict[str | None, list[str]]]
    """By draft length, the target's backends and the draft's beside each. Defaults come first."""
    speculative: Fields
    concurrencies: tuple[int, ...]
    input_len: int
    answer_len: int
    ranks: int = 1
    auto: bool = False
    sampling: Fields = field(default_factory=dict)
    """What to add to the speculative config for sampled traffic."""
    may_look_up: bool = False
    windows: tuple[int, ...] = ()
    kernel_shapes: tuple["Shape", ...] = ()

    @property
    def backends(self) -> list[str | None]:
        return list(dict.fromkeys(name for names in self.contenders.values() for name in names))

    def speculative_config(self, setting: Setting) -> Fields | None:
        if not setting.draft_length:
            return None
        switches = self.sampling if setting.sampled else {}
        return self.speculative | {"num_speculative_tokens": setting.draft_length} | switches

    def contested(self, setting: Setting) -> str | None:
        """Return the setting's backend, unless it has no rival and so need not be named."""
        return setting.backend if len(self.backends) > 1 else None

    def variables(self, setting: Setting) -> dict[str, str]:
        length = "auto" if setting.auto else "fixed"
        chosen = {
            settings.ATTENTION_BACKEND.name: self.contested(setting),
            settings.DRAFT_ATTENTION_BACKEND.name: setting.draft_backend,
            settings.DRAFT_LENGTH.name: length if self.auto and setting.draft_length else None,
            settings.DRAFT_LOOKUP.name: "on" if setting.lookup else None,
            settings.DRAFT_WINDOW.name: str(setting.window or ""),
        }
        return {name: value for name, value in chosen.items() if value}


@dataclass(frozen=True)
class Measurement:
    """The result for one setting. Its errors are standard errors, each as a share of its figure."""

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
