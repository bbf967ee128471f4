"""Reads and writes the command line of `vllm serve`."""

import argparse
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from vllm_accel.causes import one_line
from vllm_accel.compat import serve_parser
from vllm_accel.tools import redaction

MAX_CONFIG_BYTES = 1 << 20
_CONFIG, _SPECULATIVE = "--config", "--speculative-config"
_SPECULATIVE_FLAGS = (_SPECULATIVE, "-sc", "--spec-method", "--spec-model", "--spec-tokens")


class UsageError(ValueError):
    """`vllm serve` would not take these flags."""


def serve_command(
    target: str | None,
    flags: Sequence[str],
    speculative: Mapping[str, Any] | None,
    variables: Mapping[str, str],
    from_file: Sequence[str] = (),
) -> str:
    """One line for a POSIX shell. `speculative` replaces whatever `flags` say of speculation.

    `from_file` is what their --config file stands for.
    """
    in_file = {
        word.replace("_", "-") for word in from_file if flag_name(word) in _SPECULATIVE_FLAGS
    }
    if in_file - ({_SPECULATIVE} if speculative else set()):  # No flag would overrule the file.
        if target is None and "--model" in from_file:
            target = from_file[from_file.index("--model") + 1]
        flags = [*_without(from_file, ["--model"]), *_without(flags, [_CONFIG])]
    words = ["vllm", "serve", *filter(None, [target]), *_without(flags, _SPECULATIVE_FLAGS)]
    if speculative:
        words += [_SPECULATIVE, json.dumps(speculative, ensure_ascii=False)]
    return redaction.for_a_shell(variables, words)


def flag_name(word: str) -> str:
    """`--a-b`, for any of `--a_b`, `--a-b=1` and `--a-b.key`."""
    return re.split(r"[=.]", word, maxsplit=1)[0].replace("_", "-")


def parse(target: str | None, flags: Sequence[str]) -> argparse.Namespace:
    """By vLLM's own parser, for `AsyncEngineArgs.from_cli_args`. Raises UsageError.

    Whatever the flags say of speculation ends up in the dict `speculative_config`.
    """
    redaction.remember(flags)
    parser, serve = _parsers()
    from_file = _read_config(serve, flags)
    try:
        arguments = parser.parse_args(["serve", *filter(None, [target]), *flags])
        serve_parser.cli_args().validate_parsed_serve_args(arguments)
        speculative = dict(arguments.speculative_config or {})
    except IndexError:
        raise UsageError(f"{flags[-1]} needs a value") from None
    except (TypeError, ValueError, OSError) as error:
        raise UsageError(redaction.hidden(one_line(error))) from None
    if not (arguments.model_tag or "--model" in from_file):
        raise UsageError("Name a model, after `vllm serve` or in the --config file.")
    speculative = {key.replace("-", "_"): value for key, value in speculative.items()}
    short_forms = {"method": "method", "model": "model", "tokens": "num_speculative_tokens"}
    for short, key in short_forms.items():
        if (value := getattr(arguments, f"spec_{short}", None)) is not None:
            speculative[key] = value
            setattr(arguments, f"spec_{short}", None)
    arguments.model = arguments.model_tag or arguments.model
    arguments.speculative_config = speculative
    return arguments


def from_config_file(flags: Sequence[str]) -> list[str]:
    """The flags that their --config file stands for. Raises UsageError."""
    return _read_config(_parsers()[1], flags) if _CONFIG in flags else []


def _parsers() -> tuple[Any, Any]:
    """Of `vllm`, and of its command `serve`."""
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    class Parser(FlexibleArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise UsageError(message)

    parser = Parser(prog="vllm")
    serve = parser.add_subparsers(dest="subparser").add_parser("serve")
    return parser, serve_parser.cli_args().make_arg_parser(serve)


def _read_config(serve: Any, flags: Sequence[str]) -> list[str]:
    import yaml

    if any(word.startswith(f"{_CONFIG}=") for word in flags):
        raise UsageError("vLLM silently ignores --config=FILE. Write --config FILE.")
    if flags.count(_CONFIG) > 1:
        raise UsageError("vLLM takes one --config file.")
    if _CONFIG not in flags[:-1]:
        return []
    file = flags[flags.index(_CONFIG) + 1]
    try:
        if Path(file).stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError(f"it is larger than {MAX_CONFIG_BYTES:,} bytes")
        found: list[str] = serve.load_config_file(file)
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"{file} is not in UTF-8, so vLLM cannot read it.") from None
    except (AttributeError, TypeError, RecursionError):
        raise UsageError(f"{file} must hold lines of `flag: value`, such as `port: 80`.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{file} is no YAML that vLLM can read: {one_line(error)}.") from None
    redaction.remember(found)
    return found


def _without(flags: Sequence[str], names: Collection[str]) -> Iterator[str]:
    """Each of these takes one value."""
    words = iter(flags)
    for word in words:
        if flag_name(word) not in names:
            yield word
        elif "=" not in word:
            next(words, None)
