"""The two Triton kernels: `attend` walks splits of the cache, and `merge` joins their outputs.

An output tile is ROWS query rows of one KV head. Its rows are (token, query head) pairs, so one
pass over the cache serves every token and every head of the group.

The splits are stream-K's: the batch's contexts are laid end to end, counted in steps of TOKENS
keys, and cut into equal splits, with one program for each split and output tile. The kernel works
that out from the lengths on the device, so the load is even however ragged the batch, and a
captured launch stays right when the lengths change.

A request that lies within one split is written straight to the output. Any other leaves a partial
output in each of its splits, as in flash-decoding. A split has at most two: the end of one request
and the start of another.

A short window leaves nothing worth splitting. Then each request has its own program, and no merge.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# Where the running maximum starts. Finite, so that a row which sees no key never takes inf - inf.
FLOOR = tl.constexpr(-1e30)


@triton.jit
def _extent(
    query_len: tl.tensor, seq_len: tl.tensor, WINDOW: tl.constexpr, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first key that a request reads, and its steps: one at least if it has rows to write."""
    first_key = tl.maximum(seq_len - query_len + 1 - WINDOW, 0) if WINDOW else 0
    steps = tl.maximum((seq_len - first_key + TOKENS - 1) // TOKENS, 1)
    return first_key, tl.where(query_len > 0, steps, 0)


@triton.jit
def _load_query(
    starts: tl.tensor, live: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    """SIZE elements from each live start, as a tile that is zero elsewhere."""
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(starts[:, None] + columns, live[:, None] & (columns < SIZE), 0.0)


# The next two take no mask. On AMD a masked load is a branch, after which the compiler waits for
# the loads one by one. Keys past `stop` repeat the last one instead, and are masked in the scores.
@triton.jit
def _load_blocks(
    table: tl.tensor, key: tl.tensor, stop: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    return tl.load(table + tl.minimum(key, tl.maximum(stop - 1, 0)).to(tl.uint32) // BLOCK)


@triton.jit
def _load_cache(
    cache: tl.tuple, blocks: tl.tensor, key: tl.tensor, stop: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The keys, and the rest of what is cached for them: values, or MLA's rotary parts."""
    key_columns, rest_columns, block_stride, slot_stride = cache
    slots = (tl.minimum(key, stop - 1).to(tl.uint32) % BLOCK).to(tl.int32)
    offsets = (blocks.to(tl.int64) * block_stride + slots * slot_stride)[:, None]
    return tl.load(key_columns[None, :] + offsets), tl.load(rest_columns[None, :] + offsets)


@triton.jit
def _in_slices(tile: tl.tensor, SLICES: tl.constexpr) -> tl.tensor:
    """[rows, columns] as [SLICES, rows, columns / SLICES], which gives each warp its own columns.

    Otherwise Triton shares out the rows, and each warp holds 16 whole queries and reads every key.
    """
    if SLICES > 1:
        tile = tile.reshape(tile.shape[0], SLICES, tile.shape[1] // SLICES).permute(1, 0, 2)
    return tile


@triton.jit
def _scores(q: tl.tensor, k: tl.tensor, SLICES: tl.constexpr) -> tl.tensor:
    if SLICES > 1:
        scores = tl.sum(tl.dot(q, _in_slices(k, SLICES).permute(0, 2, 1)), 0)
    else:
        scores = tl.dot(q, tl.trans(k))
    return scores


@triton.jit
def _accumulate(
    acc: tl.tensor, decay: tl.tensor, weights: tl.tensor, v: tl.tensor, SLICES: tl.constexpr
) -> tl.tensor:
    if SLICES > 1:
        weights = weights[None, :, :].broadcast_to(SLICES, weights.shape[0], weights.shape[1])
        decay = decay[None, :]
    return tl.dot(weights, _in_slices(v, SLICES), acc * tl.expand_dims(decay, -1))


@triton.jit
def _partial_row(
    split: tl.tensor,
    opens: tl.tensor,
    out_tile: tl.tensor,
    out_tiles: tl.tensor,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """The scratch row of a split's partial output: the one that opens a request, or its other."""
    return ((2 * split + opens.to(tl.int32)) * out_tiles + out_tile) * ROWS


@triton.jit(do_not_specialize=["requests", "row_tiles", "table_stride"])
def attend(
    query: tl.tensor,
    query_rope: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    split_ranges: tl.tensor,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    block_table: tl.tensor,
    sinks: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    scale: tl.tensor,
    requests: tl.tensor,
    row_tiles: tl.tensor,
    table_stride: tl.tensor,
    query_token_stride: tl.tensor,
    query_head_stride: tl.tensor,
    rope_token_stride: tl.tensor,
    rope_head_stride: tl.tensor,
    block_stride: tl.tensor,
    slot_stride: tl.tensor,
    kv_head_stride: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROPE: tl.constexpr,
    ROPE_PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    SLICES: tl.constexpr,
    ROPE_SLICES: tl.constexpr,
    STAGES: tl.constexpr,
    SPLIT: tl.constexpr,
    SHORTEST_SPLIT: tl.constexpr,
    REQUESTS: tl.constexpr,
) -> None:
    """Grid: (output tiles, splits). With no `values` it is MLA: a key is a value and ROPE more."""
    out_tile, split = tl.program_id(0), tl.program_id(1)
    kv_head = out_tile // row_tiles
    first_row = out_tile % row_tiles * ROWS

    # Find the requests that this split covers. Its start and end, and theirs, count steps.
    first_request, last_request = split, split
    request_start, split_start = 0, 0
    if SPLIT:
        each = tl.arange(0, REQUESTS)
        real = each < requests
        first_tokens = tl.load(query_starts + each, real, 0)
        query_lens = tl.load(query_starts + each + 1, real, 0) - first_tokens
        _, all_steps = _extent(query_lens, tl.load(seq_lens + each, real, 0), WINDOW, TOKENS)
        total = tl.sum(all_steps)
        split_steps = tl.maximum((total - 1) // tl.num_programs(1) + 1, SHORTEST_SPLIT)
        split_start = split * split_steps
        split_end = tl.minimum(split_start + split_steps, total)
        ends = tl.cumsum(all_steps, 0)
        first_request = tl.sum((ends <= split_start).to(tl.int32))
        last_request = tl.sum((ends < split_end).to(tl.int32))
        request_start = tl.sum(tl.where(ends <= split_start, all_steps, 0))

    if key_scale is not None:
        scale *= tl.load(key_scale)
    # Padding columns repeat real ones. The query is zero there, and they are never stored.
    key_columns = kv_head.to(tl.int64) * kv_head_stride + tl.arange(0, PADDED) % SIZE
    rest = keys + SIZE + tl.arange(0, ROPE_PADDED) % ROPE if ROPE else values + key_columns
    cache = (keys + key_columns, rest, block_stride, slot_stride)

    # Hoisting out of this loop, which seldom repeats, would only take registers from the inner one.
    for request in tl.range(first_request, last_request + 1, disable_licm=True):
        first_token = tl.load(query_starts + request)
        query_len = tl.load(query_starts + request + 1) - first_token
        seq_len = tl.load(seq_lens + request)
        first_key, steps = _extent(query_len, seq_len, WINDOW, TOKENS)
        request_end = request_start + steps
        opens = request_start >= split_start
        if SPLIT and opens & (out_tile == 0):
            tl.store(split_ranges + 2 * request, split)
            tl.store(split_ranges + 2 * request + 1, (request_end - 1) // split_steps)

        if first_row < query_len * GROUP:
            start, stop = first_key, seq_len
            if SPLIT:
                start += tl.maximum(split_start - request_start, 0) * TOKENS
                stop = tl.minimum(first_key + (split_end - request_start) * TOKENS, seq_len)
            # The block numbers, the sinks and the query are asked for together, to wait only once.
            table = block_table + tl.cast(request, tl.int64) * table_stride
            key = start + tl.arange(0, TOKENS)
            blocks = _load_blocks(table, key, stop, BLOCK)
            rows = first_row + tl.arange(0, ROWS)
            live = rows < query_len * GROUP
            token = first_token + rows // GROUP
            head = kv_head * GROUP + rows % GROUP
            position = seq_len - query_len + rows // GROUP
            last_seen = position
            if not CAUSAL:
                last_seen = tl.zeros_like(position) + seq_len - 1
                if ROPE:
                    position = last_seen
                elif WINDOW:
                    last_seen = tl.minimum(last_seen, position + WINDOW - 1)
            if sinks is not None:
                sink = tl.load(sinks + head)
            q_at = query + token * query_token_stride + head * query_head_stride
            q = _in_slices(_load_query(q_at, live, SIZE, PADDED), SLICES)
            if ROPE:
                rope_at = query_rope + token * rope_token_stride + head * rope_head_stride
                q_rope = _in_slices(_load_query(rope_at, live, ROPE, ROPE_PADDED), ROPE_SLICES)

            # An online softmax in base 2. A sink is a key with no value, in the first split.
            running_max = tl.full([ROWS], FLOOR, tl.float32)
            running_sum = tl.zeros([ROWS], tl.float32)
            acc = _in_slices(tl.zeros([ROWS, PADDED], tl.float32), SLICES)
            if sinks is not None:
                sink = tl.where(opens, sink.to(tl.float32) * LOG2_E, -float("inf"))
                running_max = tl.maximum(running_max, sink)
                running_sum = tl.exp2(sink - running_max)

            # With one stage the keys are loaded a step ahead, into registers. With more, Triton
            # copies them ahead into shared memory. Either way the block numbers are a step
            # ahead of the keys, so that no load waits for another.
            AHEAD: tl.constexpr = TOKENS if STAGES == 1 else 0
            if AHEAD:
                # A request with no keys has no block to name, but the cache has a block 0.
                ahead = _load_cache(cache, tl.where(stop > 0, blocks, 0), key, stop, BLOCK)
                blocks = _load_blocks(table, key + AHEAD, stop, BLOCK)
            for step in tl.range(start, stop, TOKENS, num_stages=STAGES):
                key = step + tl.arange(0, TOKENS)
                loaded = _load_cache(cache, blocks, key + AHEAD, stop, BLOCK)
                blocks = _load_blocks(table, key + AHEAD + TOKENS, stop, BLOCK)
                if AHEAD:
                    loaded, ahead = ahead, loaded

                k, k_rest = loaded
                k, k_rest = k.to(q.dtype), k_rest.to(q.dtype)
                v = k if ROPE else k_rest
                scores = _scores(q, k, SLICES)
                if ROPE:
                    scores += _scores(q_rope, k_rest, ROPE_SLICES)
                if SOFT_CAP > 0:  # tanh(x) = 2 sigmoid(2x) - 1
                    scores = 2 * tl.sigmoid(scores * (2 * scale / SOFT_CAP)) - 1
                    scores *= SOFT_CAP * LOG2_E
                else:
                    scores *= scale * LOG2_E
                visible = key[None, :] <= last_seen[:, None]
                if WINDOW:
                    visible &= key[None, :] > position[:, None] - WINDOW
                scores = tl.where(visible, scores, -float("inf"))

                new_max = tl.maximum(running_max, tl.max(scores, 1))
                decay = tl.exp2(running_max - new_max)
                weights = tl.exp2(scores - new_max[:, None])
                running_sum = running_sum * decay + tl.sum(weights, 1)
                acc = _accumulate(acc, decay, weights.to(v.dtype), v, SLICES)
                running_max = new_max

            divisor = tl.where(running_sum > 0, running_sum, 1.0)
            row_lse = tl.where(running_sum > 0, running_max + tl.log2(divisor), -float("inf"))
            factor = 1 / divisor
            if value_scale is not None:
                factor *= tl.load(value_scale)
            if SLICES > 1:
                acc = acc.permute(1, 0, 2).reshape(ROWS, PADDED)
            result = (acc * factor[:, None]).to(q.dtype)
            columns = tl.arange(0, PADDED)[None, :]
            written = live[:, None] & (columns < SIZE)
            if not SPLIT or opens & (request_end <= split_end):
                at = token * HEADS + head
                tl.store(out + at[:, None] * SIZE + columns, result, written)
                if lse is not None:
                    tl.store(lse + at, row_lse / LOG2_E, live)
            else:
                at = _partial_row(split, opens, out_tile, tl.num_programs(0), ROWS)
                at += tl.arange(0, ROWS)
                tl.store(partial_out + at[:, None] * SIZE + columns, result, written)
                tl.store(partial_lse + at, row_lse, live)

        request_start = request_end


@triton.jit(do_not_specialize=["row_tiles"])
def merge(
    out: tl.tensor,
    lse: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    split_ranges: tl.tensor,
    query_starts: tl.tensor,
    row_tiles: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    SOME_ROWS: tl.constexpr,
    SOME_SPLITS: tl.constexpr,
    SOME_COLUMNS: tl.constexpr,
) -> None:
    """Grid: (requests, a KV head's rows in groups, KV heads x columns in groups)."""
    request, first_row = tl.program_id(0), tl.program_id(1) * SOME_ROWS
    kv_heads = HEADS // GROUP
    kv_head, column_group = tl.program_id(2) % kv_heads, tl.program_id(2) // kv_heads
    first_token = tl.load(query_starts + request)
    live_rows = (tl.load(query_starts + request + 1) - first_token) * GROUP
    first_split, last_split = (
        tl.load(split_ranges + 2 * request),
        tl.load(split_ranges + 2 * request + 1),
    )
    if (first_row >= live_rows) | (first_split == last_split):
        return

    out_tile = kv_head * row_tiles + first_row // ROWS
    rows = first_row + tl.arange(0, SOME_ROWS)
    live = rows < live_rows
    columns = column_group * SOME_COLUMNS + tl.arange(0, SOME_COLUMNS)
    running_max = tl.full([SOME_ROWS], FLOOR, tl.float32)
    running_sum = tl.zeros([SOME_ROWS], tl.float32)
    acc = tl.zeros([SOME_ROWS, SOME_COLUMNS], tl.float32)
    for next_split in range(first_split, last_split + 1, SOME_SPLITS):
        splits = next_split + tl.arange(0, SOME_SPLITS)[None, :]
        partials = _partial_row(splits, splits == first_split, out_tile, kv_heads * row_tiles, ROWS)
        partials += (rows % ROWS)[:, None]
        held = live[:, None] & (splits <= last_split)
        scores = tl.load(partial_lse + partials, held, -float("inf"))
        results = tl.load(
            partial_out + partials[:, :, None] * SIZE + columns[None, None, :],
            held[:, :, None] & (columns < SIZE)[None, None, :],
            0.0,
        )
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        decay = tl.exp2(running_max - new_max)
        weights = tl.exp2(scores - new_max[:, None])
        running_sum = running_sum * decay + tl.sum(weights, 1)
        acc = acc * decay[:, None] + tl.sum(weights[:, :, None] * results.to(tl.float32), 1)
        running_max = new_max

    divisor = tl.where(running_sum > 0, running_sum, 1.0)
    at = (first_token + rows // GROUP) * HEADS + kv_head * GROUP + rows % GROUP
    tl.store(
        out + at[:, None] * SIZE + columns[None, :],
        acc / divisor[:, None],
        live[:, None] & (columns < SIZE)[None, :],
    )
    if lse is not None:
        row_lse = tl.where(
            running_sum > 0, (running_max + tl.log2(divisor)) / LOG2_E, -float("inf")
        )
        tl.store(lse + at, row_lse, live & (column_group == 0))
