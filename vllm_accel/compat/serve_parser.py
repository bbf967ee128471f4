"""The module that defines the flags of `vllm serve`, which has moved twice."""

from types import ModuleType


def cli_args() -> ModuleType:
    """It has `make_arg_parser` and `validate_parsed_serve_args`."""
    # As statements, which `doctor` can follow.
    try:
        from vllm.entrypoints.common import cli_args as module
    except ImportError:
        try:
            from vllm.entrypoints.launchers import cli_args as module
        except ImportError:
            from vllm.entrypoints.openai import cli_args as module
    return module
