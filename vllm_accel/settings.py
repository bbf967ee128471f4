"""Every environment variable that steers the plugin, declared once."""

import os
from dataclasses import dataclass

from vllm_accel.findings import Refused

MAX_LENGTH = 1000


class SettingError(Refused):
    """A variable holds a value that cannot be used."""


@dataclass(frozen=True)
class Variable:
    """An environment variable. Stray spaces are ignored, and empty means unset."""

    name: str
    meaning: str

    def text(self) -> str | None:
        return os.environ.get(self.name, "").strip() or None

    def value(self) -> object:
        """Parse the value. Raises SettingError."""
        return self.text()


@dataclass(frozen=True)
class OneOf(Variable):
    """A variable with a closed set of values, in any letter case. The first is the default."""

    values: tuple[str, ...]

    def value(self) -> str:
        text = self.text() or self.values[0]
        if text.lower() not in self.values:
            raise SettingError(
                f"{self.name} is {text!r}, which is not one of: {', '.join(self.values)}."
            )
        return text.lower()

    def value_or_default(self) -> str:
        """Ignore a wrong value, for callers whose errors vLLM swallows. `validate` reports it."""
        try:
            return self.value()
        except SettingError:
            return self.values[0]


class Names(Variable):
    """Names in any letter case, with commas or spaces between them."""

    def value(self) -> tuple[str, ...]:
        return tuple(_items((self.text() or "").lower()))


class LayerIds(Variable):
    """Layer numbers, with commas or spaces between them. Their order and repeats are kept."""

    def value(self) -> tuple[int, ...] | None:
        text = self.text()
        if text is None:
            return None
        if len(text) > MAX_LENGTH:
            raise SettingError(f"{self.name} is longer than {MAX_LENGTH} characters.")
        items = _items(text.strip("[]()"))  # people paste the list from a draft's config.json
        if not items or not all(item.isdecimal() for item in items):
            raise SettingError(
                f"{self.name} is {text!r}. It takes layer numbers from 0 up, such as 2,30,58."
            )
        return tuple(int(item) for item in items)


class Tokens(Variable):
    """A number of tokens. 0 means unset."""

    def value(self) -> int | None:
        text = self.text() or "0"
        if not (text.isdecimal() and len(text) < 10):
            raise SettingError(
                f"{self.name} is {text!r}. It takes a number of tokens, such as 256."
            )
        return int(text) or None


def _items(text: str) -> list[str]:
    return text.replace(",", " ").split()


MODE = OneOf(
    "VLLM_ACCEL_MODE",
    "`report` logs what the plugin would change or refuse, and changes nothing; "
    "`off` turns it off.",
    ("on", "report", "off"),
)
PLATFORM = OneOf(
    "VLLM_ACCEL_PLATFORM",
    "Which platform to run on; `off` leaves that to others and keeps the patches.",
    ("auto", "ascend", "rocm", "host", "off"),
)
ATTENTION_BACKEND = Variable(
    "VLLM_ACCEL_ATTENTION_BACKEND", "The target's attention backend, by name."
)
DRAFT_ATTENTION_BACKEND = Variable(
    "VLLM_ACCEL_DRAFT_ATTENTION_BACKEND", "The draft's attention backend, by name."
)
LEGACY_ATTENTION_BACKEND = Variable(
    "VLLM_ATTENTION_BACKEND",
    "vLLM's former variable, which still counts if the two above are unset.",
)
AUX_LAYERS = LayerIds(
    "VLLM_ACCEL_AUX_LAYERS",
    "Layers such as `2,30,58` whose inputs go to the draft, in place of the draft's own ids.",
)
DRAFT_LENGTH = OneOf(
    "VLLM_ACCEL_DRAFT_LENGTH",
    "`auto` drafts as many tokens as pay at the present load, up to `num_speculative_tokens`.",
    ("fixed", "auto"),
)
DRAFT_LOOKUP = OneOf(
    "VLLM_ACCEL_DRAFT_LOOKUP",
    "`on` copies proposals from a request's own context, where that beats the draft.",
    ("off", "on"),
)
DRAFT_WINDOW = Tokens(
    "VLLM_ACCEL_DRAFT_WINDOW", "The number of recent tokens that the draft attends to."
)
DISABLE_PATCHES = Names("VLLM_ACCEL_DISABLE_PATCHES", "Patches to leave out, by name, or `all`.")
TUNING_DIR = Variable(
    "VLLM_ACCEL_TUNING_DIR",
    "The folder for the results of `vllm-accel tune`; by default `accel` in vLLM's cache folder.",
)

BACKENDS = (ATTENTION_BACKEND, DRAFT_ATTENTION_BACKEND, LEGACY_ATTENTION_BACKEND)
PROPOSALS = (DRAFT_LOOKUP, DRAFT_WINDOW)
VARIABLES = (
    MODE,
    PLATFORM,
    *BACKENDS,
    AUX_LAYERS,
    DRAFT_LENGTH,
    *PROPOSALS,
    DISABLE_PATCHES,
    TUNING_DIR,
)


def validate() -> None:
    """Raise SettingError for the first variable whose value cannot be parsed."""
    for variable in VARIABLES:
        variable.value()


@dataclass(frozen=True)
class Settings:
    """The variables that the planner goes by, as they were at one moment."""

    attention_backend: str | None = None
    draft_attention_backend: str | None = None
    legacy_attention_backend: str | None = None
    aux_layers: tuple[int, ...] | None = None
    lookup: bool = False
    window: int | None = None
    auto_length: bool = False

    @property
    def names_a_backend(self) -> bool:
        names = self.attention_backend, self.draft_attention_backend, self.legacy_attention_backend
        return any(names)

    @classmethod
    def from_environment(cls) -> "Settings":
        return cls(
            ATTENTION_BACKEND.text(),
            DRAFT_ATTENTION_BACKEND.text(),
            LEGACY_ATTENTION_BACKEND.text(),
            AUX_LAYERS.value(),
            DRAFT_LOOKUP.value() == "on",
            DRAFT_WINDOW.value(),
            DRAFT_LENGTH.value() == "auto",
        )


def present() -> tuple[Variable, ...]:
    """List the variables that are in the environment, even if empty.

    Only these are made known to vLLM: it warns about any VLLM_* variable that it does not know,
    and every one that it knows enters its compile-cache key, set or not.
    """
    return tuple(variable for variable in VARIABLES if variable.name in os.environ)
