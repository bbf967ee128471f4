"""Every environment variable that steers the plugin, declared once."""

import os
from dataclasses import dataclass


class SettingError(ValueError):
    """A variable holds a value that cannot be used."""


@dataclass(frozen=True)
class Variable:
    """An environment variable. Stray spaces are ignored, and empty means unset."""

    name: str
    meaning: str

    def text(self) -> str | None:
        return os.environ.get(self.name, "").strip() or None


@dataclass(frozen=True)
class Choice(Variable):
    """A variable with a closed set of values, in any letter case. The first is the default."""

    values: tuple[str, ...]

    def value(self) -> str:
        text = self.text() or self.values[0]
        if text.lower() not in self.values:
            raise SettingError(
                f"{self.name} is {text!r}, which is not one of: {', '.join(self.values)}."
            )
        return text.lower()


PLATFORM = Choice(
    "VLLM_ACCEL_PLATFORM",
    "Which platform to run on; `off` leaves that to others.",
    ("auto", "ascend", "rocm", "host", "off"),
)

VARIABLES: tuple[Variable, ...] = (PLATFORM,)
