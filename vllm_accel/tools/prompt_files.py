"""Reads prompts from text lines, JSON Lines or a JSON array, ShareGPT's included."""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

# ShareGPT's files are ten times this, and only their first conversations are wanted.
MAX_BYTES = 64 << 20
MAX_PROMPTS = 10_000

CONVERSATION_KEYS = ("messages", "conversations", "conversation", "turns")
TEXT_KEYS = ("prompt", "question", "instruction", "text", "input")
USER_ROLES = ("user", "human")

_GAP = re.compile(r"[\s,]*")
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)*\{\s*"|\s*\[\s*"')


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
    """The file's first `limit` prompts, from its first MAX_BYTES. Raises PromptFileError."""
    path = Path(path)
    text, cut_short = _read_text(path)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _STARTS_AS_JSON.match(text):
        found = _from_json(path, text, cut_short)
    else:
        found = (Prompt(line.strip()) for line in text.split("\n"))
    prompts = list(islice((prompt for prompt in found if prompt.text), limit))
    if not prompts:
        searched = f" in its first {MAX_BYTES >> 20} MiB" if cut_short else ""
        raise PromptFileError(f"{path} has no prompts{searched}.")
    return prompts


def _read_text(path: Path) -> tuple[str, bool]:
    try:
        with path.open("rb") as file:
            data, cut_short = file.read(MAX_BYTES), bool(file.read(1))
        decoder = codecs.getincrementaldecoder(json.detect_encoding(data))()
        text = decoder.decode(data, final=not cut_short)
    except OSError as error:
        raise PromptFileError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise PromptFileError(f"{path} is not Unicode text. Save it as UTF-8.") from None
    if "\0" in text:
        raise PromptFileError(f"{path} is not text. Give text lines, JSON Lines or ShareGPT.")
    return re.sub(r"\r\n?", "\n", text), cut_short


def _from_json(path: Path, text: str, cut_short: bool) -> Iterator[Prompt]:
    """One value at a time, so that an array costs no more than JSON Lines do."""
    decoder, place = json.JSONDecoder(strict=False), _skip_gap(text, 0)
    # A first line such as `[...]` may be one conversation, with more on the lines below.
    if text.startswith("[", place) and not re.match(r"\[.*\][ \t]*\n\s*\[", text[place:]):
        place = _skip_gap(text, place + 1)
    while place < len(text):
        if text[place] == "]":
            place = _skip_gap(text, place + 1)
            continue
        try:
            record, end = decoder.raw_decode(text, place)
            yield _prompt(record)
        except json.JSONDecodeError as error:
            if cut_short:
                return
            raise PromptFileError(f"{path} is not valid JSON: {error}.") from None
        except (ValueError, RecursionError) as error:
            line = text.count("\n", 0, place) + 1
            cause = "is nested too deeply" if isinstance(error, RecursionError) else error
            raise PromptFileError(f"The record on line {line} of {path} {cause}.") from None
        place = _skip_gap(text, end)


def _skip_gap(text: str, place: int) -> int:
    gap = _GAP.match(text, place)
    return gap.end() if gap else place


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
