"""Reads and writes the command line of `vllm serve`, for every command that takes one."""

import argparse
import json
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from vllm_accel.causes import one_line
from vllm_accel.compat import serve_parser
from vllm_accel.compat.configs import Fields
from vllm_accel.tools import pasted, redaction
from vllm_accel.tools.pasted import Command as Command
from vllm_accel.tools.pasted import UsageError as UsageError

MAX_CONFIG_BYTES = 1 << 20
_CONFIG, _MODEL, _SPECULATIVE = "--config", "--model", "--speculative-config"
_SPECULATIVE_FLAGS = (_SPECULATIVE, "-sc", "--spec-method", "--spec-model", "--spec-tokens")


def read(words: Sequence[str]) -> Command:
    """Read `MODEL flags` in any order, or a whole command, and export that command's variables.

    The result always has a target. Raises UsageError.
    """
    command = pasted.read(words)
    if command.left_out:
        raise UsageError(
            f"The script is read and not run, so the engine would lack its {command.left_out[0]}. "
            "Prepare this shell as the script does, and give only the 'vllm serve' command."
        )
    os.environ.update(command.variables)
    return with_target(command)


def with_target(command: Command) -> Command:
    """Take the model from among the flags or from the --config file. Raises UsageError.

    Only vLLM's parser knows which flags take a value, so this may import vLLM.
    """
    if command.target and _CONFIG not in command.flags:
        return command
    parser = serve_parser.build(_refuse)
    arguments = _parse(parser, command.target, command.flags)
    model, flags = arguments.model, tuple(_without(command.flags, [_MODEL]))
    redaction.remember([model])
    for place in range(len(flags)):
        others = flags[:place] + flags[place + 1 :]
        with suppress(UsageError):  # The same word may also be a flag's value.
            if flags[place] == model and _parse(parser, model, others) == arguments:
                return replace(command, target=model, flags=others)
    return replace(command, target=model, flags=flags)


def serve_command(
    target: str | None,
    flags: Sequence[str],
    speculative: Fields | None,
    variables: Mapping[str, str],
    from_file: Sequence[str] = (),
) -> str:
    """Write one line for a POSIX shell, in which `speculative` replaces the flags for speculation.

    `from_file` is what the flags' --config file stands for.
    """
    in_file = {
        word.replace("_", "-") for word in from_file if flag_name(word) in _SPECULATIVE_FLAGS
    }
    if in_file - ({_SPECULATIVE} if speculative else set()):  # No flag would overrule the file.
        flags = [*_without(from_file, [_MODEL]), *_without(flags, [_CONFIG])]
    words = ["vllm", "serve", *filter(None, [target]), *_without(flags, _SPECULATIVE_FLAGS)]
    if speculative:
        words += [_SPECULATIVE, json.dumps(speculative, ensure_ascii=False)]
    return redaction.for_a_shell(variables, words)


def flag_name(word: str) -> str:
    """Give `--a-b` for any of `--a_b`, `--a-b=1` and `--a-b.key`."""
    return re.split(r"[=.]", word, maxsplit=1)[0].replace("_", "-")


def parse(target: str | None, flags: Sequence[str]) -> argparse.Namespace:
    """Parse with vLLM's own parser, for `AsyncEngineArgs.from_cli_args`. Raises UsageError.

    Whatever the flags say of speculation ends up in the dict `speculative_config`.
    """
    return _parse(serve_parser.build(_refuse), target, flags)


def from_config_file(flags: Sequence[str]) -> list[str]:
    """List the flags that the --config file among `flags` stands for. Raises UsageError."""
    import yaml

    if any(word.startswith(f"{_CONFIG}=") for word in flags):
        raise UsageError("vLLM silently ignores --config=FILE. Write --config FILE.")
    if flags.count(_CONFIG) > 1:
        raise UsageError("vLLM takes one --config file.")
    if _CONFIG not in flags[:-1]:
        return []
    file = flags[flags.index(_CONFIG) + 1]
    try:
        if not file.endswith((".yaml", ".yml")) or Path(file).stat().st_size > MAX_CONFIG_BYTES:
            raise UsageError("--config takes a .yaml or .yml file of up to 1 MiB.")
        words = serve_parser.load_config_file(file)
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"{file} is not in UTF-8, so vLLM cannot read it.") from None
    except yaml.YAMLError as error:
        raise UsageError(
            f"{file} is {one_line(error)}. A value that begins with a symbol needs quotes."
        ) from None
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise UsageError(f"{file} must hold lines of 'flag: value', such as 'port: 80'.") from None
    redaction.remember(words)
    return words


def _parse(
    parser: argparse.ArgumentParser, target: str | None, flags: Sequence[str]
) -> argparse.Namespace:
    words = ["serve", *filter(None, [target]), *flags]
    redaction.remember(words)
    from_file = from_config_file(flags)
    try:
        arguments = parser.parse_args(words)
        serve_parser.validate(arguments)
    except IndexError:
        raise UsageError(f"{redaction.names_only(flags[-1:])} needs a value.") from None
    except (TypeError, ValueError, OSError) as error:
        raise UsageError(redaction.hidden(one_line(error))) from None
    if not (arguments.model_tag or _MODEL in from_file):
        raise UsageError("Name a model, after 'vllm serve' or in the --config file.")
    if not isinstance(given := arguments.speculative_config or {}, dict):
        raise UsageError(f"{_SPECULATIVE} takes a JSON object.")
    speculative = {key.replace("-", "_"): value for key, value in given.items()}
    short_forms = {"method": "method", "model": "model", "tokens": "num_speculative_tokens"}
    for short, key in short_forms.items():
        if (value := getattr(arguments, f"spec_{short}", None)) is not None:
            speculative[key] = value
            setattr(arguments, f"spec_{short}", None)
    arguments.model = arguments.model_tag or arguments.model
    arguments.speculative_config = speculative
    return arguments


def _refuse(action: argparse.Action | None, unknown: Sequence[str]) -> NoReturn:
    """Say what is wrong in words of our own, since argparse's messages repeat the value."""
    from pydantic import ValidationError

    if action is None:
        raise UsageError(f"vllm serve does not understand {redaction.names_only(unknown)}.")
    flag, error = action.option_strings[0], sys.exc_info()[1]
    while error and not isinstance(error, ValidationError | json.JSONDecodeError):
        error = error.__cause__ or error.__context__
    if error:
        raise UsageError(f"{flag} is not valid: {one_line(error)}.")
    if action.choices:
        raise UsageError(f"{flag} takes one of: {', '.join(map(str, action.choices))}.")
    if action.nargs == 0:
        raise UsageError(f"{flag} takes no value.")
    raise UsageError(f"{flag} needs a valid value. See: vllm serve --help={flag.lstrip('-')}")


def _without(flags: Sequence[str], names: Collection[str]) -> Iterator[str]:
    """Drop the named flags, each of which takes one value."""
    words = iter(flags)
    for word in words:
        if flag_name(word) not in names:
            yield word
        elif "=" not in word:
            next(words, None)
