"""Takes apart a `vllm serve` command as operators keep it: with variables, over several lines."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from vllm_accel.tools import redaction
from vllm_accel.tools.serve_command import UsageError

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.ASCII | re.DOTALL)
_BEFORE_THE_COMMAND = ("--", "$", "export", "env", "exec", "nohup", ";", "&&")
_OPERATOR = re.compile(r"[;&|<>()]+")
_QUOTED = re.compile(r"""\\.|'[^']*'|("(?:[^"\\]|\\.)*")""")
_API_SERVER = ["-m", "vllm.entrypoints.openai.api_server"]


@dataclass(frozen=True)
class Command:
    target: str | None
    """None where it stands among the flags, or in a --config file."""
    flags: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)


def read(words: Sequence[str]) -> Command:
    """From a whole command, as words or as one string, or from what follows `vllm serve`.

    Raises UsageError.
    """
    if words and re.search(r"vllm\s+serve\s|vllm\.entrypoints\S+\s", words[0]):
        words = [*_split(words[0]), *words[1:]]
    redaction.remember(words)
    rest, variables = list(words), {}
    while rest and (rest[0] in _BEFORE_THE_COMMAND or _ASSIGNMENT.fullmatch(rest[0])):
        if assigned := _ASSIGNMENT.fullmatch(rest.pop(0)):
            variables[assigned[1]] = assigned[2]
    if rest[1:2] == ["serve"] and PurePath(rest[0]).name == "vllm":
        rest = rest[2:]
    elif rest[1:3] == _API_SERVER:
        rest = rest[3:]
    elif rest[:1] == ["docker"] or any(
        rest[n : n + 2] == ["vllm", "serve"] for n in range(len(rest))
    ):
        raise UsageError("Give the command from its variables or from `vllm serve` on.")
    if not rest:
        raise UsageError("Name a model, or give a whole `vllm serve` command.")
    target = None if rest[0].startswith("-") else rest.pop(0)
    return Command(target, tuple(rest), variables)


def _split(text: str) -> list[str]:
    text = re.sub(r"\\[ \t]*\r?\n|(?m:^[ \t]*#.*$)", " ", text)
    expanded = _QUOTED.sub(lambda quoted: quoted[1] or "", text)
    if re.search(r"(?<!\\)(\$[\w{(]|`)", expanded):
        raise UsageError(
            "The command has a $ or a ` that only a shell can fill in. "
            "Paste it without quotes around the whole."
        )
    lexer = shlex.shlex(text, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        words = list(lexer)
    except ValueError as error:
        raise UsageError(f"The command cannot be split into words: {error}.") from None
    if any(map(_OPERATOR.fullmatch, words[words.index("serve") :] if "serve" in words else ())):
        raise UsageError("Leave out the pipes, redirections and & after `vllm serve`.")
    return words
