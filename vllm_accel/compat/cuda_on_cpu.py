"""What each release's GPU runner expects of a CUDA device, supplied on the CPU."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext, suppress
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
import wrapt
from torch.overrides import TorchFunctionMode

# For each module, the functions that may pin memory without asking the platform.
_PINNING = {
    "vllm.v1.structured_output.utils": ["apply_grammar_bitmask"],
    "vllm.v1.worker.gpu.buffer_utils": ["async_tensor_h2d"],
    "vllm.v1.worker.gpu.sample.penalties": ["PenaltiesState.apply_staged_writes"],
    "vllm.v1.worker.gpu.structured_outputs": ["StructuredOutputsWorker.apply_grammar_bitmask"],
    "vllm.model_executor.layers.attention.mla_attention": ["MLACommonMetadataBuilder.build"],
    "vllm.distributed.kv_transfer.kv_connector.v1.example_hidden_states_connector": [
        "ExampleHiddenStatesConnector.save_kv_layer",
        "ExampleHiddenStatesConnector._submit_async_write",
    ],
}


def install() -> None:
    """Supply streams, events and shared buffers. Call before importing a runner."""
    from vllm.utils.torch_utils import async_tensor_h2d

    if "pin_memory" in inspect.signature(async_tensor_h2d).parameters:
        async_tensor_h2d.__defaults__ = (False,)
    if find_spec("vllm.v1.worker.cpu"):
        import_module("vllm.v1.worker.cpu.shm")  # vLLM's own, which cover only some of these
    for owner, names, value in (
        (torch, ["Event"], _InOrder),
        (torch.cuda, ["Event", "Stream", "current_stream", "stream"], _InOrder),
        (torch.cuda, ["set_stream"], _InOrder.wait),
        # Two functions, because Dynamo tells these apart by identity.
        (torch.accelerator, ["synchronize"], lambda *_: None),
        (torch.accelerator, ["empty_cache"], lambda: None),
        (torch.Tensor, ["pin_memory"], lambda tensor: tensor),
        (torch.Tensor, ["record_stream"], _InOrder.wait),
    ):
        for name in names:
            setattr(owner, name, value)
    for module in _PINNING:
        wrapt.register_post_import_hook(_unpin, module)
    wrapt.register_post_import_hook(_spare_generators, "vllm.v1.worker.gpu_model_runner")

    from vllm.platforms import Platform
    from vllm.v1.worker import utils
    from vllm.v1.worker.gpu import buffer_utils

    buffer_utils.is_uva_available = lambda: True  # There is one memory, so nothing to copy.
    if not hasattr(buffer_utils.UvaBuffer, "uva"):  # Newer releases have their own, above.
        buffer_utils.UvaBuffer = _SharedBuffer
    if not hasattr(Platform, "check_runner_kv_caches_multi_layer"):
        # Asked only whether the runner copes with two attention layers in a block, as LongCat has.
        utils.current_platform = SimpleNamespace(is_cuda_alike=lambda: True)


def forgo_mla_prefill_kernels() -> None:
    """Give MLA layers a prefill kernel to be built with, although the host calls none."""
    from vllm.model_executor.layers.attention import mla_attention

    if hasattr(mla_attention, "get_mla_prefill_backend"):
        mla_attention.get_mla_prefill_backend = lambda _: _UnusedPrefill
    else:
        mla_attention.flash_attn_varlen_func = _UnusedPrefill
        mla_attention.get_flash_attn_version = lambda **_: None


class _InOrder(nullcontext[None]):
    """A stream or an event. The CPU works in order, so there is never anything to wait for."""

    device = torch.device("cpu")

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()

    def wait(self, *_: object) -> None:
        pass

    def query(self) -> bool:
        return True

    record = record_event = synchronize = wait_event = wait_stream = wait


class _UnusedPrefill:
    def __init__(self, *_: object, **__: object) -> None:
        pass

    def get_name(self) -> str:
        return "UNUSED"

    def clone(self) -> "_UnusedPrefill":
        return self

    def prepare_metadata(self, _: object) -> None:
        pass


class _SharedBuffer:
    """Memory that both the host and the device see."""

    def __init__(self, size: Any, dtype: torch.dtype) -> None:
        self.cpu = self.uva = torch.zeros(size, dtype=dtype)
        self.np = self.cpu.numpy()


class _IgnorePinning(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **{k: v for k, v in (kwargs or {}).items() if k != "pin_memory"})


def _without_pinning(function: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    with _IgnorePinning():
        return function(*args, **kwargs)


def _unpin(module: Any) -> None:
    if "pin_memory=True" in inspect.getsource(module):
        for name in _PINNING[module.__name__]:
            with suppress(AttributeError):
                wrapt.wrap_function_wrapper(module, name, _without_pinning)


def _spare_generators(module: Any) -> None:
    """Keep a seeded request from drawing before the last chunk of its prompt.

    Model runner V1 samples after every chunk, and then rewinds the generator, which a CPU's
    cannot do. The sampler reads the same dict of generators as the runner.
    """

    def sample(method: Callable[..., Any], runner: Any, args: Any, kwargs: Any) -> Any:
        generators, discarded = runner.input_batch.generators, runner.discard_request_mask.np
        spared = {row: generators.pop(row) for row in list(generators) if discarded[row]}
        try:
            return method(*args, **kwargs)
        finally:
            generators.update(spared)

    wrapt.wrap_function_wrapper(module, "GPUModelRunner.sample_tokens", sample)
