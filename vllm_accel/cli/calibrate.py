"""Find the layers that a draft was trained on, and a block draft's layout, by measuring."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_accel import settings
from vllm_accel.cli import measuring
from vllm_accel.tools import processes, serve_command

if TYPE_CHECKING:
    from vllm_accel.tools.calibrate.session import Calibration

TAKES_VLLM_FLAGS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    measuring.add_common_arguments(parser, with_prompts=True)
    parser.add_argument("--draft", required=True, help="the draft: a folder or a hub name")
    parser.add_argument("--output", type=Path, metavar="DIR", help="for a corrected copy of it")


@measuring.needs_vllm
def run(arguments: argparse.Namespace) -> int:
    from vllm_accel.methods import EAGLE3
    from vllm_accel.tools.calibrate import corrected, session

    prompts, server = measuring.prompts(arguments.prompts), serve_command.read(arguments.vllm_flags)
    if arguments.output:
        corrected.expect_room(arguments.output, arguments.draft)
    job = partial(session.calibrate, str(server.target), arguments.draft, server.flags, prompts)
    result = measuring.in_a_process(job, processes.announce)
    fits = result.winner.acceptance >= EAGLE3.collapsed_below
    if arguments.json:
        report = {name: getattr(result, name) for name in ("layout", "tokens", "candidates")}
        measuring.print_json({"aux_layers": result.winner.aux_layers} | report)
    else:
        _print_table(result)
        print("\n".join(_advice(result)) if fits else "")
    if not fits:
        cause = "No choice of layers makes this draft work: it was probably made for another model."
        return measuring.fail(cause, 1)
    if arguments.output:
        try:
            corrected.write(result.source, result.corrected_config, arguments.output)
        except OSError as error:
            return measuring.fail(f"{arguments.output} cannot be written: {error}", 1)
        processes.announce(f"Wrote the corrected draft to {arguments.output}")
        if result.needs_plugin:
            processes.announce("Serve it with vllm-accel: vLLM alone may not give these layers.")
    return 0


def _print_table(result: "Calibration") -> None:
    rows = []
    for row in result.candidates:
        accepted = f"{row.acceptance:.1%} +/- {row.acceptance_margin:.1%}"
        rows.append((_listed(row.aux_layers), row.origin, f"{row.cross_entropy:.3f}", accepted))
    headings = "Layers", "From", "Cross-entropy", "First token accepted"
    measuring.console().print(measuring.table(headings, rows, words=2))
    print(f"Measured on {result.tokens:,} tokens of {result.texts} answers, with 95% margins.\n")


def _advice(result: "Calibration") -> Iterator[str]:
    best, served = _listed(result.winner.aux_layers), _listed(result.served)
    tied = [_listed(row.aux_layers) for row in result.candidates if row.tied_with_best]
    if rivals := " or ".join(layers for layers in tied if layers != best):
        yield f"The data cannot tell {best} from {rivals}. More prompts (--prompts) may."
    if best == served:
        yield f"The draft takes layers {best}, and a server gives it those already."
    else:
        yield f"The draft takes layers {best}, but a server now gives it {served}."
        variable = f"{settings.AUX_LAYERS.name}={best}"
        yield f"Serve it with {variable}, or serve the copy that --output writes."
    if result.layout != result.served_layout:
        yield f"Its layout is {result.layout}, but a server now runs it as {result.served_layout}."
        yield "Serve the copy that --output writes."
    elif result.layout:
        yield f"Its layout is {result.layout}, and a server runs it so already."


def _listed(ids: tuple[int, ...]) -> str:
    return ",".join(map(str, ids))
