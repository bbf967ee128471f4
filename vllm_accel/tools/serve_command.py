"""Reads and writes the command line of `vllm serve`."""

import argparse
import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

from vllm_accel.compat import serve_parser

_SPECULATIVE_FLAGS = (
    "--speculative-config",
    "-sc",
    "--spec-method",
    "--spec-model",
    "--spec-tokens",
)
_STEERS_AN_ENGINE = re.compile(
    r"(VLLM|PYTORCH|TORCH|TRITON|OMP|GLOO|NCCL|RAY|HIP|ROCR|HSA|RCCL|AITER|ASCEND|HCCL)_\w+"
    r"|CUDA_VISIBLE_DEVICES|TASK_QUEUE_ENABLE|MODELSCOPE_CACHE"
    r"|HF_(HOME|ENDPOINT|HUB_CACHE|HUB_OFFLINE)",
    re.ASCII,
)
_SECRET = re.compile(r"_(KEY|TOKEN|SECRET|PASSWORD)(_|$)")
_URL_WITH_PASSWORD = re.compile(r"://[^/]*@")


class UsageError(ValueError):
    """`vllm serve` would not take these flags."""


def user_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Those that steer an engine, without secrets. Ask before importing vLLM, which adds some."""
    return {
        name: value
        for name, value in sorted(environment.items())
        if _STEERS_AN_ENGINE.fullmatch(name)
        and not _SECRET.search(name)
        and not _URL_WITH_PASSWORD.search(value)
    }


def serve_command(
    target: str,
    flags: Sequence[str],
    speculative: Mapping[str, Any] | None,
    variables: Mapping[str, str],
) -> str:
    """One line for a POSIX shell. `speculative` replaces whatever `flags` say of speculation."""
    words = ["vllm", "serve", target, *without_speculation(flags)]
    if speculative is not None:
        words += ["--speculative-config", json.dumps(speculative, ensure_ascii=False)]
    assignments = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    return " ".join([*assignments, shlex.join(words)])


def without_speculation(flags: Sequence[str]) -> Iterator[str]:
    words = iter(flags)
    for word in words:
        if flag_name(word) not in _SPECULATIVE_FLAGS:
            yield word
        elif "=" not in word:
            next(words, None)


def flag_name(word: str) -> str:
    """`--a-b`, for any of `--a_b`, `--a-b=1` and `--a-b.key`."""
    return re.split(r"[=.]", word, maxsplit=1)[0].replace("_", "-")


def parse(target: str, flags: Sequence[str]) -> argparse.Namespace:
    """By vLLM's own parser, for `AsyncEngineArgs.from_cli_args`. Raises UsageError.

    Whatever the flags say of speculation ends up in the dict `speculative_config`.
    """
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    cli_args = serve_parser.cli_args()

    class Parser(FlexibleArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise UsageError(message)

    parser = Parser(prog="vllm")
    cli_args.make_arg_parser(parser.add_subparsers(dest="subparser").add_parser("serve"))
    try:
        arguments = parser.parse_args(["serve", target, *flags])
        cli_args.validate_parsed_serve_args(arguments)
        speculative = dict(arguments.speculative_config or {})
    except IndexError:
        raise UsageError(f"{flags[-1]} needs a value") from None
    except (TypeError, ValueError, OSError) as error:
        raise UsageError(" ".join(str(error).split())) from None
    speculative = {key.replace("-", "_"): value for key, value in speculative.items()}
    short_forms = {"method": "method", "model": "model", "tokens": "num_speculative_tokens"}
    for short, key in short_forms.items():
        if (value := getattr(arguments, f"spec_{short}", None)) is not None:
            speculative[key] = value
            setattr(arguments, f"spec_{short}", None)
    arguments.model, arguments.speculative_config = target, speculative
    return arguments
