"""What recurrent layers need on the CPU, beyond their own kernels in Triton's interpreter.

Decoding and verifying stay vLLM's kernels, since those keep a state for each draft token.
"""

import functools
import inspect
from collections.abc import Callable
from itertools import pairwise
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch import Tensor

from vllm_accel.patching import Edits

_MAMBA = "vllm.model_executor.layers.mamba.ops"


class _OnACard(Tensor):
    """For a launcher that asserts as much, and does nothing else about it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    is_cuda = True


@functools.cache
def install() -> None:
    """Wrap the launchers that refuse CPU tensors. Call before a model runs."""
    for module, name, wrapper in (
        ("vllm.third_party.flash_linear_attention.ops.chunk", "chunk_gated_delta_rule", _prefill),
        ("vllm.model_executor.layers.fla.ops.chunk", "chunk_gated_delta_rule", _prefill),
        (f"{_MAMBA}.gather_initial_states", "gather_initial_states", _as_on_a_card),
        (f"{_MAMBA}.scatter_states", "scatter_states", _as_on_a_card),
    ):
        wrapt.register_post_import_hook(functools.partial(_wrap, name, wrapper), module)


def _wrap(name: str, wrapper: Callable[..., Any], module: ModuleType) -> None:
    """In place, because the layers have imported it by name."""
    edits = Edits()
    edits.wrap_in_place(inspect.unwrap(getattr(module, name)), wrapper)
    edits.commit()


def _as_on_a_card(launch: Callable[..., Any], state: Tensor, *args: Any, **kwargs: Any) -> Any:
    return launch(state.as_subclass(_OnACard), *args, **kwargs)


def _prefill(
    chunked: Callable[..., Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    **rest: Any,
) -> tuple[Tensor, Tensor]:
    """The gated delta rule, token by token. vLLM's chunked form refuses float32."""
    if rest.get("checkpoint_state") is not None or rest.get("cu_seqlens") is None:
        return chunked(q, k, v, g, beta, **rest)
    queries, keys = (x[0].float().repeat_interleave(v.shape[2] // k.shape[2], 1) for x in (q, k))
    if rest.get("use_qk_l2norm_in_kernel"):
        queries, keys = (x * (x.square().sum(-1, True) + 1e-6).rsqrt() for x in (queries, keys))
    queries = queries[..., None] * (rest.get("scale") or k.shape[-1] ** -0.5)
    buffer, states = rest.get("core_attn_out"), rest["initial_state"].float().clone()
    out = torch.empty_like(v) if buffer is None else buffer.view(-1)[: v.numel()].view_as(v)
    for state, span in zip(states, pairwise(rest["cu_seqlens"].tolist()), strict=True):
        for at in range(*span):  # A state is [heads, value size, key size].
            state *= g[0, at, :, None, None].exp()
            error = v[0, at, :, :, None] - state @ keys[at, :, :, None]
            state += beta[0, at, :, None, None] * error * keys[at, :, None]
            out[0, at] = (state @ queries[at])[..., 0]
    return out, states
