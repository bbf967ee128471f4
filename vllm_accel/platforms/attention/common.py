"""What the two backends share: their limits, and how they start."""

from collections.abc import Collection
from typing import Any, ClassVar

import torch
from vllm.platforms import current_platform

from vllm_accel.kernels.interpreter import interpreting
from vllm_accel.kernels.verify.launch import Card, Scratch
from vllm_accel.kernels.verify.problems import Shape
from vllm_accel.platforms.attention.self_test import self_test


class KernelLimits:
    """Withdraws what the Triton backend that follows it offers and our kernels do not.

    Its name stays: vLLM looks that up in a closed list, and takes it to mean the cache's layout.
    """

    # No tile is sized for float32, which matters only on a card.
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16] + (
        [torch.float32] if interpreting() else []
    )
    supported_kv_cache_dtypes: ClassVar[list[str]] = [
        "auto",
        "float16",
        "bfloat16",
        "fp8",
        "fp8_e4m3",
    ]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return False  # Where a context is split depends on the rest of the batch.

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False  # The tile is chosen from the longest query that the CPU knows of.

    @classmethod
    def supports_non_causal(cls) -> bool:
        return False


def fp8_type(kv_cache_dtype: str) -> torch.dtype | None:
    """The type of an fp8 cache's elements, which vLLM holds as bytes."""
    return current_platform.fp8_dtype() if kv_cache_dtype.startswith("fp8") else None


def layer_impls(builder: Any, layer_names: list[str]) -> list[Any]:
    layers = builder.vllm_config.compilation_config.static_forward_context
    return [layers[name].impl for name in layer_names]


def start(builder: Any, shapes: Collection[Shape]) -> Scratch | None:
    """Test the kernels at a metadata builder's shapes, and return their scratch if there are any.

    Each builder has its own, because micro-batches have a builder and a stream each.
    """
    if not shapes:
        return None
    device = torch.device(builder.device)
    max_requests = builder.vllm_config.scheduler_config.max_num_seqs
    if not interpreting():
        for shape in shapes:
            self_test(shape, builder.reorder_batch_threshold, max_requests, device)
    shape = next(iter(shapes))  # A builder's layers have one cache layout, and so one size.
    # A captured batch is padded with empty requests, up to one for each of its tokens.
    padded = max(max_requests, builder.vllm_config.scheduler_config.max_num_batched_tokens)
    return Scratch(Card.of(device), shape.size, padded, shape.dtype, device)
