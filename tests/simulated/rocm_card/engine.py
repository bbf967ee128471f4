"""vLLM's real engine, ROCm platform, GPU worker and model runners, on a simulated MI300X."""

import traceback
from dataclasses import dataclass, field
from functools import cache

import wrapt

from tests.simulated.machine import SimulatedMachine
from tests.simulated.rocm import AMD, NO_DEVICES, PINNED_AITER, install
from tests.support import engines
from tests.support.cache import built_once

FORKED_RANKS = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
FULL_GRAPHS = {
    "enforce_eager": False,
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
}
SMALL = {"dtype": "float16", "enforce_eager": True, "max_num_seqs": 2, "max_num_batched_tokens": 16}


@dataclass
class Served:
    error: str | None = None
    platform: str | None = None
    runner: int | None = None
    """1 or 2: which of vLLM's GPU model runners."""
    backends: tuple = ()
    """The class names of the target's and the draft's, as the runner holds them."""
    groups: int = 0
    """How many KV cache groups there are."""
    shared: bool = False
    """Whether the draft's layer has its cache in a tensor that a layer of the target uses too."""
    answers: list | None = None
    proposals: dict = field(default_factory=dict)
    """By the prompt's index and the length of the answer so far."""


def serve(target, speculative_config=None, args=None, env=None, stock=False, before=None):
    """Start an engine and answer the target's prompts. `before` is called first, in its process."""
    return _machine(stock).run(_serve, target, speculative_config, args or {}, before, env=env)


def on_card(function, *args, env=None, **kwargs):
    """Call a function that starts an engine of its own."""
    return _machine(False).run(_call, function, args, kwargs, env=env)


@cache
def _machine(stock):
    metadata = built_once(
        "aiter", PINNED_AITER, lambda to: install(to, "amd-aiter", PINNED_AITER, {})
    )
    env = {"SIMULATED_ROCM_ARCH": "gfx942", "TRITON_INTERPRET": "1", **NO_DEVICES}
    env["TORCHDYNAMO_DISABLE"] = "1"  # Even an eager engine compiles a few functions for the card.
    if stock:
        env["VLLM_PLUGINS"] = ""
    return SimulatedMachine(
        [AMD, AMD / "image", metadata], env, ["tests.simulated.rocm_card.preload"]
    )


def _prepared_card():
    from vllm._aiter_ops import rocm_aiter_ops

    from tests.simulated.rocm_card import interpreter
    from tests.simulated.rocm_card.device import OnTheCard

    rocm_aiter_ops.refresh_env_variables()
    interpreter.prepare()
    return OnTheCard()


def _call(function, args, kwargs):
    with _prepared_card():
        return function(*args, **kwargs)


def _serve(target, speculative_config, args, before):
    from vllm.platforms import current_platform

    card = _prepared_card()
    if before:
        before()
    served = Served(platform=type(current_platform).__module__)
    try:
        with card:
            llm = engines.start(target, speculative_config, **SMALL | args)
            core = llm.llm_engine.engine_core.engine_core
            runner = core.model_executor.driver_worker.worker.model_runner
            _describe(runner, served)
            if speculative_config and speculative_config["method"] == "eagle3":
                _record_proposals(runner, core.scheduler, target.prompts, served.proposals)
            served.answers = engines.greedy(llm, target.prompts, len(target.answers[0]))
    except Exception:
        served.error = traceback.format_exc()
    return served


def _describe(runner, served):
    served.runner = 2 if type(runner).__module__ == "vllm.v1.worker.gpu.model_runner" else 1
    served.groups = len(runner.kv_cache_config.kv_cache_groups)
    own = set(runner.get_model().modules())
    names, memory = {}, {False: set(), True: set()}
    for layer in runner.vllm_config.compilation_config.static_forward_context.values():
        if hasattr(layer, "impl") and hasattr(layer, "attn_backend"):
            names.setdefault(layer not in own, layer.attn_backend.__name__)
            cache = layer.kv_cache[0] if isinstance(layer.kv_cache, list) else layer.kv_cache
            memory[layer not in own].add(cache.data_ptr())
    served.shared = bool(memory[False] & memory[True])
    served.backends = tuple(names[is_draft] for is_draft in sorted(names))


def _record_proposals(runner, scheduler, prompts, proposals):
    """Under async scheduling the scheduler never sees them, and learns of each step later."""
    steps = []

    def proposed(propose, _, args, kwargs):
        tokens = propose(*args, **kwargs)
        steps.append(tokens.tolist())
        return tokens

    def updated(update, _, args, kwargs):
        scheduled, output = args
        requests = dict(scheduler.requests)
        result = update(*args, **kwargs)
        if scheduled.total_num_scheduled_tokens:
            rows = zip(output.req_ids, output.sampled_token_ids, steps.pop(0), strict=True)
            for name, sampled, tokens in rows:
                if sampled and name in scheduler.requests:
                    request = requests[name]
                    prompt = prompts.index(request.prompt_token_ids)
                    proposals[prompt, request.num_output_tokens] = tokens
        return result

    proposer = getattr(runner, "speculator", None) or runner.drafter
    proposer.propose = wrapt.FunctionWrapper(proposer.propose, proposed)
    scheduler.update_from_output = wrapt.FunctionWrapper(scheduler.update_from_output, updated)
