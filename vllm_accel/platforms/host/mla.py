"""HOST_MLA: MLA on the CPU.

vLLM's MLA backends differ only in how they decode. They share a cache write and a prefill, which
need CUDA or ROCm kernels, so `install` gives all of them a pair that runs here.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import wrapt
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)

from vllm_accel.compat.cuda_on_cpu import forgo_mla_prefill_kernels
from vllm_accel.kernels.host import ops, reference
from vllm_accel.kernels.host.paged import PagedCache, RaggedBatch, Scoring
from vllm_accel.platforms.host.attention import HostBackend, only_slots

_NO_SLOTS = torch.empty(0, dtype=torch.int64)


class HostMLABackend(HostBackend, MLACommonBackend):
    @staticmethod
    def get_impl_cls() -> type["HostMLAImpl"]:
        return HostMLAImpl

    @staticmethod
    def get_builder_cls() -> type["HostMLAMetadataBuilder"]:
        return HostMLAMetadataBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # any


class HostMLAMetadataBuilder(MLACommonMetadataBuilder):
    query_len_support = QueryLenSupport.VARLEN


class HostMLAImpl(MLACommonImpl):
    def forward_mqa(
        self,
        q: tuple[torch.Tensor, torch.Tensor],
        kv_cache: torch.Tensor,
        metadata: MLACommonMetadata,
        layer: torch.nn.Module,
    ) -> tuple[torch.Tensor, None]:
        """All heads share one key, whose latent part is also the value."""
        query, keys = torch.cat(q, dim=-1), kv_cache.unsqueeze(1)
        cache = PagedCache(keys, keys[..., : self.kv_lora_rank])
        starts, decode = metadata.query_start_loc[: metadata.num_decodes + 1], metadata.decode
        batch = RaggedBatch(starts, decode.seq_lens, decode.block_table, _NO_SLOTS)
        output = query.new_empty(*query.shape[:2], self.kv_lora_rank)
        ops.paged_attention(query, cache, batch, Scoring(self.scale), output)
        return output, None


@functools.cache
def install() -> None:
    """Replace MLA's cache write and prefill. Call before a model is built."""
    forgo_mla_prefill_kernels()
    MLACommonImpl.do_kv_cache_update = _store
    MLACommonImpl.forward_mha = _prefill
    wrapt.wrap_function_wrapper(MLACommonMetadataBuilder, "build", _keep_lengths)


def _keep_lengths(build: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    metadata = build(*args, **kwargs)
    if metadata.prefill is not None:
        common = args[1] if len(args) > 1 else kwargs["common_attn_metadata"]
        lengths = common.seq_lens[metadata.num_decodes : metadata.num_reqs]
        metadata.prefill.host_lengths = lengths.tolist()
    return metadata


def _store(
    impl: Any,
    latent: torch.Tensor,
    rotary: torch.Tensor,
    kv_cache: torch.Tensor,
    slots: torch.Tensor,
    *_: Any,
    **__: Any,
) -> None:
    if kv_cache.numel() == 0:  # a dummy run, before there is a cache
        return
    cache = PagedCache(*kv_cache.unsqueeze(1).tensor_split([latent.shape[-1]], dim=-1))
    reference.store_kv(latent[:, None], rotary.flatten(1)[:, None], cache, only_slots(slots))


def _prefill(
    impl: Any,
    query: torch.Tensor,
    _new_latent: torch.Tensor,
    _new_rotary: torch.Tensor,
    kv_cache: torch.Tensor,
    metadata: MLACommonMetadata,
    _k_scale: torch.Tensor,
    output: torch.Tensor,
    **_: Any,
) -> None:
    """Expand each request's cached tokens, the new ones included, into ordinary keys and values."""
    prefill, block_size = metadata.prefill, kv_cache.shape[1]
    starts, output = prefill.query_start_loc.tolist(), output.unflatten(1, (impl.num_heads, -1))
    for request, length in enumerate(prefill.host_lengths):
        seen, rows = torch.arange(length), slice(starts[request], starts[request + 1])
        cached = kv_cache[prefill.block_table[request, seen // block_size], seen % block_size]
        latent, rotary = cached.tensor_split([impl.kv_lora_rank], dim=-1)
        expanded = impl.kv_b_proj(latent.contiguous())[0].unflatten(1, (impl.num_heads, -1))
        keys, values = expanded.transpose(0, 1).tensor_split([impl.qk_nope_head_dim], dim=-1)
        keys = torch.cat([keys, rotary.expand(impl.num_heads, -1, -1)], dim=-1)
        one_block = PagedCache(keys[None], values[None])
        batch = RaggedBatch(
            query_starts=torch.tensor([0, rows.stop - rows.start]),
            context_lengths=torch.tensor([length]),
            block_table=torch.tensor([[0]]),
            slots=_NO_SLOTS,
        )
        reference.paged_attention(query[rows], one_block, batch, Scoring(impl.scale), output[rows])
