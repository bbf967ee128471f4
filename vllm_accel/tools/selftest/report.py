"""The report in Markdown, with nothing in it that tells whose machine it is."""

import re
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from vllm_accel.tools.redaction import hidden

LONGEST_DETAIL = 400
CaseStatus = Literal["passed", "failed", "skipped"]


@dataclass
class CaseResult:
    case: str
    result: CaseStatus
    detail: str

    def __post_init__(self) -> None:
        host = re.escape(socket.gethostname().partition(".")[0])
        private = {
            "URL": r"\b\w+://\S+",
            "PATH": r"""(?<![\w)])(~|\.\.?)?/[^\s'",:)]+""",
            "ADDRESS": r"\b\d{1,3}(\.\d{1,3}){3}\b|\b([0-9a-f]{0,4}:){3,7}[0-9a-f]{1,4}\b",
            "HOST": rf"(?i)(?<![\w-]){host}(\.[\w-]+)*(?![\w-])",
        }
        text = hidden(self.detail)
        for name, pattern in private.items():
            text = re.sub(pattern, name, text)
        self.detail = text[:LONGEST_DETAIL]


def markdown(facts: Mapping[str, str], cases: Sequence[CaseResult]) -> str:
    results = [case.result for case in cases]
    lines = [
        "# vllm-accel selftest\n",
        ", ".join(f"{results.count(status)} {status}" for status in get_args(CaseStatus)) + ".\n",
        *(f"- {name}: {_code(value)}" for name, value in facts.items()),
        "\n| Case | Result | Detail |",
        "| --- | --- | --- |",
    ]
    for case in cases:
        result = case.result.replace("failed", "FAILED")
        lines.append(f"| {case.case} | {result} | {_code(case.detail)} |")
    return "\n".join(lines) + "\n"


def _code(text: str) -> str:
    """Quote other people's text, so that it cannot become markup."""
    plain = " ".join(text.replace("`", "'").replace("|", "/").split())
    return f"`{plain}`" if plain else ""
