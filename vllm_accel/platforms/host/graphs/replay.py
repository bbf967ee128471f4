"""Runs a model's forward pass as a graph, whenever one fits its input."""

import functools
from collections.abc import Callable, Container
from typing import Any

import torch
from vllm.forward_context import get_forward_context

from vllm_accel.kernels.host.paged import RaggedBatch
from vllm_accel.log import get_logger
from vllm_accel.platforms.host.graphs.graph import Graph, Inputs, InUse
from vllm_accel.platforms.host.graphs.recording import Obstacle

logger = get_logger(__name__)

# The sizes that graphs are recorded at: primes, which no model has among its dimensions. The larger
# graph holds a server's whole step, but takes seconds to record, so it waits for a long prompt.
TOKENS, REQUESTS = (263, 2053), 269

Layout = tuple[tuple[str, tuple[int, ...], torch.dtype], ...]
"""The name, padded shape and type of each input."""


def with_graphs(
    forward: Callable[..., Any], for_each_request: Container[str] = ()
) -> Callable[..., Any]:
    """Wrap a model's forward, which must be fit for CUDA graphs, as all of vLLM's are.

    Its inputs have a row for each token, apart from those named in `for_each_request`.
    """
    graphs: dict[Layout, Graph | None] = {}

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        inputs = {name: value for name, value in kwargs.items() if value is not None}
        metadata = get_forward_context().attn_metadata
        fit = None if args else _fit(inputs, for_each_request, metadata)
        if fit:
            layout, in_use = fit
            if layout not in graphs:
                graphs[layout] = _record(functools.partial(forward, **kwargs), layout, in_use)
            if graph := graphs[layout]:
                return graph(inputs, in_use, metadata)
        return forward(*args, **kwargs)

    return run


def _fit(
    inputs: dict[str, Any], for_each_request: Container[str], metadata: Any
) -> tuple[Layout, InUse] | None:
    batches = list(metadata.values()) if isinstance(metadata, dict) else []
    if not batches or not all(isinstance(b, RaggedBatch) and b.causal for b in batches):
        return None
    batch = batches[0]
    tokens, requests = batch.slots.shape[0], batch.context_lengths.shape[0]
    padded_tokens = next((size for size in TOKENS if size > tokens), None)
    if padded_tokens is None:
        return None
    layout, in_use = [], {padded_tokens: tokens}
    for name, tensor in inputs.items():
        if not (torch.is_tensor(tensor) and tensor.dim()):
            return None
        padded, rows = (REQUESTS, requests) if name in for_each_request else (padded_tokens, tokens)
        shape = list(tensor.shape)
        counting = -1 if name == "positions" else 0  # M-RoPE has three rows of them.
        if shape[counting] != rows or rows >= padded:
            return None
        shape[counting], in_use[padded] = padded, rows
        layout.append((name, tuple(shape), tensor.dtype))
    return tuple(layout), in_use


def _record(forward: Callable[..., Any], layout: Layout, in_use: InUse) -> Graph | None:
    padded: Inputs = {name: torch.zeros(shape, dtype=dtype) for name, shape, dtype in layout}
    try:
        return Graph(forward, padded, in_use)
    # The latter, for one, from a model whose own buffers are too short for the padding.
    except (Obstacle, RuntimeError) as obstacle:
        logger.info("This model runs eagerly, since a graph cannot replay it: %s", obstacle)
        return None
