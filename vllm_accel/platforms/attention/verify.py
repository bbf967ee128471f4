"""ACCEL_VERIFY: vLLM's Triton backend, with our kernel for decode and verify requests."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionCGSupport, AttentionType
from vllm.v1.attention.backends.triton_attn import (
    TritonAttentionBackend,
    TritonAttentionImpl,
    TritonAttentionMetadata,
    TritonAttentionMetadataBuilder,
)
from vllm.v1.attention.backends.utils import split_decodes_and_prefills

from vllm_accel.kernels.verify.inputs import Batch, CachedLayer
from vllm_accel.kernels.verify.launch import Scratch, verify_attention
from vllm_accel.kernels.verify.problems import Shape
from vllm_accel.platforms.attention import common


@dataclass
class AccelVerifyMetadata(TritonAttentionMetadata):
    """The whole batch as vLLM's kernel takes it, and the same batch in two parts."""

    short: Batch | None = None  # the leading decode and verify requests
    short_tokens: int = 0
    rest: TritonAttentionMetadata | None = None
    scratch: Scratch | None = None


class AccelVerifyMetadataBuilder(common.VaryingQueries, TritonAttentionMetadataBuilder):
    # Where a mixed batch divides changes from step to step, which a graph cannot follow.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)
        shapes = {
            impl.shape(kv_cache_spec.block_size, vllm_config.model_config.dtype)
            for impl in common.layer_impls(self, layer_names)
            if impl.uses_our_kernel
        }
        self._scratch = common.start(self, shapes)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> AccelVerifyMetadata:
        whole = super().build(common_prefix_len, common_attn_metadata, fast_build)
        longest = self.reorder_batch_threshold
        requests, others, tokens, other_tokens = split_decodes_and_prefills(
            common_attn_metadata, decode_threshold=longest
        )
        metadata = AccelVerifyMetadata(**vars(whole), short_tokens=tokens, scratch=self._scratch)
        causal = common_attn_metadata.causal
        if causal is False and not hasattr(whole, "causal"):  # vLLM's kernel is causal only.
            if others:
                raise ValueError(
                    f"ACCEL_VERIFY takes non-causal queries of up to {longest} tokens."
                )
            metadata.causal = False
        if requests and isinstance(causal, bool):  # It may be a tensor, with one for each request.
            metadata.short = Batch(
                whole.query_start_loc[: requests + 1],
                whole.seq_lens[:requests],
                whole.block_table[:requests],
                self.longest_query(whole.max_query_len),
                causal,
            )
        if requests and others:
            metadata.rest = replace(
                whole,
                num_actual_tokens=other_tokens,
                query_start_loc=whole.query_start_loc[requests:] - tokens,
                seq_lens=whole.seq_lens[requests:],
                block_table=whole.block_table[requests:],
            )
        return metadata


class AccelVerifyImpl(TritonAttentionImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_quant_query_input = False
        self.uses_our_kernel = (
            self.attn_type == AttentionType.DECODER
            and self.alibi_slopes is None
            and getattr(self, "chunk_lookback", -1) < 0
        )
        self._window = self.sliding_window[0] + 1
        self._fp8 = common.fp8_type(self.kv_cache_dtype)

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def shape(self, block_size: int, dtype: torch.dtype) -> Shape:
        return Shape(
            self.num_heads,
            self.num_kv_heads,
            self.head_size,
            block_size=block_size,
            window=self._window,
            soft_cap=float(self.logits_soft_cap),
            sinks=self.sinks is not None,
            dtype=dtype,
            fp8=self._fp8,
        )

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        **scales: Any,
    ) -> torch.Tensor:
        if attn_metadata is None or not self.uses_our_kernel or attn_metadata.short is None:
            return super().forward(
                layer, query, key, value, kv_cache, attn_metadata, output, **scales
            )

        cached = self._cached(layer, kv_cache)
        verify_attention(query, cached, attn_metadata.short, attn_metadata.scratch, output)
        if attn_metadata.rest is not None:
            # The keys and values are in the cache already, which is where vLLM's kernel reads them.
            rest = slice(attn_metadata.short_tokens, None)
            super().forward(
                layer, query[rest], key, value, kv_cache, attn_metadata.rest, output[rest]
            )
        return output

    def _cached(self, layer: Any, kv_cache: torch.Tensor) -> CachedLayer:
        if self._fp8:
            kv_cache = kv_cache.view(self._fp8)
        if kv_cache.dim() == 5:  # Until 0.25: [blocks, 2, block size, KV heads, size]
            keys, values = kv_cache.unbind(1)
        else:  # [blocks, KV heads, block size, 2 * size]
            keys, values = kv_cache.transpose(1, 2).chunk(2, dim=3)
        return CachedLayer(
            keys,
            values,
            self.scale,
            self._window,
            float(self.logits_soft_cap),
            self.sinks,
            key_scale=layer._k_scale if self._fp8 else None,
            value_scale=layer._v_scale if self._fp8 else None,
        )


class AccelVerifyBackend(common.KernelLimits, TritonAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[AccelVerifyImpl]:
        return AccelVerifyImpl

    @staticmethod
    def get_builder_cls() -> type[AccelVerifyMetadataBuilder]:
        return AccelVerifyMetadataBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return 32 <= head_size <= 256

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return False

    @classmethod
    def supports_rswa(cls) -> bool:
        return False
