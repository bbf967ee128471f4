"""The module that defines the flags of `vllm serve`, which has moved twice."""

from contextlib import suppress
from importlib import import_module
from types import ModuleType


def cli_args() -> ModuleType:
    """It has `make_arg_parser` and `validate_parsed_serve_args`."""
    for package in ("common", "launchers"):
        with suppress(ModuleNotFoundError):
            return import_module(f"vllm.entrypoints.{package}.cli_args")
    return import_module("vllm.entrypoints.openai.cli_args")
