"""The report in Markdown, with nothing in it that tells whose machine it is."""

import re
import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from vllm_accel.tools.redaction import hidden

LONGEST_DETAIL = 300
_PRIVATE = {
    "URL": re.compile(r"\b\w+://\S+"),
    "PATH": re.compile(r"""(?<![\w)])(~|\.\.?)?/[^\s'",:)]+"""),
    "ADDRESS": re.compile(r"\b\d{1,3}(\.\d{1,3}){3}\b|\b([0-9a-f]{0,4}:){3,7}[0-9a-f]{1,4}\b"),
}


class Status(Enum):
    PASSED = "passed"
    FAILED = "FAILED"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Row:
    case: str
    status: Status
    detail: str


def markdown(facts: Mapping[str, str], rows: Sequence[Row]) -> str:
    counts = Counter(row.status for row in rows)
    lines = [
        "# vllm-accel selftest",
        "",
        ", ".join(f"{counts[each]} {each.value.lower()}" for each in Status) + ".",
        "",
        *(f"- {name}: {_code(value)}" for name, value in facts.items()),
        "",
        "| Case | Result | Detail |",
        "| --- | --- | --- |",
        *(f"| {row.case} | {row.status.value} | {_code(anonymous(row.detail))} |" for row in rows),
    ]
    return "\n".join(lines) + "\n"


def as_json(facts: Mapping[str, str], rows: Sequence[Row]) -> dict[str, object]:
    """The keys are public."""
    cases = [
        {"case": row.case, "result": row.status.value.lower(), "detail": anonymous(row.detail)}
        for row in rows
    ]
    return {"machine": facts, "cases": cases}


def anonymous(text: str) -> str:
    text = hidden(text)
    for name, pattern in _PRIVATE.items():
        text = pattern.sub(name, text)
    host = re.escape(socket.gethostname().partition(".")[0])
    return re.sub(rf"(?i)(?<![\w-]){host}(\.[\w-]+)*(?![\w-])", "HOST", text)[:LONGEST_DETAIL]


def _code(text: str) -> str:
    """An error is other people's text, and must not become markup."""
    plain = " ".join(text.replace("`", "'").replace("|", "/").split())
    return f"`{plain}`" if plain else ""
