"""Parses the command line and hands over to one subcommand."""

import argparse
import importlib
import logging
import sys
import traceback
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn
from unittest import mock

from vllm_accel.tools import redaction

# Each names a module here with `add_arguments(parser)` and `run(arguments) -> exit status`.
# They import torch and vLLM only inside `run`, so that --help answers at once.
# One that sets TAKES_VLLM_FLAGS gets the words that it does not know in `arguments.vllm_flags`.
COMMANDS = ("demo", "doctor", "check", "calibrate", "tune", "results", "selftest")
UNEXPECTED = (
    "vllm-accel stopped on an error that it did not expect. "
    "If vllm-accel doctor finds no problem, please report the lines above."
)


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            for value in {*words, *(word.partition("=")[2] for word in words)} - set(COMMANDS):
                message = message.replace(repr(value), "the value given")
            super().error(message)

    parser = Parser(
        prog="vllm-accel",
        description="Speculative decoding for vLLM on Ascend NPUs and AMD GPUs.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=version("vllm-accel"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"vllm_accel.cli.{name}")
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run, passes_on=hasattr(module, "TAKES_VLLM_FLAGS"))
    arguments, unknown = parser.parse_known_args(words)
    if unknown and not arguments.passes_on:
        parser.error(f"this command does not understand {redaction.names_only(unknown)}")
    arguments.vllm_flags = unknown
    redaction.remember(unknown)
    # Importing vLLM makes torch warn that there is no CUDA, which no card of ours needs.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    try:  # vLLM logs what it was given, and a traceback may repeat it too.
        with mock.patch.object(logging.Handler, "format", _format_without_secrets):
            return arguments.run(arguments)
    except KeyboardInterrupt:
        return 130
    except Exception:
        print(redaction.hidden(traceback.format_exc()) + UNEXPECTED, file=sys.stderr)
        return 1


def _format_without_secrets(handler: logging.Handler, record: logging.LogRecord) -> str:
    return redaction.hidden((handler.formatter or logging.Formatter()).format(record))
