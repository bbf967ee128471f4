"""What an engine on the simulated card comes to, in terms that compare across processes."""

from dataclasses import dataclass
from unittest import mock

import torch

from tests.platforms.ascend import serving
from tests.support import engines

MADE_UP = {"load_format": "dummy", "dtype": "bfloat16", "num_gpu_blocks_override": 256}


@dataclass
class Started:
    platform: str
    groups: list
    """Each KV cache group, with its layers and their specs, as text."""
    layers: dict
    """Each layer's backend, and the type and shape of its cache's tensors."""
    answers: list | None = None


class _Allocated(BaseException):
    pass


def answering(target, speculative_config, **engine_args):
    """Call this, and the next, through `on_card`."""
    llm, runner = serving.start(target, speculative_config, **engine_args)
    started = _describe(runner)
    started.answers = engines.greedy(llm, target.prompts)
    return started


def allocating(target, speculative_config, **engine_args):
    """As far as the allocated KV cache, for a model whose operators the card lacks."""
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    call = UniProcExecutor.collective_rpc

    def without_a_forward(executor, method, *args, **kwargs):
        if method == "determine_available_memory":
            return [1 << 30]
        if method == "compile_or_warm_up_model":
            raise _Allocated(_describe(executor.driver_worker.worker.model_runner))
        return call(executor, method, *args, **kwargs)

    try:
        with mock.patch.object(UniProcExecutor, "collective_rpc", without_a_forward):
            serving.start(target, speculative_config, **MADE_UP | engine_args)
    except _Allocated as stopped:
        return stopped.args[0]
    raise AssertionError("The engine never came to its warm-up.")


def _describe(runner):
    from vllm.platforms import current_platform

    groups = runner.kv_cache_config.kv_cache_groups
    modules = runner.vllm_config.compilation_config.static_forward_context
    layers = {
        name: (
            serving.class_path(modules[name].get_attn_backend()),
            _shapes(modules[name].kv_cache),
        )
        for group in groups
        for name in group.layer_names
    }
    return Started(
        serving.class_path(type(current_platform)),
        list(map(repr, groups)),
        layers,
    )


def _shapes(cache):
    if isinstance(cache, torch.Tensor):
        return [(str(cache.dtype), *cache.shape)]
    return [shape for part in cache if part is not None for shape in _shapes(part)]
