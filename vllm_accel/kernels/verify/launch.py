"""Launches the verify kernels. Nothing here allocates, synchronises or reads a length."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from vllm_accel.kernels.verify import programs
from vllm_accel.kernels.verify.inputs import Batch, CachedLayer
from vllm_accel.kernels.verify.tiles import LONGEST_UNSPLIT, Tile, tiles_for

# Smaller batches share one compiled kernel.
_REQUESTS_AT_LEAST = 256
_MERGE_PAIRS = 64  # (row, split) pairs that a merging program loads at once
_MERGE_COLUMNS = 128


@dataclass(frozen=True)
class Gpu:
    arch: str  # gfx942, sm90
    compute_units: int
    tuned: tuple[Tile, ...] = ()  # for one size of head; each replaces the tile of as many rows

    def tiles(self, size: int) -> list[Tile]:
        by_rows = {tile.rows: tile for tile in self.tuned}
        return [by_rows.get(tile.rows, tile) for tile in tiles_for(self.arch, size)]

    def tile(self, size: int, rows: int) -> Tile:
        """Choose the smallest tile that holds the rows, or else the largest, to be repeated."""
        tiles = self.tiles(size)
        return next((tile for tile in tiles if tile.rows >= rows), tiles[-1])

    def longest_queries(self, size: int, group: int, lengths: Iterable[int]) -> dict[Tile, int]:
        """Map each tile that these query lengths reach to the longest that reaches it."""
        return {self.tile(size, group * tokens): tokens for tokens in sorted(lengths)}

    @classmethod
    def from_device(cls, device: torch.device) -> "Gpu":
        if device.type == "cpu":  # The interpreter: few units, but enough to split a context.
            return cls("gfx942", 2)
        card = torch.cuda.get_device_properties(device)
        arch = (
            card.gcnArchName.split(":")[0] if torch.version.hip else f"sm{card.major}{card.minor}"
        )
        return cls(arch, card.multi_processor_count)


class Scratch:
    """Room for the partial outputs of split requests. Launches on one stream may share it.

    There are two for each program that the card holds, whatever the batch and the context.
    """

    def __init__(
        self, card: Gpu, size: int, max_requests: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        rows = 2 * card.compute_units * max(tile.rows * tile.resident for tile in card.tiles(size))
        self.card = card
        self.partial_out = torch.empty(rows, size, dtype=dtype, device=device)
        self.partial_lse = torch.empty(rows, dtype=torch.float32, device=device)
        self.split_ranges = torch.empty(max_requests, 2, dtype=torch.int32, device=device)


def verify_attention(
    query: torch.Tensor,
    layer: CachedLayer,
    batch: Batch,
    scratch: Scratch,
    out: torch.Tensor,
    *,
    query_rope: torch.Tensor | None = None,
    lse: torch.Tensor | None = None,
) -> None:
    """Write attention to `out`, and the natural log of each softmax's sum to `lse`.

    `query` and `out` are [tokens, heads, size] and `lse` is [tokens, heads]. MLA also takes
    `query_rope`, [tokens, heads, rotary size]. A token that sees no key gets zeros and -inf. Tokens
    that belong to no request are left as they were.
    """
    _, heads, size = query.shape
    _, block_size, kv_heads, _ = layer.keys.shape
    requests = batch.seq_lens.shape[0]
    _check(query, layer, requests, scratch, out)
    if requests == 0 or batch.max_query_len == 0:
        return

    card = scratch.card
    group = heads // kv_heads
    rows = group * batch.max_query_len
    tile = card.tile(size, rows)
    row_tiles = _ceil_div(rows, tile.rows)
    out_tiles = kv_heads * row_tiles
    split = not 0 < layer.window <= LONGEST_UNSPLIT
    splits = max(card.compute_units * tile.resident // out_tiles, 1) if split else requests
    rope = 0 if query_rope is None else query_rope.shape[2]
    results = (
        out,
        lse,
        scratch.partial_out,
        scratch.partial_lse,
        scratch.split_ranges,
        batch.query_starts,
    )
    shape = {"HEADS": heads, "GROUP": group, "SIZE": size, "ROWS": tile.rows}
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    if card.arch.startswith("gfx9"):
        # Hold the registers to what lets `resident` programs share a unit's four SIMDs. The
        # 32-wide matrix instruction would leave warps without rows of their own.
        options |= {"waves_per_eu": tile.resident * tile.warps // 4, "matrix_instr_nonkdim": 16}

    programs.attend[out_tiles, splits](
        query,
        query_rope,
        _unbounded(layer.keys),
        None if layer.values is None else _unbounded(layer.values),
        *results,
        batch.seq_lens,
        batch.block_table,
        layer.sinks,
        layer.key_scale,
        layer.value_scale,
        layer.scale,
        requests,
        row_tiles,
        batch.block_table.stride(0),
        *query.stride()[:2],
        *((0, 0) if query_rope is None else query_rope.stride()[:2]),
        *layer.keys.stride()[:3],
        **shape,
        PADDED=_padded(size),
        ROPE=rope,
        ROPE_PADDED=_padded(rope),
        BLOCK=block_size,
        WINDOW=layer.window,
        CAUSAL=batch.causal,
        SOFT_CAP=layer.soft_cap,
        TOKENS=tile.tokens,
        SLICES=tile.slices,
        ROPE_SLICES=min(tile.slices, _padded(rope) // 16),
        STAGES=tile.stages,
        SPLIT=split,
        SHORTEST_SPLIT=_ceil_div(tile.shortest_split, tile.tokens),
        REQUESTS=max(_padded(requests), _REQUESTS_AT_LEAST),
        **options,
    )
    if splits == 1 or not split:
        return

    # Few requests mean many splits of few rows, and many requests the reverse.
    some_splits = next((count for count in (4, 16) if splits <= count * requests), _MERGE_PAIRS)
    some_rows = _MERGE_PAIRS // some_splits
    columns = min(_padded(size), _MERGE_COLUMNS)
    programs.merge[requests, _ceil_div(rows, some_rows), kv_heads * _ceil_div(size, columns)](
        *results,
        row_tiles,
        **shape,
        SOME_ROWS=some_rows,
        SOME_SPLITS=some_splits,
        SOME_COLUMNS=columns,
    )


def _check(
    query: torch.Tensor, layer: CachedLayer, requests: int, scratch: Scratch, out: torch.Tensor
) -> None:
    """Refuse what the kernels would answer by reading or writing the wrong memory."""
    if query.stride(2) != 1 or layer.keys.stride(3) != 1 or not out.is_contiguous():
        raise ValueError(
            "The output, and the last axis of the query and the cache, must be contiguous."
        )
    if layer.values is not None and layer.values.stride() != layer.keys.stride():
        raise ValueError("Keys and values must have the same strides.")
    room, made_for = scratch.split_ranges.shape[0], scratch.partial_out
    if requests > room or (made_for.shape[1], made_for.dtype) != (query.shape[2], query.dtype):
        raise ValueError(
            f"The scratch is for {room} requests of size {made_for.shape[1]} in {made_for.dtype}, "
            f"not {requests} of size {query.shape[2]} in {query.dtype}."
        )


def _unbounded(cache: torch.Tensor) -> torch.Tensor:
    """Mark the cache as too large for 32-bit addressing.

    On AMD, Triton compiles a different kernel for tensors under 2 GiB. A real cache is seldom one,
    and the self-test, whose cache is small, must run the code that will serve.
    """
    view = cache.detach()
    view.ptr_range = lambda: 2**31  # type: ignore[attr-defined]
    return view


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _padded(size: int) -> int:
    """Round up to a power of two that a matrix instruction takes."""
    return max(1 << (size - 1).bit_length(), 16)
