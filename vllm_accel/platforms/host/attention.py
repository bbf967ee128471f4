"""HOST_ATTN: paged attention on the CPU."""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

from vllm_accel.kernels.host import ops, reference
from vllm_accel.kernels.host.paged import PagedCache, RaggedBatch, Scoring


def only_slots(slots: torch.Tensor) -> RaggedBatch:
    """Describe a batch that is stored, and not attended to."""
    return RaggedBatch(slots[:0], slots[:0], slots[:0], slots)


class HostBackend:
    """What HOST_ATTN and HOST_MLA share."""

    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto"]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks this up in an enum that older releases keep closed.


class HostAttentionBackend(HostBackend, AttentionBackend):
    accept_output_buffer = True

    @staticmethod
    def get_impl_cls() -> type["HostAttentionImpl"]:
        return HostAttentionImpl

    @staticmethod
    def get_builder_cls() -> type["HostMetadataBuilder"]:
        return HostMetadataBuilder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, *_: Any, **__: Any
    ) -> tuple[int, ...]:
        """Asked for by older releases. It is the shape that newer ones give every backend."""
        return (num_blocks, num_kv_heads, block_size, 2 * head_size)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        """Asked for by newer releases. One head's tokens are adjacent, so reading streams."""
        from vllm.v1.kv_cache_layout import KVCacheLayout

        return (KVCacheLayout.LBHNC,)

    @classmethod
    def supports_sink(cls, *_: object, **__: object) -> bool:
        return True

    supports_alibi_sqrt = supports_sliding_window = supports_head_size_v = supports_sink
    supports_non_causal = supports_sink


class HostMetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # abstract in vLLM, although it has a body

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> RaggedBatch:
        common = common_attn_metadata
        if not isinstance(common.causal, bool):
            raise NotImplementedError("The host platform cannot mix causal and other requests.")
        places = common.block_table_tensor, common.slot_mapping
        return RaggedBatch(common.query_start_loc, common.seq_lens, *places, common.causal)


class HostAttentionImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        use_alibi_sqrt: bool = False,
        chunk_lookback: int = -1,
    ) -> None:
        if attn_type != AttentionType.DECODER or chunk_lookback >= 0:
            raise NotImplementedError(
                "The host platform serves decoders with full or sliding attention. "
                "Use an accelerator or vLLM's own CPU build for this model."
            )
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.num_kv_heads = num_kv_heads or num_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.owns_cache = kv_sharing_target_layer_name is None
        slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.scoring = Scoring(
            scale, sliding_window or 0, logits_soft_cap or 0.0, sinks, slopes, use_alibi_sqrt
        )

    def split(self, kv_cache: torch.Tensor) -> PagedCache:
        return PagedCache(kv_cache[..., : self.head_size], kv_cache[..., self.head_size :])

    def do_kv_cache_update(
        self,
        layer: torch.nn.Module,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor | list[torch.Tensor],
        slot_mapping: torch.Tensor,
    ) -> None:
        """For a block draft, which stores its context apart from its forward pass."""
        cache = self.split(kv_cache[0] if isinstance(kv_cache, list) else kv_cache)
        reference.store_kv(key, value, cache, only_slots(slot_mapping))

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: RaggedBatch | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if attn_metadata is None:  # a dummy run, before there is a cache
            return output.zero_()
        cache = self.split(kv_cache)
        if self.owns_cache:
            ops.store_kv(key, value, cache, attn_metadata)
        ops.paged_attention(query, cache, attn_metadata, self.scoring, output)
        return output
