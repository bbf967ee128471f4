"""A conversation to measure on, and the records that people keep one in."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass, replace

CONVERSATION_KEYS = ("messages", "conversations", "conversation", "turns")
TEXT_KEYS = ("prompt", "question", "instruction", "text", "input")
KEYS = CONVERSATION_KEYS + TEXT_KEYS
USER_ROLES = ("user", "human")
MODEL_ROLES = ("assistant", "gpt", "chatgpt", "model", "bot")
HOTTEST = 2.0


@dataclass(frozen=True)
class Turn:
    answer: str | None
    """To the turn before. None leaves it to the model."""
    text: str


@dataclass(frozen=True)
class Prompt:
    """The first thing that a user says, the system message before it, and what follows."""

    text: str
    system: str | None = None
    later: tuple[Turn, ...] = ()
    temperature: float = 0.0

    @property
    def messages(self) -> list[dict[str, str]]:
        """Give the first turn in the form that a chat template takes."""
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, {"role": "user", "content": self.text}]


def from_record(record: object) -> Prompt:
    """Convert a record, which may be empty. Raises ValueError, whose text follows its name."""
    if isinstance(record, str):
        return Prompt(record.strip())
    if isinstance(record, list):
        return _conversation(record)
    fields = _fields(record)
    if isinstance(fields.get("body"), dict):  # a request in OpenAI's batch format
        return from_record(fields["body"])
    for key in KEYS:
        if isinstance(value := fields.get(key), str | list) and value:
            prompt = from_record(_unpacked(value) if key in CONVERSATION_KEYS else value)
            if key == "instruction":  # Alpaca's two parts
                prompt = Prompt(f"{prompt.text}\n\n{_text(fields.get('input'))}".strip())
            system = prompt.system or _text(fields.get("system")) or None
            return replace(
                prompt, system=system, temperature=temperature(fields.get("temperature"))
            )
    if "role" in fields or "from" in fields:
        return _conversation([record])
    named = [fields[key] for key in KEYS if key in fields] or fields.values()
    if all(map(_is_blank, named if isinstance(record, dict) else [record])):
        return Prompt("")
    raise ValueError(f"has no text under any of: {', '.join(KEYS)}")


def temperature(value: object) -> float:
    """Read a temperature, which a spreadsheet may write with a comma. Raises ValueError."""
    if _is_blank(value):
        return 0.0
    with suppress(ValueError):
        if 0 <= (number := float(str(value).replace(",", "."))) <= HOTTEST:
            return number
    raise ValueError(f"has a temperature that is no number from 0 to {HOTTEST:g}")


def _is_blank(value: object) -> bool:
    return value in (None, "", []) or (isinstance(value, float) and math.isnan(value))


def _unpacked(value: str | list[object]) -> object:
    """Decode a conversation that a table's cell holds as JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("[{", '["', "['")):
        try:
            return json.loads(value, strict=False)
        except json.JSONDecodeError:
            raise ValueError("has a conversation that is not in JSON") from None
    return value


def _conversation(turns: list[object]) -> Prompt:
    """Convert a conversation. It is empty if no user speaks, as in many of ShareGPT's."""
    system, answer, said = None, None, list[Turn]()
    for turn in turns:
        fields = {"role": "user", "content": turn} if isinstance(turn, str) else _fields(turn)
        role = str(fields.get("role") or fields.get("from") or "").strip().lower()
        if not role and fields.keys() & KEYS:
            raise ValueError("is an array of records. A file with one array needs the suffix .json")
        text = _text(fields.get("content", fields.get("value")))
        if role in USER_ROLES and text:
            said.append(Turn(answer, text))
            answer = None
        elif role in MODEL_ROLES:
            answer = text or answer
        elif role in ("system", "developer") and not said:
            system = text or None
    return Prompt(said[0].text, system, tuple(said[1:])) if said else Prompt("")


def _text(content: object) -> str:
    if isinstance(content, list):  # OpenAI's parts, of which some are not text
        content = "\n".join(filter(None, (_text(_fields(part).get("text")) for part in content)))
    return content.strip() if isinstance(content, str) else ""


def _fields(record: object) -> dict[str, object]:
    if not isinstance(record, dict):
        return {}
    return {str(key).strip().lower(): value for key, value in record.items()}
