"""Find the layers that a draft was trained on, and a block draft's layout, by measuring."""

import argparse
import json
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_accel import settings
from vllm_accel.cli import measuring

if TYPE_CHECKING:
    from vllm_accel.tools.calibrate.session import Calibration

TAKES_VLLM_FLAGS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    measuring.add_arguments(parser)
    parser.add_argument("--draft", required=True, help="its draft: a folder or a hub name")
    parser.add_argument(
        "--output", type=Path, metavar="DIR", help="write a copy of the draft with the right ids"
    )


def run(arguments: argparse.Namespace) -> int:
    if not find_spec("vllm"):
        return measuring.fail("vLLM is not installed. `vllm-accel doctor` says what to install.", 1)
    from vllm_accel.causes import first_line
    from vllm_accel.methods import EAGLE3
    from vllm_accel.tools.prompt_files import PromptFileError
    from vllm_accel.tools.serve_command import UsageError

    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    try:
        with _stdout_to_stderr():
            found = _measure(arguments)
    except (UsageError, PromptFileError) as error:
        return measuring.fail(error, 2)
    except Exception as error:  # vLLM has errors of every class for a model that it cannot load.
        if os.environ["VLLM_LOGGING_LEVEL"].upper() == "DEBUG":
            raise
        return measuring.fail(first_line(error), 1)

    fits = found.winner.acceptance >= EAGLE3.collapsed_below
    if arguments.json:
        print(json.dumps(_as_json(found), indent=2))
    else:
        _print(found, fits)
    if not fits:
        cause = "No choice of layers makes this draft work: it was probably made for another model."
        return measuring.fail(cause, 1)
    return _write(arguments, found) if arguments.output else 0


def _measure(arguments: argparse.Namespace) -> "Calibration":
    from vllm_accel.tools.calibrate import corrected
    from vllm_accel.tools.calibrate.session import calibrate

    prompts = measuring.prompts(arguments)
    if arguments.output:
        corrected.expect_room(arguments.output, arguments.draft)
    with measuring.progress_bar(counted=False) as show:
        return calibrate(arguments.target, arguments.draft, arguments.vllm_flags, prompts, show)


def _write(arguments: argparse.Namespace, found: "Calibration") -> int:
    from vllm_accel.methods import aux_layers
    from vllm_accel.tools.calibrate import corrected

    try:
        corrected.write(found.source, found.corrected_config, arguments.output)
    except OSError as error:
        return measuring.fail(f"{arguments.output} cannot be written: {error}", 1)
    print(f"Wrote the corrected draft to {arguments.output}", file=sys.stderr)
    ids = found.winner.aux_layers
    usual = found.layout or len(ids) == len(aux_layers.default_ids(found.depth))
    if not (usual and aux_layers.plain(ids, found.depth)):
        print(
            "Without vllm-accel, some releases of vLLM cannot give these layers.", file=sys.stderr
        )
    return 0


def _as_json(found: "Calibration") -> dict[str, Any]:
    candidates = [asdict(each) for each in found.candidates]
    for each in candidates:
        if not math.isfinite(each["cross_entropy"]):
            each["cross_entropy"] = None  # JSON has no infinity.
    return {
        "aux_layers": found.winner.aux_layers,
        "layout": found.layout,
        "tokens": found.tokens,
        "candidates": candidates,
    }


def _print(found: "Calibration", fits: bool) -> None:
    console, winner = measuring.console(), found.winner
    rows = [
        (
            _listed(each.aux_layers),
            each.origin,
            f"{each.cross_entropy:.3f}",
            f"{each.acceptance:.1%} +/- {each.acceptance_margin:.1%}",
        )
        for each in found.candidates
    ]
    headings = "Layers", "From", "Cross-entropy", "First token accepted"
    console.print(measuring.table(headings, rows, words=2))
    lines = [f"On {found.tokens:,} tokens of {found.texts} answers; the margins are for 95%.", ""]
    rivals = [each for each in found.candidates if each.tied_with_best and each != winner]
    if fits and rivals:
        others = " or ".join(_listed(each.aux_layers) for each in rivals)
        lines.append(
            f"The data cannot tell {_listed(winner.aux_layers)} from {others}. "
            "More prompts (--prompts) may."
        )
    if fits and winner.aux_layers == found.served:
        lines.append(f"The draft takes layers {_listed(found.served)}, as it gets today.")
    elif fits:
        lines += [
            f"The draft takes layers {_listed(winner.aux_layers)}, "
            f"but today it gets {_listed(found.served)}.",
            f"Serve it with {settings.AUX_LAYERS.name}={_listed(winner.aux_layers)}, "
            "or serve the copy that --output writes.",
        ]
    if fits and found.layout == found.served_layout and found.layout:
        lines.append(f"Its layout is {found.layout}, as it runs today.")
    elif fits and found.layout:
        lines.append(
            f"Its layout is {found.layout}, but today it runs {found.served_layout}. "
            "Serve the copy that --output writes."
        )
    console.print("\n".join(lines), soft_wrap=True)


def _listed(ids: tuple[int, ...]) -> str:
    return ",".join(map(str, ids))


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """At the level of the descriptor: vLLM, its workers and gloo all print there."""
    sys.stdout.flush()
    results = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(results, 1)
        os.close(results)
