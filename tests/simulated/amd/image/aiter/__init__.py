"""Stands in for AITER: the entry points that vLLM calls for the tests' models, in plain torch."""

from types import SimpleNamespace

import torch

from tests.simulated.any_card.graphs import kernel
from tests.simulated.rocm_card.attention import attend, packed, read
from tests.simulated.rocm_card.operators import normed

_FP8 = torch.float8_e4m3fnuz
dtypes = SimpleNamespace(
    fp8=_FP8,
    fp16=torch.float16,
    bf16=torch.bfloat16,
    d_dtypes={"fp8": _FP8, "fp16": torch.float16, "bf16": torch.bfloat16},
)


@kernel
def rms_norm(x, weight, epsilon):
    return normed(x, weight, epsilon)


@kernel
def rmsnorm2d_fwd_with_add(out, x, residual_in, residual_out, weight, epsilon, gemma_norm=False):
    weight = weight.float() + gemma_norm
    out.copy_(normed(residual_out.copy_(x + residual_in), weight, epsilon))


@kernel
def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, min_seqlen_q=0, dropout_p=0.0,
    softmax_scale=None, causal=False, window_size=(-1, -1), alibi_slopes=None, return_lse=False,
    out=None, sink_ptr=None,
):  # fmt: skip
    assert alibi_slopes is None
    options = {"causal": causal, "window": (window_size or [-1])[0], "sinks": sink_ptr}
    output, totals = packed(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, **options)
    output = output if out is None else out.copy_(output)
    return (output, totals) if return_lse else output


@torch.library.custom_op("aiter::paged_attention_v1", mutates_args=["out"])
def paged_attention_v1(
    out: torch.Tensor,
    workspace_buffer: torch.Tensor,
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    scale: float,
    block_tables: torch.Tensor,
    cu_query_lens: torch.Tensor | None,
    context_lens: torch.Tensor,
    max_context_len: int,
    alibi_slopes: torch.Tensor | None,
    kv_cache_dtype: str,
    kv_cache_layout: str,
    logits_soft_cap: float,
    k_scale: torch.Tensor,
    v_scale: torch.Tensor,
    fp8_out_scale: torch.Tensor | None = None,
    partition_size: int = 256,
    mtp: int = 1,
    sliding_window: int = 0,
) -> None:
    assert (alibi_slopes, fp8_out_scale, kv_cache_layout, mtp) == (None, None, "NHD", 1)
    options = {"window": sliding_window - 1, "softcap": logits_soft_cap}
    for row, blocks, length in zip(cu_query_lens, block_tables, context_lens, strict=True):
        key = read(key_cache, blocks, length, k_scale, kv_cache_dtype)
        value = read(value_cache, blocks, length, v_scale, kv_cache_dtype)
        out[row] = attend(query[row][None], key, value, scale, **options)[0][0]


def get_mla_metadata_info_v1(*_, **__):
    """Shapes and types of the six buffers that share work among compute units."""
    return [(1, torch.int32)] * 6


def get_mla_metadata_v1(*_, **__):
    """Fills those buffers, which only the card's kernel reads."""
