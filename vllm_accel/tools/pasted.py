"""Splits a `vllm serve` command as operators keep it: with variables, or in a launch script."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from vllm_accel.tools import redaction

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.ASCII | re.DOTALL)
_BEFORE_THE_COMMAND = ("--", "$", "export", "env", "exec", "nohup")
_API_SERVER = ["-m", "vllm.entrypoints.openai.api_server"]
_QUOTED = r"""\\.|'[^']*'|("(?:[^"\\]|\\.)*")"""
_TOKEN = re.compile(
    r"[ \t]+|\\[ \t]*\n|#[^\n]*|(?P<end>\n|;|&&)|(?P<operator>[&|<>()])"
    rf"""|(?P<word>(?:(?!\\[ \t]+\n)(?:{_QUOTED})|[^\s;&|<>()'"\\])+)|(?P<unclosed>.)""",
    re.DOTALL,
)


class UsageError(ValueError):
    """The command cannot be understood, or `vllm serve` would not take it."""


@dataclass(frozen=True)
class Command:
    target: str | None
    """None while it stands among the flags, or in a --config file."""
    flags: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)


def read(words: Sequence[str]) -> Command:
    """Split a whole command, given as words or as one string, or what follows `vllm serve`.

    Raises UsageError.
    """
    if words and re.search(r"vllm[\s\\]+serve\s|vllm\.entrypoints\S+\s", words[0]):
        words = [*_script(words[0]), *words[1:]]
    rest, variables = list(words), {}
    while rest and (rest[0] in _BEFORE_THE_COMMAND or _ASSIGNMENT.fullmatch(rest[0])):
        if assigned := _ASSIGNMENT.fullmatch(rest.pop(0)):
            variables[assigned[1]] = assigned[2]
    if rest[1:2] == ["serve"] and PurePath(rest[0]).name == "vllm":
        rest = rest[2:]
    elif rest[1:3] == _API_SERVER:
        rest = rest[3:]
    elif rest[:1] == ["docker"] or _serves(rest):
        program = f"'{rest[0]}'" if re.fullmatch("[a-z]{1,8}|python3", rest[0]) else "What stands"
        raise UsageError(
            f"{program} before 'vllm serve' is not understood. Give only the variables "
            "(NAME=VALUE), then 'vllm serve' with its model and flags."
        )
    if not rest:
        raise UsageError("Name a model, or give a whole 'vllm serve' command.")
    redaction.remember(rest, variables)
    target = None if rest[0].startswith("-") else rest.pop(0)
    return Command(target, tuple(rest), variables)


def _serves(words: list[str]) -> bool:
    names = [PurePath(word).name for word in words]
    return any(names[n : n + 2] in (["vllm", "serve"], _API_SERVER) for n in range(len(names)))


def _script(text: str) -> list[str]:
    """Join the words of a script's statements, up to the one that starts the server."""
    words: list[str] = []
    statements = _statements(text.replace("\r\n", "\n"))
    for statement in statements:
        words += statement if statement[0] != "set" else []
        if _serves(statement):
            break
    if next(statements, [""])[0].startswith("-"):
        raise UsageError(
            "A line of flags is cut off from 'vllm serve', and a shell would not pass it on. "
            "End the line before it with a backslash, and put no comment between the two."
        )
    return words


def _statements(text: str) -> Iterator[list[str]]:
    words: list[str] = []
    for token in _TOKEN.finditer(text + "\n"):
        if token["unclosed"]:
            raise UsageError("The command has a quotation mark that is never closed.")
        if token["operator"]:
            raise UsageError("Leave out the pipes, redirections and & around 'vllm serve'.")
        if token["word"]:
            words.append(_expanded(token["word"]))
        elif token["end"] and words:
            yield words
            words = []


def _expanded(word: str) -> str:
    """Fill in a word's ~, and remove its quotes and backslashes."""

    def unquoted(match: re.Match[str]) -> str:
        if match[1]:
            return re.sub(r'\\(?:\n|([$`"\\]))', r"\1", match[1][1:-1])
        return match[0][1:-1] if match[0][0] == "'" else match[0][1].strip("\n")

    if re.search(r"(?<!\\)(\$[\w{(]|`)", re.sub(_QUOTED, r"\1", word, flags=re.DOTALL)):
        raise UsageError(
            "The command has a $ or a backtick that only a shell can fill in. "
            "Paste it without quotes around the whole."
        )
    word = re.sub(r"^(\w+=|)~(?=/|$)", lambda tilde: tilde[1] + shlex.quote(str(Path.home())), word)
    return re.sub(_QUOTED, unquoted, word, flags=re.DOTALL)
