"""vLLM's Triton kernels, set up as their backends would for a batch of equal requests.

All preparation comes first, so that what is returned launches kernels and nothing else.
"""

import inspect
from collections.abc import Callable
from functools import partial

import torch
import triton

from vllm_accel.kernels.verify.launch import Gpu
from vllm_accel.kernels.verify.problems import Problem

Kernel = Callable[..., object]
_SEGMENTS = 16


def triton_attn(kernel: Kernel, problem: Problem, out: torch.Tensor, split: bool) -> Kernel:
    """`kernel` is unified_attention."""
    query, layer, batch = problem.query, problem.layer, problem.batch
    rows = (*query.shape[:2], _SEGMENTS)
    descale = _floats(query, 1).expand(len(batch.seq_lens), layer.keys.shape[2])
    return partial(
        kernel,
        q=query,
        k=layer.keys,
        v=layer.values,
        out=out,
        cu_seqlens_q=batch.query_starts,
        max_seqlen_q=batch.max_query_len,
        seqused_k=batch.seq_lens,
        max_seqlen_k=int(batch.seq_lens.max()),
        softmax_scale=layer.scale,
        causal=True,
        window_size=(layer.window - 1, 0) if layer.window else (-1, -1),
        block_table=batch.block_table,
        softcap=layer.soft_cap,
        q_descale=None,
        k_descale=descale,
        v_descale=descale,
        sinks=layer.sinks,
        seq_threshold_3D=2**30 if split else None,
        num_par_softmax_segments=_SEGMENTS,
        softmax_segm_output=_floats(query, *rows, triton.next_power_of_2(query.shape[2])),
        softmax_segm_max=_floats(query, *rows),
        softmax_segm_expsum=_floats(query, *rows),
    )


def triton_mla(kernel: Kernel, problem: Problem, out: torch.Tensor, card: Gpu) -> Kernel:
    """`kernel` is decode_attention_fwd, to which each query token is a request of its own."""
    batch, tokens = problem.batch, problem.batch.max_query_len
    splits = triton.next_power_of_2(max(int(batch.seq_lens.max()) // 512, 1))
    behind = torch.arange(1 - tokens, 1, dtype=torch.int32, device=batch.seq_lens.device)
    arguments = mla_arguments(problem, out, min(splits, 2 * card.compute_units)) | {
        "req_to_token": batch.block_table.repeat_interleave(tokens, dim=0),
        "b_seq_len": (batch.seq_lens[:, None] + behind).flatten(),
        "v_scale": _floats(out),
        "is_mla": True,
    }
    taken = inspect.signature(kernel).parameters  # Older releases take fewer.
    return partial(kernel, **{name: each for name, each in arguments.items() if name in taken})


def mla_arguments(problem: Problem, out: torch.Tensor, splits: int) -> dict[str, object]:
    assert problem.query_rope is not None
    keys, size = problem.layer.keys, out.shape[2]
    return {
        "q": torch.cat([problem.query, problem.query_rope], dim=2),
        "k_buffer": keys,
        "v_buffer": keys[..., :size],
        "o": out,
        "lse": _floats(out, *out.shape[:2]),
        "attn_logits": _floats(out, *out.shape[:2], splits, size + 1),
        "num_kv_splits": splits,
        "sm_scale": problem.layer.scale,
        "page_size": keys.shape[1],
        "k_scale": _floats(out),
    }


def _floats(like: torch.Tensor, *size: int) -> torch.Tensor:
    return like.new_ones(size, dtype=torch.float32)
