"""Runs a block draft (DFlash, DSpark) at every place of an answer at once.

vLLM drafts one block for a request, at its end. Here the draft's own layers run on a block for each
anchor, and only attention is ours: plain torch over the keys that the draft would have cached.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from vllm_accel.patching import Edits


@dataclass(frozen=True)
class Blocks:
    """A block of `length` draft tokens at each token of the answer, which begins at `start`."""

    tokens: list[int]
    start: int
    mask_token: int
    length: int
    anchor_first: bool


def first_logits(draft: Any, states: Tensor, blocks: Blocks) -> Tensor | None:
    """Return the logits of the first draft token after each anchor, if this rank gets any."""
    size, device = blocks.length + (not blocks.anchor_first), states.device
    context = torch.arange(len(blocks.tokens), device=device)
    anchors = torch.tensor(blocks.tokens[blocks.start :], device=device)
    tokens = torch.full((len(anchors), size), blocks.mask_token, device=device)
    tokens[:, 0] = anchors
    positions = (context[blocks.start :, None] + torch.arange(size, device=device)).flatten()
    owners = context[blocks.start :].repeat_interleave(size)
    # A block sees the text before its anchor, and itself.
    seen = torch.cat([context < owners[:, None], owners == owners[:, None]], dim=1)
    distance = positions[:, None] - torch.cat([context, positions])

    edits = Edits()
    for layer in draft.model.layers:
        attention = _Attention(layer.self_attn, seen, distance)
        edits.replace(layer.self_attn.attn.impl, "do_kv_cache_update", attention.keep)
        edits.replace(layer.self_attn.attn, "forward", attention.attend)
    edits.commit()
    try:
        combined = draft.combine_hidden_states(states[: len(context)])
        draft.precompute_and_store_context_kv(combined, context, context)
        hidden = draft(input_ids=tokens.flatten(), positions=positions, inputs_embeds=None)
    finally:
        edits.undo()
    guessing = hidden.unflatten(0, (-1, size))[:, size - blocks.length].contiguous()
    logits = draft.compute_logits(guessing)
    if logits is not None and hasattr(draft, "markov_bias"):  # DSpark's
        bias = draft.markov_bias(draft.markov_embed(anchors))
        known = draft.map_draft_to_target(torch.arange(bias.shape[1], device=bias.device))
        logits[:, known] += bias
    return logits


class _Attention:
    def __init__(self, layer: Any, seen: Tensor, distance: Tensor) -> None:
        if getattr(layer, "causal", False):
            seen = seen & (distance >= 0)
        if window := getattr(layer, "sliding_window", None):
            seen = seen & (distance.abs() < window)
        self._size = layer.head_dim
        self._attend = partial(scaled_dot_product_attention, attn_mask=seen, scale=layer.scaling)

    def keep(self, _layer: Any, key: Tensor, value: Tensor, *_: Any, **__: Any) -> None:
        self._context = key.clone(), value.clone()

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (x.unflatten(1, (-1, self._size)) for x in (query, key, value))
        group = query.shape[1] // key.shape[1]
        key, value = (
            torch.cat([cached, own]).repeat_interleave(group, dim=1)
            for cached, own in zip(self._context, (key, value), strict=True)
        )
        attended = self._attend(*(x.transpose(0, 1) for x in (query, key, value)))
        return attended.transpose(0, 1).flatten(1)
