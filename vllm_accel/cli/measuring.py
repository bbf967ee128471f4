"""What the commands that examine or measure share on the command line."""

import argparse
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

from vllm_accel.tools.redaction import hidden

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

    from vllm_accel.tools.prompts import Prompt

FEWEST_PROMPTS, MOST_PROMPTS = 8, 64
LARGEST_NUMBER = 10_000_000


class Show(Protocol):
    def __call__(self, doing: str, done: int = 0, total: int | None = None) -> None: ...


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Any other flag goes to vLLM, as in `vllm serve`."
    parser.add_argument("target", metavar="TARGET", help="the model: a folder or a hub name")
    parser.add_argument(
        "--prompts",
        metavar="FILE",
        help=f"text lines, JSON, ShareGPT, CSV, TSV or YAML, of which the first {MOST_PROMPTS} "
        "are used (default: built-in prompts)",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def prompts(arguments: argparse.Namespace) -> tuple["Prompt", ...]:
    """Raises PromptFileError."""
    from vllm_accel.tools.prompt_files import read_prompts
    from vllm_accel.tools.workload import BUILT_IN

    if arguments.prompts is None:
        return BUILT_IN
    # A repeat would pass for more evidence.
    own = tuple(dict.fromkeys(read_prompts(arguments.prompts, 16 * MOST_PROMPTS)))
    if len(own) < FEWEST_PROMPTS:
        print(f"Adding built-in prompts, since {FEWEST_PROMPTS} are needed.", file=sys.stderr)
        return (own + BUILT_IN)[:FEWEST_PROMPTS]
    return own[:MOST_PROMPTS]


def number(text: str) -> int:
    if not (text.strip().isdecimal() and len(text) < 20 and 0 < int(text) <= LARGEST_NUMBER):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to {LARGEST_NUMBER:,}")
    return int(text)


def fail(error: object, status: int) -> int:
    print(f"vllm-accel: {hidden(str(error))}", file=sys.stderr)
    return status


@contextmanager
def progress_bar(counted: bool) -> Iterator[Show]:
    """On stderr. Where that is no terminal, a line for each counted step or new kind of step."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True, markup=False, highlight=False)
    columns = [progress.BarColumn(20), progress.TimeElapsedColumn()]
    columns += [progress.MofNCompleteColumn()] if counted else []
    words = progress.TextColumn("{task.description}", markup=False)
    live = console.is_terminal
    bar = progress.Progress(
        *columns, words, console=console, transient=True, disable=not live, redirect_stdout=False
    )
    with bar:
        task, last = bar.add_task("", total=None), ""

        def show(doing: str, done: int = 0, total: int | None = None) -> None:
            nonlocal last
            bar.update(task, description=doing, completed=done, total=total)
            line = f"[{done}/{total}] {doing}" if total else doing.partition(":")[0]
            if not live and line != last:
                print(line, file=sys.stderr, flush=True)
            last = line

        yield show


def console() -> "Console":
    """Names and error messages are other people's text, and never markup."""
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], words: int) -> "Table":
    """The first `words` columns are text, and the rest numbers."""
    from rich.table import Column, Table

    columns = (
        Column(heading, overflow="fold", justify="left" if place < words else "right")
        for place, heading in enumerate(headings)
    )
    result = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        result.add_row(*row)
    return result
