"""Stream a small real model's answer with and without Eagle3, and compare the speeds."""

import argparse
import json
import os
import sys
import tempfile
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vllm_accel import settings
from vllm_accel.causes import first_line
from vllm_accel.cli.measuring import fail, progress_bar
from vllm_accel.tools import demo
from vllm_accel.tools.demo.engine import MAX_MODEL_LEN, Engine, Tally
from vllm_accel.tools.processes import ProcessFailure, Remote
from vllm_accel.tools.prompts import Prompt
from vllm_accel.tools.serve_command import UsageError

TAKES_VLLM_FLAGS = True

PROMPT = "How can I get better at writing clear emails? Give me some tips."
EDIT = Prompt(
    "Rewrite this notice so that the pool closes on Friday instead of Monday.\n\n"
    "The swimming pool will be closed on Monday for its yearly cleaning. The gym, the sauna and "
    "the cafe stay open at their usual hours. Members who have booked a lesson for that day will "
    "get a new time by email. We are sorry for the trouble, and we thank you for your patience."
)
# The first steps record graphs or compile kernels.
WARM_UP = Prompt("Say what a compiler is."), 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Any other flag goes to vLLM, as in `vllm serve`."
    parser.add_argument("--prompt", help="what to ask the model")
    parser.add_argument(
        "--max-tokens", type=int, default=200, help="the longest answer (default: %(default)s)"
    )
    parser.add_argument("--ngram", action="store_true", help="also answer with ngram speculation")
    parser.add_argument(
        "--edit", action="store_true", help="edit a given text, and also answer with lookup"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.max_tokens < MAX_MODEL_LEN:
        return fail(f"--max-tokens must be from 1 to {MAX_MODEL_LEN - 1}.", 2)
    if not find_spec("vllm"):
        return fail("vLLM is not installed. `vllm-accel doctor` says what to install.", 1)
    try:
        _download()
    except Exception as error:  # The hub's client has raised other types in each major release.
        way_out = "Check the network, or name a mirror in HF_ENDPOINT."
        return fail(f"{demo.TARGET} did not download ({first_line(error)}). {way_out}", 1)

    with tempfile.NamedTemporaryFile(
        prefix="vllm-accel-demo-", suffix=".log", delete=False
    ) as file:
        log = Path(file.name)
    arguments.prompt = arguments.prompt or (EDIT.text if arguments.edit else PROMPT)
    others = {}
    try:
        _, plain_text, plain = _answer(arguments, "Without a draft", 0, log)
        device, text, eagle3 = _answer(arguments, "With Eagle3", demo.SPECULATIVE_TOKENS, log)
        if arguments.ngram:
            others["ngram"] = _answer(arguments, "With ngram", demo.SPECULATIVE_TOKENS, log, True)
        if arguments.edit:
            title, on = "With Eagle3 and lookup", {settings.DRAFT_LOOKUP.name: "on"}
            others["lookup"] = _answer(arguments, title, demo.LOOKUP_TOKENS, log, variables=on)
    except UsageError as error:
        log.unlink()
        return fail(error, 2)
    except ProcessFailure as error:
        return fail(f"The engine failed: {error}. Its log is in {log}.", 1)
    log.unlink()

    result = {
        "device": device,
        "plain": {"text": plain_text, "tokens_per_second": plain.tokens_per_second},
        "eagle3": {"text": text, "tokens_per_second": eagle3.tokens_per_second},
        "speed_up": eagle3.tokens_per_second / plain.tokens_per_second,
        "acceptance_by_position": eagle3.acceptance(demo.SPECULATIVE_TOKENS),
    }
    for name, (_, answer, tally) in others.items():
        length = demo.LOOKUP_TOKENS if name == "lookup" else demo.SPECULATIVE_TOKENS
        result[name] = {
            "text": answer,
            "tokens_per_second": tally.tokens_per_second,
            "speed_up": tally.tokens_per_second / plain.tokens_per_second,
            "acceptance_by_position": tally.acceptance(length),
        }
    print(json.dumps(result, indent=2) if arguments.json else _summary(result))
    return 0


def _download() -> None:
    """Here, where the hub's progress bars can be seen."""
    from huggingface_hub import snapshot_download

    if os.environ.get("VLLM_USE_MODELSCOPE", "").lower() != "true":  # vLLM fetches from there.
        print(f"Fetching {demo.TARGET} (270 MB, once)", file=sys.stderr)
        snapshot_download(demo.TARGET, allow_patterns=["*.json", "*.txt", "*.safetensors"])


def _answer(
    arguments: argparse.Namespace,
    title: str,
    speculative_tokens: int,
    log: Path,
    ngram: bool = False,
    variables: dict[str, str] | None = None,
) -> tuple[str, str, Tally]:
    out, text = sys.stderr if arguments.json else sys.stdout, ""
    with ExitStack() as stack:
        with progress_bar(counted=False) as show:
            show(f"Loading the model {title[0].lower()}{title[1:]}")
            engine = stack.enter_context(
                Remote(
                    log,
                    Engine,
                    speculative_tokens,
                    arguments.vllm_flags,
                    ngram,
                    variables=variables,
                )
            )
            (device,) = engine.stream("device")
            list(engine.stream("chat", *WARM_UP))
        print(f"\n{title}\n{'-' * len(title)}", file=out)
        for item in engine.stream("chat", Prompt(arguments.prompt), arguments.max_tokens):
            if isinstance(item, str):
                text += item
                print(item, end="", file=out, flush=True)
        print("\n", file=out, flush=True)
    return device, text, item


def _summary(result: dict[str, Any]) -> str:
    plain, eagle3, shares = result["plain"], result["eagle3"], result["acceptance_by_position"]
    others = {name: result[name] for name in ("ngram", "lookup") if name in result}
    same = len({each["text"] for each in (plain, eagle3, *others.values())}) == 1
    rows = {
        "Device": result["device"],
        "Without a draft": f"{plain['tokens_per_second']:.1f} tokens/s",
        "With Eagle3": f"{eagle3['tokens_per_second']:.1f} tokens/s",
        "Speed-up": f"{result['speed_up']:.2f}x",
        **{f"Draft token {n}": f"{share:.0%} accepted" for n, share in enumerate(shares, 1)},
    }
    for name, other in others.items():
        rows[f"With {name}"] = (
            f"{other['tokens_per_second']:.1f} tokens/s, {other['speed_up']:.2f}x, "
            f"{other['acceptance_by_position'][0]:.0%} of first tokens accepted"
        )
    rows["Answers"] = "identical" if same else "different"
    return "\n".join(f"{name:<17}{value}" for name, value in rows.items())
