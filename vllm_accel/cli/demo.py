"""Stream a small real model's answer with and without Eagle3, and compare the speeds."""

import argparse
import os
import sys
from functools import partial

from vllm_accel import settings
from vllm_accel.causes import first_line
from vllm_accel.cli import measuring
from vllm_accel.compat.configs import Fields
from vllm_accel.tools import demo

TAKES_VLLM_FLAGS = True
QUESTION = "How can I get better at writing clear emails? Give me some tips."
EDIT = (
    "Rewrite this notice so that the pool closes on Friday instead of Monday.\n\n"
    "The swimming pool will be closed on Monday for its yearly cleaning. The gym, the sauna and "
    "the cafe stay open at their usual hours. Members who have booked a lesson for that day will "
    "get a new time by email. We are sorry for the trouble, and we thank you for your patience."
)
# By the key in --json: the title, the method, the speculative tokens and the variables.
RUNS: dict[str, tuple[str, str, int, dict[str, str]]] = {
    "plain": ("Without a draft", "", 0, {}),
    "eagle3": ("With Eagle3", "eagle3", demo.SPECULATIVE_TOKENS, {}),
    "ngram": ("With ngram", "ngram", demo.SPECULATIVE_TOKENS, {}),
    "lookup": ("With lookup", "eagle3", demo.LOOKUP_TOKENS, {settings.DRAFT_LOOKUP.name: "on"}),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    measuring.add_common_arguments(parser)
    parser.add_argument("--prompt", help="what to ask the model")
    parser.add_argument("--max-tokens", type=int, default=200, help="of an answer (default: 200)")
    parser.add_argument("--ngram", action="store_true", help="also answer with ngram speculation")
    parser.add_argument("--edit", action="store_true", help="edit a text, and also try lookup")


@measuring.needs_vllm
def run(arguments: argparse.Namespace) -> int:
    from huggingface_hub import snapshot_download

    if not 0 < (most := arguments.max_tokens) < demo.MAX_MODEL_LEN:
        return measuring.fail(f"--max-tokens must be from 1 to {demo.MAX_MODEL_LEN - 1}.", 2)
    try:  # Here, where the hub's progress bars can be seen.
        if os.environ.get("VLLM_USE_MODELSCOPE", "").lower() != "true":  # vLLM fetches from there.
            print(f"Fetching {demo.TARGET} (270 MB, once)", file=sys.stderr)
            snapshot_download(demo.TARGET, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    except Exception as error:  # The hub's client has raised other types in each major release.
        way_out = "Check the network, or name a mirror in HF_ENDPOINT."
        return measuring.fail(f"{demo.TARGET} did not download ({first_line(error)}). {way_out}", 1)

    question = arguments.prompt or (EDIT if arguments.edit else QUESTION)
    show = partial(print, end="", file=sys.stderr if arguments.json else sys.stdout, flush=True)
    runs: dict[str, Fields] = {}
    for name in ["plain", "eagle3", *["ngram"] * arguments.ngram, *["lookup"] * arguments.edit]:
        title, method, length, variables = RUNS[name]
        print("Loading the model...", file=sys.stderr)
        show(f"\n{title}\n{'-' * len(title)}\n")
        job = partial(demo.answer, method, length, arguments.vllm_flags, question, most)
        figures = runs[name] = measuring.in_a_process(job, show, **variables)
        figures["speed_up"] = figures["tokens_per_second"] / runs["plain"]["tokens_per_second"]
        show("\n\n")
    if arguments.json:
        headline = "device", "speed_up", "acceptance_by_position"
        measuring.print_json({key: runs["eagle3"][key] for key in headline} | runs)
    else:
        _print_summary(runs)
    return 0


def _print_summary(runs: dict[str, Fields]) -> None:
    print(f"Device           {runs['plain']['device']}")
    for name, figures in runs.items():
        shares = ", ".join(f"{share:.0%}" for share in figures["acceptance_by_position"])
        gain = f", {figures['speed_up']:.2f}x; draft tokens accepted, by position: {shares}"
        print(f"{RUNS[name][0]:<17}{figures['tokens_per_second']:.1f} tokens/s{shares and gain}")
    same = len({figures["text"] for figures in runs.values()}) == 1
    print(f"Answers          {'identical' if same else 'different, which rounding can cause'}")
    print(
        "These draft lengths suit one request at a time. For a server, whose load changes, set "
        f"{settings.DRAFT_LENGTH.name}=auto."
    )
