"""Reads prompts from text lines, JSON Lines or a JSON array, ShareGPT's included."""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from vllm_accel.causes import first_line

# ShareGPT's files are ten times this, and only their first conversations are wanted.
MAX_CHARACTERS = 64 << 20
MAX_NESTING = 500
MAX_PROMPTS = 10_000

CONVERSATION_KEYS = ("messages", "conversations", "conversation", "turns")
TEXT_KEYS = ("prompt", "question", "instruction", "text", "input")
USER_ROLES = ("user", "human")

_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)*\{\s*"|\s*\[\s*"')
# Anything but a value that spans lines. `[...]` is one conversation if there is another below it.
_JSON_LINES = re.compile(r"\s*([^\s\[{]|\Z|\{.*\}[ \t]*(\n|\Z)|\[.*\][ \t]*\n\s*\[)")
_LAST_COMMA = re.compile(r",(?=\s*\]\s*\Z)")


class PromptFileError(ValueError):
    """The file gives no prompts that can be used."""


@dataclass(frozen=True)
class Prompt:
    """The first thing that a user says, and the system message before it."""

    text: str
    system: str | None = None

    @property
    def messages(self) -> list[dict[str, str]]:
        """For a chat template."""
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, {"role": "user", "content": self.text}]


def read_prompts(path: Path | str, limit: int = MAX_PROMPTS) -> list[Prompt]:
    """The file's first `limit` prompts, from its start. Raises PromptFileError."""
    path = Path(path)
    text, cut_short = _read_text(path)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _STARTS_AS_JSON.match(text):
        found = _from_json(path, text, cut_short)
    else:
        found = (Prompt(line.strip()) for line in text.split("\n"))
    prompts = list(islice((prompt for prompt in found if prompt.text), limit))
    if not prompts:
        searched = f" in its first {MAX_CHARACTERS:,} characters" if cut_short else ""
        raise PromptFileError(f"{path} has no prompts{searched}.")
    return prompts


def _read_text(path: Path) -> tuple[str, bool]:
    try:
        with path.open("rb") as raw:
            file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]))
            text, cut_short = file.read(MAX_CHARACTERS), bool(file.read(1))
    except OSError as error:
        raise PromptFileError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise PromptFileError(f"{path} is not Unicode text. Save it as UTF-8.") from None
    if "\0" in text:
        raise PromptFileError(f"{path} is not text. Give text lines or JSON, saved as UTF-8.")
    return text, cut_short


def _from_json(path: Path, text: str, cut_short: bool) -> Iterator[Prompt]:
    import ijson

    by_line = bool(_JSON_LINES.match(text))
    unit, number = "The record on line" if by_line else "Record", 1
    try:
        for record in _lines(text) if by_line else _document(text, cut_short):
            yield _prompt(record)
            number += 1
    except (json.JSONDecodeError, ijson.JSONError) as error:
        if cut_short:
            return
        cause = f"{error.msg}: line {number}" if by_line else first_line(error).rstrip(".")
        raise PromptFileError(f"{path} is not valid JSON: {cause}.") from None
    except (ValueError, RecursionError) as error:
        cause = "is nested too deeply" if isinstance(error, RecursionError) else str(error)
        raise PromptFileError(f"{unit} {number} of {path} {cause}.") from None


def _lines(text: str) -> Iterator[object]:
    return (line and json.loads(line, strict=False) for line in map(str.strip, text.split("\n")))


def _document(text: str, cut_short: bool) -> Iterator[object]:
    """An array's items, or objects that follow each other as jq prints them."""
    import ijson

    array = text.lstrip().startswith("[")
    if array and not cut_short:  # ijson would refuse the NaN that Python writes.
        return json.loads(_LAST_COMMA.sub("", text), strict=False)
    events = ijson.parse(io.BytesIO(text.encode()), multiple_values=True, buf_size=1024)
    return ijson.items(map(_within_nesting, events), "item" if array else "")


def _within_nesting(event: tuple[str, str, object]) -> tuple[str, str, object]:
    """ijson has no limit, and keeps the whole path of each level."""
    if event[0].count(".") > MAX_NESTING:
        raise RecursionError
    return event


def _prompt(record: Any) -> Prompt:
    if isinstance(record, str):
        return Prompt(record.strip())
    if isinstance(record, list):
        return _opening(record)
    fields = _fields(record)
    if isinstance(fields.get("body"), dict):  # a request in OpenAI's batch format
        return _prompt(fields["body"])
    for key in CONVERSATION_KEYS + TEXT_KEYS:
        if isinstance(fields.get(key), str | list):
            prompt = _prompt(fields[key])
            if key == "instruction" and isinstance(fields.get("input"), str):  # Alpaca's two parts
                return Prompt(f"{prompt.text}\n\n{fields['input']}".strip())
            return prompt
    if "role" in fields or "from" in fields:
        return _opening([record])
    raise ValueError(f"has no text under any of: {', '.join(CONVERSATION_KEYS + TEXT_KEYS)}")


def _opening(turns: list[Any]) -> Prompt:
    """Empty for a conversation in which no user speaks: ShareGPT has many."""
    system = None
    for turn in turns:
        if isinstance(turn, str):
            return Prompt(turn.strip())
        fields = _fields(turn)
        role = str(fields.get("role") or fields.get("from")).strip().lower()
        said = _text(fields.get("content", fields.get("value")))
        if role in USER_ROLES:
            return Prompt(said, system)
        if role == "system":
            system = said or None
    return Prompt("")


def _text(content: Any) -> str:
    if isinstance(content, list):  # OpenAI's parts, of which some are not text
        content = "\n".join(filter(None, (_text(_fields(part).get("text")) for part in content)))
    return content.strip() if isinstance(content, str) else ""


def _fields(record: Any) -> dict[str, Any]:
    if not isinstance(record, dict):
        return {}
    return {key.strip().lower(): value for key, value in record.items()}
