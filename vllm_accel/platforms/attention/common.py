"""What the two backends share: their limits, and how they start."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar

import torch
from vllm.platforms import current_platform

from vllm_accel import methods
from vllm_accel.causes import first_line
from vllm_accel.compat.configs import Setup, Speculation
from vllm_accel.kernels.interpreter import interpreting
from vllm_accel.kernels.verify.launch import Gpu, Scratch
from vllm_accel.kernels.verify.problems import Shape
from vllm_accel.log import get_logger
from vllm_accel.plan import tuned
from vllm_accel.plan.tuned_results import UnusableResult
from vllm_accel.platforms.attention import stored_tiles
from vllm_accel.platforms.attention.self_test import SelfTestError, self_test

logger = get_logger(__name__)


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


class VaryingQueries:
    """For a metadata builder. The kernels read each query's length on the device."""

    vllm_config: Any
    reorder_batch_threshold: int

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: Any, kv_cache_spec: Any) -> int | None:
        """Give the longest decode query. Under context parallelism, vLLM allows only 1."""
        speculation = Speculation.from_config(vllm_config.speculative_config)
        whole = speculation and speculation.parallel.decode_context == 1
        return speculation.tokens + 1 if speculation and whole else 1

    def longest_query(self, on_the_host: int) -> int:
        """Bound the queries. Adaptive verification deals out draft tokens unseen by the host."""
        speculative = self.vllm_config.speculative_config
        if getattr(speculative, "enable_adaptive_verification", False):
            on_the_host = max(on_the_host, speculative.num_speculative_tokens + 1)
        return min(on_the_host, self.reorder_batch_threshold)


def fp8_type(kv_cache_dtype: str) -> torch.dtype | None:
    """Return the type of an fp8 cache's elements, which vLLM holds as bytes."""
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
    setup = Setup.from_config(builder.vllm_config)
    if not methods.used_by(setup.speculation).is_causal(setup):
        shapes = [*shapes, *(replace(shape, causal=False) for shape in shapes)]

    shape, card = next(iter(shapes)), Gpu.from_device(device)  # A builder's layers have one size.

    def tested(card: Gpu) -> Gpu:
        for layer in () if interpreting() else shapes:
            self_test(layer, builder.reorder_batch_threshold, max_requests, device, card)
        return card

    try:
        card = tested(stored_tiles.load(tuned.folder(), card, shape))
    except (UnusableResult, SelfTestError) as error:
        tested(card)  # It raises again, unless the stored tiles are at fault.
        cause = first_line(error).rstrip(".")
        logger.warning("The stored tiles are not used: %s. Run vllm-accel tune again.", cause)
    # A captured batch is padded with empty requests, up to one for each of its tokens.
    padded = max(max_requests, builder.vllm_config.scheduler_config.max_num_batched_tokens)
    return Scratch(card, shape.size, padded, shape.dtype, device)
