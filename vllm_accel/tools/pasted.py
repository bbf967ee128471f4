"""Splits a `vllm serve` command as operators keep it: with variables, or in a launch script."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from vllm_accel.tools import redaction
from vllm_accel.tools.shell import UsageError as UsageError
from vllm_accel.tools.shell.script import Script

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.ASCII | re.DOTALL)
_BEFORE_THE_COMMAND = ("--", "$", "export", "env", "exec", "nohup")
_API_SERVER = ["-m", "vllm.entrypoints.openai.api_server"]


@dataclass(frozen=True)
class Command:
    target: str | None
    """None while it stands among the flags, or in a --config file."""
    flags: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)
    left_out: tuple[str, ...] = ()
    """A script's `source`, `cd` and `$VARIABLES` that only a run of it could tell."""


def read(words: Sequence[str]) -> Command:
    """Split a whole command, given as words or as one string, or what follows `vllm serve`.

    The words after a script are its arguments if it takes any, and else further flags.
    Raises UsageError.
    """
    left_out: list[str] = []
    if words and re.search(r"vllm[\s\\]+serve\s|vllm\.entrypoints\S+\s", words[0]):
        script = Script(words[0], os.environ, words[1:], _serves)
        server, left_out = script.server(), script.left_out
        assignments = [f"{name}={value}" for name, value in server.variables.items()]
        words = [*assignments, *server.words, *([] if script.takes_arguments else words[1:])]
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
    return Command(target, tuple(rest), variables, tuple(dict.fromkeys(left_out)))


def _serves(words: list[str]) -> bool:
    names = [PurePath(word).name for word in words]
    return any(names[n : n + 2] in (["vllm", "serve"], _API_SERVER) for n in range(len(names)))
