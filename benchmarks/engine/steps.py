"""Step times of the whole engine with each attention backend, plain and with Eagle3.

    python -m benchmarks.engine.steps [--backends NAME ...] [vLLM's flags]

The weights are random, in the shape of Llama-3.1-8B, so nothing is downloaded. A step verifies all
its draft tokens however many are accepted. It runs on ROCm, and on NVIDIA as a proxy.
"""

import argparse
import json
import random
import statistics
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from vllm_accel import settings
from vllm_accel.platforms import own_backends
from vllm_accel.tools import engines, processes, serve_command
from vllm_accel.tools.tune import trial

DRAFT_TOKENS, STEPS, ROOM = 3, 32, 2048
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
}
EAGLE3 = {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1}
SHRUNK = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 6, "vocab_size": 512}
BACKENDS = {
    "rocm": [
        "ROCM_ATTN",
        "TRITON_ATTN",
        "ROCM_AITER_FA",
        "ROCM_AITER_UNIFIED_ATTN",
        "ACCEL_VERIFY",
    ],
    "cuda": ["FLASH_ATTN", "TRITON_ATTN", "ACCEL_VERIFY"],
    "cpu": ["HOST_ATTN"],
}
_VARIABLES = settings.ATTENTION_BACKEND.name, settings.DRAFT_ATTENTION_BACKEND.name
Load = tuple[int, int]
"""The requests, and the context of each."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--backends", nargs="+", help="the first is the others' baseline")
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 8, 48])
    parser.add_argument("--context", nargs="+", type=int, default=[1024, 8192, 32768])
    parser.add_argument("--shrink", action="store_true", help="a tiny model, to rehearse")
    arguments, flags = parser.parse_known_args(argv)
    loads = list(product(arguments.batch, arguments.context))

    with TemporaryDirectory() as folder:
        root, log = Path(folder), Path(folder, "log")
        _write_configs(root, arguments.shrink)
        kind, device = processes.call(_device, variables={}, log=log, timeout=600)
        print(f"Milliseconds a step on {device}, and the speed against the first backend.\n")
        print(f"| Backend | K | {' | '.join(f'{n} x {context:,}' for n, context in loads)} |")
        print("| --- " * (len(loads) + 2) + "|")
        first: dict[int, dict[Load, float]] = {}
        for length, name in product((0, DRAFT_TOKENS), arguments.backends or BACKENDS[kind]):
            chosen = {} if kind == "cuda" else dict.fromkeys(_VARIABLES, name)
            job = _time, root, name if kind == "cuda" else None, length, loads, flags
            try:
                times = processes.call(*job, variables=chosen, log=log, timeout=3600)
            except processes.ProcessFailure as failure:
                print(f"| {name} | {length} | failed: {failure} |", flush=True)
                continue
            cells = (_cell(times, first.setdefault(length, times), load) for load in loads)
            print(f"| {name} | {length} | {' | '.join(cells)} |", flush=True)
    return 0 if first else 1


def _cell(times: dict[Load, float], first: dict[Load, float], load: Load) -> str:
    if load not in times:
        return "does not fit"
    ratio = f" ({first[load] / times[load]:.2f}x)" if load in first else ""
    return f"{times[load] * 1000:.2f}{ratio}"


def _write_configs(root: Path, shrink: bool) -> None:
    few_heads = {"num_attention_heads": 4, "num_key_value_heads": 1}
    target = LLAMA_8B | SHRUNK | few_heads if shrink else LLAMA_8B
    draft = target | EAGLE3 | {"draft_vocab_size": 256 if shrink else 32000}
    for name, config in (("target", target), ("draft", draft)):
        (root / name).mkdir()
        (root / name / "config.json").write_text(json.dumps(config))


def _device() -> tuple[str, str]:
    from vllm.platforms import current_platform

    kind = "rocm" if current_platform.is_rocm() else current_platform.device_type
    return kind, current_platform.get_device_name()


def _time(
    root: Path, on_nvidia: str | None, length: int, loads: list[Load], flags: Sequence[str]
) -> dict[Load, float]:
    """On NVIDIA the platform is vLLM's own, so its flags name the backend."""
    from vllm import EngineArgs
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    room = max(context for _, context in loads) + ROOM
    words = [f"--max-model-len={room}", f"--max-num-seqs={max(n for n, _ in loads)}"]
    words += ["--load-format=dummy", "--skip-tokenizer-init", "--disable-log-stats"]
    drafting = {"method": "eagle3", "model": str(root / "draft"), "num_speculative_tokens": length}
    if on_nvidia in own_backends.TRITON:
        register_backend(AttentionBackendEnum.CUSTOM, own_backends.TRITON[on_nvidia])
        on_nvidia = AttentionBackendEnum.CUSTOM.name
    if on_nvidia:
        words.append(f"--attention-backend={on_nvidia}")
        drafting["attention_backend"] = on_nvidia
    arguments = EngineArgs.from_cli_args(
        serve_command.parse(str(root / "target"), [*words, *flags])
    )
    arguments.speculative_config = drafting if length else None
    engine, seeded, times = engines.start(arguments), random.Random(0), {}
    cache, tokens = engine.vllm_config.cache_config, range(engine.model_config.get_vocab_size())
    for requests, context in loads:
        if requests * (context + ROOM // 2) <= cache.num_gpu_blocks * cache.block_size:
            # Each its own text: a shared prefix would be read from the card's caches.
            prompts = [seeded.choices(tokens, k=context) for _ in range(requests)]
            if taken := trial.steps(engine, prompts, STEPS):
                times[requests, context] = statistics.median(taken)
    return times


if __name__ == "__main__":
    raise SystemExit(main())
