"""Parses the command line and hands over to one subcommand."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from importlib.metadata import version

from vllm_accel.tools import redaction

# Each names a module here with `add_arguments(parser)` and `run(arguments) -> exit status`.
# They import torch and vLLM only inside `run`, so that --help answers at once.
# One that sets TAKES_VLLM_FLAGS gets the flags that it does not know in `arguments.vllm_flags`.
COMMANDS = ("demo", "doctor", "check", "calibrate", "tune", "results", "selftest")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-accel",
        description="Speculative decoding, Eagle3 above all, for vLLM on Ascend NPUs and AMD ROCm.",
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
    redaction.remember(sys.argv[1:] if argv is None else argv)
    arguments, unknown = parser.parse_known_args(argv)
    if unknown and not arguments.passes_on:
        parser.error(f"unrecognized arguments: {redaction.for_a_shell({}, unknown)}")
    arguments.vllm_flags = unknown
    try:
        return arguments.run(arguments)
    except KeyboardInterrupt:
        return 130
