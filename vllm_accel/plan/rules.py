"""A rule: one known fault of a vendor's software, and how severe it is in a given release."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from packaging.version import Version

from vllm_accel.compat.version import EVERY_RELEASE, Span
from vllm_accel.findings import Consequence, Finding, refusal, warning
from vllm_accel.selection.options import Fault

Subject = TypeVar("Subject")
"""What a vendor's rules look at."""


@dataclass(frozen=True)
class Rule(Generic[Subject]):
    meaning: str
    """One line. With `backends`, it completes a sentence that starts with a backend's name."""
    consequence: Consequence
    when: Callable[[Subject], object]
    """Whether the rule holds. It may answer with a sentence that gives the engine's numbers."""
    source: str
    way_out: str = ""
    id: str = "backend-fault"
    backends: tuple[str, ...] = ()
    archs: tuple[str, ...] = ()
    """Empty for all of the vendor's chips."""
    vllm: Span = EVERY_RELEASE
    aiter: Span = EVERY_RELEASE
    certain: bool = False
    """Whether the consequence is sure enough to refuse a start. Wrong output always refuses."""

    def fault(
        self, subject: Subject, arch: str, vllm: Version | None, aiter: Version | None = None
    ) -> Fault | None:
        """Apply the rule. A version that cannot be read is None, and counts as affected.

        Only wrong output is refused on such a guess, and speed is not traded on it.
        """
        guesses = []
        for package, version, span in (("vLLM", vllm, self.vllm), ("AITER", aiter, self.aiter)):
            if version is None and span != EVERY_RELEASE:
                guesses.append(f"{package}'s version cannot be read, so it counts as affected.")
            elif version is not None and version not in span:
                return None
        slow = self.consequence is Consequence.LESS_SPEED
        if (slow and guesses) or arch not in (self.archs or [arch]):
            return None
        if not (answer := self.when(subject)):
            return None
        numbers = f"{answer} " if isinstance(answer, str) else ""
        link = "" if slow and self.backends else f" ({self.source})"
        certain = self.certain and vllm is not None and not guesses
        return Fault(
            cause=numbers + self.meaning.removesuffix(".") + link,
            way_out=" ".join([*guesses, self.way_out]).strip(),
            consequence=self.consequence,
            fatal=certain or self.consequence is Consequence.WRONG_OUTPUT,
        )


def findings(
    rules: Iterable[Rule[Subject]], subject: Subject, arch: str, vllm: Version | None
) -> Iterator[Finding]:
    """Apply the rules that are about a whole engine, and so name no backend."""
    for rule in rules:
        if not rule.backends and (fault := rule.fault(subject, arch, vllm)):
            message = f"{fault.cause}. {fault.way_out}"
            if fault.consequence is Consequence.LESS_SPEED and not fault.fatal:
                yield warning(rule.id, message)
            else:
                yield refusal(rule.id, message, unconfirmed=not fault.fatal)
