"""Where the release lines differ in what a worker on the CPU has to do."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vllm_accel.platforms.host import tuning

# 0.18 and 0.23 have two model runners, and chiefly use the first. 0.35 has only the second.
_TWO_RUNNERS = find_spec("vllm.v1.worker.gpu_model_runner") is not None


def stand_in_for_device() -> None:
    """Give vLLM's GPU code streams, events and shared buffers. Call before importing a runner."""
    if not _TWO_RUNNERS:
        import vllm.v1.worker.cpu.shm  # noqa: F401  (vLLM's own stand-ins, installed on import)

        torch.cuda.Event = _InOrder  # type: ignore[assignment,misc]  # Theirs has no `query`.
        return

    from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder
    from vllm.utils.torch_utils import async_tensor_h2d
    from vllm.v1.worker import utils as worker_utils
    from vllm.v1.worker.gpu import buffer_utils
    from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

    buffer_utils.UvaBuffer = _SharedBuffer
    # Asked only whether the runner copes with two attention layers in a block, as LongCat has.
    worker_utils.current_platform = SimpleNamespace(is_cuda_alike=lambda: True)
    # These pin memory without asking the platform.
    async_tensor_h2d.__defaults__ = (False,)
    for owner, name in (
        (StructuredOutputsWorker, "apply_grammar_bitmask"),
        (MLACommonMetadataBuilder, "build"),
    ):
        setattr(owner, name, _unpinned(getattr(owner, name)))
    for owner, names, stand_in in (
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
            setattr(owner, name, stand_in)


def model_runner(worker: Any) -> Any:
    """The runner that vLLM would give this worker on a GPU."""
    if worker.vllm_config.kv_transfer_config is not None:
        _unpin_hidden_states_connector()
    if not _TWO_RUNNERS:
        from vllm.v1.worker.cpu.model_runner import CPUModelRunner as Runner

        from vllm_accel.platforms.host import model_kernels

        model_kernels.install()
        tuning.replace_triton_kernels()
    elif worker.use_v2_model_runner:
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner as Runner
    else:
        from vllm.v1.worker.gpu_model_runner import GPUModelRunner as Runner
    return Runner(worker.vllm_config, worker.device)


def draft_model(runner: Any) -> torch.nn.Module | None:
    if not _TWO_RUNNERS:
        return runner.get_draft_model()
    proposer = getattr(runner, "drafter", None) or getattr(runner, "speculator", None)
    return getattr(proposer, "model", None)


def forgo_mla_prefill_kernels() -> None:
    """An MLA layer will not be built without some prefill kernel, although we call none."""
    from vllm.model_executor.layers.attention import mla_attention

    if hasattr(mla_attention, "get_mla_prefill_backend"):
        mla_attention.get_mla_prefill_backend = lambda _: _UnusedPrefill
    else:  # 0.18
        mla_attention.flash_attn_varlen_func = _UnusedPrefill
        mla_attention.get_flash_attn_version = lambda **_: None


def longest_request_bytes(worker: Any, spare_blocks: int) -> int:
    """The KV cache that one request of the greatest length takes."""
    if _TWO_RUNNERS:
        layers = [(spec, spec) for spec in worker.get_kv_cache_spec().values()]
    else:
        layers = [(layer, layer.spec) for layer in worker.get_kv_cache_layer_configs().values()]
    return sum(
        layer.max_memory_usage_bytes(worker.vllm_config) + spare_blocks * spec.page_size_bytes
        for layer, spec in layers
    )


def no_compilation_time() -> Any:
    from vllm.v1.worker import worker_base

    times = getattr(worker_base, "CompilationTimes", None)
    return times(language_model=0.0, encoder=0.0) if times else 0.0


class _InOrder(nullcontext[None]):
    """A stream or an event. The CPU works in order, so there is never anything to wait for."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def wait(self, *_: Any) -> None:
        pass

    def query(self) -> bool:
        return True

    record = synchronize = wait_event = wait_stream = wait


class _UnusedPrefill:
    def __init__(self, **_: Any) -> None:
        pass

    def get_name(self) -> str:
        return "UNUSED"

    def clone(self) -> "_UnusedPrefill":
        return self

    def prepare_metadata(self, _: Any) -> None:
        pass


class _SharedBuffer:
    """Memory that both the host and the device see."""

    def __init__(self, size: Any, dtype: torch.dtype) -> None:
        self.cpu = self.uva = torch.zeros(size, dtype=dtype)
        self.np = self.cpu.numpy()


class _IgnorePinning(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **{k: v for k, v in (kwargs or {}).items() if k != "pin_memory"})


def _unpinned(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def unpinned(*args: Any, **kwargs: Any) -> Any:
        with _IgnorePinning():
            return function(*args, **kwargs)

    return unpinned


def _unpin_hidden_states_connector() -> None:
    """It saves what `extract_hidden_states` keeps, and pins memory without asking the platform."""
    from vllm.distributed.kv_transfer.kv_connector.v1 import example_hidden_states_connector

    connector = example_hidden_states_connector.ExampleHiddenStatesConnector
    name = "save_kv_layer" if _TWO_RUNNERS else "_submit_async_write"
    setattr(connector, name, _unpinned(getattr(connector, name)))
