"""Keeps every value that is not known to be harmless out of what the commands print and store."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from vllm_accel.tools.harmless import holds_settings, is_harmless

HIDDEN = "***"
_URL_SECRET = re.compile(r"""(?<=://)([^\s'"?]+)(?=@)|(?<=[\w/]\?)[^\s'"]*[^\s'".,:)]""")
_PYDANTIC_INPUT = re.compile(r"(?<=input_value=).*?(?=, input_type=)")  # It is cut in the middle.
_FLAG = re.compile(r"(--[a-z][\w-]*|-[a-zA-Z]{1,3}\d?)(\..*)?", re.ASCII | re.DOTALL)
_ORDINARY_WORD = re.compile(r"[A-Z]?[a-z]{1,8}|[A-Z]{1,8}|[\d.]{1,5}|.{1,3}")

_withheld: set[str] = set()
_printable: set[str] = set()


@dataclass(frozen=True)
class _Secret:
    variable: str
    text: str


_Piece = str | _Secret


def for_a_shell(variables: Mapping[str, str], words: Sequence[str]) -> str:
    """Quote a command, with a variable in the place of each value that may be secret.

    The shell stops if that variable is unset. Leaving a flag out could start an open server.
    """
    texts: dict[str, list[str]] = {}

    def quoted(piece: _Piece) -> str:
        if isinstance(piece, str):
            return piece and shlex.quote(piece)
        variable = re.sub(r"[^A-Z0-9]+", "_", piece.variable.upper()).strip("_") or "VALUE"
        variable = piece.variable if piece.variable in variables else variable
        if piece.text not in texts.setdefault(variable, []):
            texts[variable].append(piece.text)
        number = texts[variable].index(piece.text) + 1
        return f'"${{{variable}{f"_{number}" if number > 1 else ""}:?}}"'

    assignments = ([f"{name}=", *_text(name, name, value)] for name, value in variables.items())
    return " ".join("".join(map(quoted, word)) or "''" for word in (*assignments, *_words(words)))


def variables_needed(command: str) -> list[str]:
    """List the variables that stand for values in a line from `for_a_shell`."""
    return list(dict.fromkeys(re.findall(r'"\$\{(\w+):\?\}"', command)))


def remember(words: Sequence[str], variables: Mapping[str, str] | None = None) -> None:
    """Teach `hidden` which values of a command may be secret, and which are harmless."""
    assigned = (_text(name, name, value) for name, value in (variables or {}).items())
    for word in (*assigned, *_words(words)):
        for piece in word:
            if isinstance(piece, str):
                _printable.add(piece)
            else:
                _withheld.update(filter(None, _parts(piece.text)))


def hidden(text: str) -> str:
    """Blank the remembered and the exported values in an error or a log, which may repeat them.

    A value such as `model` or `4096` is also a word of many messages. It is blanked only in quotes
    or after a separator, and if it was merely exported, only after its variable's name.
    """
    exported = {value: name for name, value in os.environ.items() if not is_harmless(name, value)}
    for value in sorted({*exported, *_withheld} - _printable, key=len, reverse=True):
        ordinary, before = _ORDINARY_WORD.fullmatch(value), ""
        if value not in _withheld and (ordinary or os.path.exists(value)):  # noqa: PTH110
            before = rf"{re.escape(exported[value])}\W{{1,4}}"
        elif ordinary or (value not in _withheld and len(value) < 8):
            before = r"""['"=]|: """
        spellings = map(re.escape, {value, repr(value)[1:-1], json.dumps(value)[1:-1]})
        text = re.sub(rf"(?i)({before})(?<!\w)({'|'.join(spellings)})(?!\w)", rf"\1{HIDDEN}", text)
    return _URL_SECRET.sub(HIDDEN, _PYDANTIC_INPUT.sub(HIDDEN, text))


def names_only(words: Sequence[str]) -> str:
    """Describe the words that a parser did not understand, without any value."""
    flags = [word.partition("=")[0] for word in words]
    return ", ".join(filter(_FLAG.fullmatch, flags)) or "a word that belongs to no flag"


def _parts(secret: str) -> Iterator[str]:
    """A library may repeat one member of a JSON value, or one field of a connection string."""
    yield secret
    yield from (
        part for part in re.findall(r"[\w+/.~-]{8,}", secret) if re.search(r".[A-Z\d]", part)
    )
    for escaped in (secret, *re.findall(r'(?:: |\[|, )"((?:[^"\\]|\\.)*)"(?!:)', secret)):
        with suppress(ValueError):
            yield "" if is_harmless("", escaped) else json.loads(f'"{escaped}"')


def _words(words: Sequence[str]) -> Iterator[list[_Piece]]:
    """Split each word into what may be printed and what may not. The model precedes the flags."""
    flag, awaits_value = "model", False
    for word in words:
        name, equals, value = word.partition("=")
        if _FLAG.fullmatch(name) and not awaits_value:
            flag, awaits_value = name, "." in name and not equals
            yield [name + equals, *_value(flag, value)] if equals else [word]
        else:
            awaits_value = False
            yield _value(flag, word)


def _value(flag: str, text: str) -> list[_Piece]:
    """`flag` may be dotted, as in `--additional-config.key`."""
    *outer, name = flag.split(".")
    name = name if all(map(holds_settings, outer)) else ""
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(text), dict | list):
            pieces = list(_json(flag, name, parsed))
            return _joined(pieces) if any(isinstance(p, _Secret) for p in pieces) else [text]
    return _text(flag, name, text)


def _json(flag: str, name: str, value: object) -> Iterator[_Piece]:
    variable = flag if flag.endswith(name) else f"{flag}_{name}"
    if isinstance(value, list):
        yield "["
        for place, item in enumerate(value):
            yield from (", " if place else "", *_json(flag, name, item))
        yield "]"
    elif isinstance(value, dict) and holds_settings(name):
        yield "{"
        for place, (key, member) in enumerate(value.items()):
            yield from (", " if place else "", f"{json.dumps(key)}: ", *_json(flag, key, member))
        yield "}"
    elif isinstance(value, str):
        yield from ('"', *_text(variable, name, json.dumps(value, ensure_ascii=False)[1:-1]), '"')
    else:
        yield from _text(variable, name, json.dumps(value, ensure_ascii=False))


def _text(variable: str, name: str, text: str) -> list[_Piece]:
    if not is_harmless(name, text):
        return [_Secret(variable, text)]
    pieces: list[_Piece] = []
    done = 0
    for match in _URL_SECRET.finditer(text):
        part = "USER" if match[1] else "QUERY"
        pieces += [text[done : match.start()], _Secret(f"{variable}_{part}", match[0])]
        done = match.end()
    return [*pieces, text[done:]]


def _joined(pieces: list[_Piece]) -> list[_Piece]:
    """Merge neighbouring texts, so that each run is quoted once."""
    runs: list[_Piece] = []
    for piece in pieces:
        if isinstance(piece, str) and runs and isinstance(runs[-1], str):
            runs[-1] += piece
        else:
            runs.append(piece)
    return runs
