"""The parser of `vllm serve`, whose module has moved twice."""

import sys
from argparse import Action, ArgumentError, ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from functools import cache
from types import ModuleType
from typing import Any, NoReturn


def build(refuse: Callable[[Action | None, Sequence[str]], NoReturn]) -> ArgumentParser:
    """Build the parser of `vllm`, with `serve` as its only command.

    In place of an error message, `refuse` gets the flag at fault, or else the unknown words.
    """
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    class Parser(FlexibleArgumentParser):
        def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
            self.words = args
            namespace, unknown = super().parse_known_args(args, namespace)
            return refuse(None, unknown) if unknown else (namespace, unknown)

        def error(self, message: str) -> NoReturn:
            error, actions = sys.exc_info()[1], self._option_string_actions
            name = error.argument_name if isinstance(error, ArgumentError) else None
            unknown = [word for word in self.words if word.partition("=")[0] not in actions]
            refuse(actions.get((name or "").split("/")[0]), unknown)

    parser = Parser(prog="vllm")
    _cli_args().make_arg_parser(parser.add_subparsers(dest="subparser").add_parser("serve"))
    return parser


def validate(arguments: Namespace) -> None:
    _cli_args().validate_parsed_serve_args(arguments)


def load_config_file(file: str) -> list[str]:
    """List the flags that a --config file stands for."""
    return _plain_parser().load_config_file(file)


@cache
def _plain_parser() -> Any:
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return _cli_args().make_arg_parser(FlexibleArgumentParser())


def _cli_args() -> ModuleType:
    try:
        from vllm.entrypoints.common import cli_args as module
    except ImportError:
        try:
            from vllm.entrypoints.launchers import cli_args as module
        except ImportError:
            from vllm.entrypoints.openai import cli_args as module
    return module
