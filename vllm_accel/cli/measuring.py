"""What the commands that examine or measure share on the command line."""

import argparse
import json
import os
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path

from rich.console import Console
from rich.table import Table

from vllm_accel.findings import Refused
from vllm_accel.tools import processes, workload
from vllm_accel.tools.processes import ProcessFailure, Result
from vllm_accel.tools.prompt_files import PromptFileError, read_prompts
from vllm_accel.tools.prompts import Prompt
from vllm_accel.tools.redaction import hidden
from vllm_accel.tools.serve_command import UsageError

FEWEST_PROMPTS, MOST_PROMPTS = 8, 64
LARGEST_NUMBER = 10_000_000
Run = Callable[[argparse.Namespace], int]


def needs_vllm(run: Run) -> Run:
    """Make a command check that vLLM is installed, and turn its errors into exit statuses."""

    def checked(arguments: argparse.Namespace) -> int:
        if not find_spec("vllm"):
            return fail("vLLM is not installed. `vllm-accel doctor` says what to install.", 1)
        try:
            return run(arguments)
        except (UsageError, PromptFileError, Refused, ProcessFailure) as error:
            return fail(error, 1 if isinstance(error, ProcessFailure) else 2)

    return checked


def add_common_arguments(parser: argparse.ArgumentParser, with_prompts: bool = False) -> None:
    parser.epilog = "Any other flag goes to vLLM, as in `vllm serve`."
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    if with_prompts:
        parser.usage = "%(prog)s TARGET [--draft DRAFT] [options] [flags of `vllm serve`]"
        forms = f"a .txt, .json, .jsonl, .csv, .tsv or .yaml file. Up to {MOST_PROMPTS} are used"
        parser.add_argument("--prompts", metavar="FILE", help=f"your own prompts, in {forms}")


def prompts(file: str | None) -> tuple[Prompt, ...]:
    if file is None:
        return workload.BUILT_IN
    # A repeat would pass for more evidence.
    own = tuple(dict.fromkeys(read_prompts(file, 16 * MOST_PROMPTS)))
    if len(own) < FEWEST_PROMPTS:
        print(f"Adding built-in prompts, since {FEWEST_PROMPTS} are needed.", file=sys.stderr)
        return (own + workload.BUILT_IN)[:FEWEST_PROMPTS]
    return own[:MOST_PROMPTS]


def number(text: str) -> int:
    if not (text.strip().isdecimal() and len(text) < 20 and 0 < int(text) <= LARGEST_NUMBER):
        raise argparse.ArgumentTypeError(f"it takes a number from 1 to {LARGEST_NUMBER:,}")
    return int(text)


def fail(error: object, status: int) -> int:
    print(f"vllm-accel: {hidden(str(error))}", file=sys.stderr)
    return status


def in_a_process(job: Callable[..., Result], callback: Callable[[str], None], **env: str) -> Result:
    """Run an engine's work apart, and keep its log only if it fails."""
    log, failed = Path(tempfile.gettempdir(), f"vllm-accel-{uuid.uuid4().hex[:12]}.log"), False
    try:
        return processes.call(job, variables=env, log=log, callback=callback)
    except ProcessFailure as failure:
        failed = True
        if os.environ.get("VLLM_LOGGING_LEVEL", "").upper() == "DEBUG":
            print(log.read_text("utf-8"), file=sys.stderr)
        raise ProcessFailure(f"The run failed: {failure}\nvLLM's log is in {log}") from None
    finally:
        if not failed:
            log.unlink(missing_ok=True)


def print_json(report: object) -> None:
    """Print strict JSON, which has no infinity. The report may hold dataclasses."""
    from pydantic_core import to_jsonable_python

    print(json.dumps(to_jsonable_python(report, inf_nan_mode="null"), indent=2))


def console() -> Console:
    """Make a console for other people's text, such as names and errors, which is never markup."""
    return Console(markup=False, emoji=False, highlight=False)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], words: int) -> Table:
    """Lay out a table whose first `words` columns are text, and the rest numbers."""
    result = Table(box=None, pad_edge=False)
    for place, heading in enumerate(headings):
        result.add_column(heading, overflow="fold", justify="left" if place < words else "right")
    for row in rows:
        result.add_row(*map(hidden, row))
    return result


def break_even(points: Iterable[tuple[int, float]]) -> str:
    lengths = ", ".join(f"{length:.2f} at concurrency {load}" for load, length in points)
    return f"Speculation pays from an acceptance length of {lengths}."
