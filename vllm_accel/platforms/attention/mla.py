"""ACCEL_MLA: vLLM's Triton MLA backend, with our kernel for decode and verify requests."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonDecodeMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.triton_mla import TritonMLABackend, TritonMLAImpl

from vllm_accel.kernels.verify.inputs import Batch, CachedLayer
from vllm_accel.kernels.verify.launch import Scratch, verify_attention
from vllm_accel.kernels.verify.problems import Shape
from vllm_accel.platforms.attention import common


@dataclass
class AccelMLADecodeMetadata(MLACommonDecodeMetadata):
    batch: Batch
    scratch: Scratch | None


# Not TRITON_MLA's own builder, which reserves memory for the kernel that ours replaces.
class AccelMLAMetadataBuilder(common.VaryingQueries, MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    supports_non_causal_multi_token_decode = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # A rank's share of the context is not advanced between draft steps.
        self.supports_draft_decode_metadata_update = self.dcp_world_size == 1
        shapes = {
            impl.shape(
                kv_cache_spec.block_size, vllm_config.model_config.dtype, self.dcp_world_size
            )
            for impl in common.layer_impls(self, layer_names)
        }
        self._scratch = common.start(self, shapes)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        if (decode := metadata.decode) is not None:
            causal = getattr(metadata, "causal", True)
            batch = Batch(
                metadata.query_start_loc[: metadata.num_decodes + 1],
                decode.seq_lens,
                decode.block_table,
                self.longest_query(metadata.max_query_len) if causal else metadata.max_query_len,
                causal,
            )
            metadata.decode = AccelMLADecodeMetadata(
                **vars(decode), batch=batch, scratch=self._scratch
            )
        return metadata

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """The metadata holds only views of the runner's buffers, so it is always up to date."""


class AccelMLAImpl(TritonMLAImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._window = getattr(self, "decode_sliding_window", None) or 0
        self._fp8 = common.fp8_type(self.kv_cache_dtype)

    def reserve_workspace(self) -> None:
        """That is for the kernel which ours replaces."""

    def register_decode_warmup(self, *args: Any) -> None:
        """That is for the kernel which ours replaces."""

    def shape(self, block_size: int, dtype: torch.dtype, context_ranks: int) -> Shape:
        return Shape(
            self.num_heads * context_ranks,  # Ranks that share a context gather their queries.
            kv_heads=1,
            size=self.kv_lora_rank,
            rope=self.qk_rope_head_dim,
            block_size=block_size,
            window=self._window,
            dtype=dtype,
            fp8=self._fp8,
        )

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: Any,
        layer: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        latent, rope = q if isinstance(q, tuple) else q.tensor_split([self.kv_lora_rank], dim=2)
        # Zeros, because padding tokens go on through the model and nothing writes theirs.
        out = latent.new_zeros(latent.shape)
        lse = latent.new_empty(latent.shape[:2], dtype=torch.float32)
        scale = layer._k_scale if self._fp8 else None
        cached = CachedLayer(
            kv_c_and_k_pe_cache.unsqueeze(2),
            None,
            self.scale,
            self._window,
            key_scale=scale,
            value_scale=scale,
        )
        decode = attn_metadata.decode
        verify_attention(
            latent, cached, decode.batch, decode.scratch, out, query_rope=rope, lse=lse
        )
        return out, lse


class AccelMLABackend(common.KernelLimits, TritonMLABackend):
    @staticmethod
    def get_impl_cls() -> type[AccelMLAImpl]:
        return AccelMLAImpl

    @staticmethod
    def get_builder_cls() -> type[AccelMLAMetadataBuilder]:
        return AccelMLAMetadataBuilder
