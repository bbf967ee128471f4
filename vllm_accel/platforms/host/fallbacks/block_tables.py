"""Maintains the block tables. vLLM passes these by address, one for each group of layers."""

import ctypes
from typing import Any

import numpy as np

from vllm_accel.platforms.host.fallbacks.inputs import spans
from vllm_accel.platforms.host.fallbacks.registry import Array, replaces


def _table_row(addresses: Array, widths: Array, group: int, row: int) -> Array:
    width = widths.item(group)
    memory = (ctypes.c_int32 * width).from_address(addresses.item(group) + 4 * width * row)
    return np.frombuffer(memory, np.int32)


@replaces("worker.gpu.buffer_utils._apply_write_kernel", ignoring=["MULTI_GROUP"])
def apply_staged_writes(
    grid: tuple[int, int],
    output: Array,
    output_stride: Any,
    write_indices: Array,
    write_starts: Array,
    write_contents: Array,
    write_cu_lens: Array,
    write_group_ids: Array | None,
) -> None:
    begin = 0
    for write, end in enumerate(write_cu_lens[: grid[0]].tolist()):
        row, start = write_indices.item(write), write_starts.item(write)
        if write_group_ids is None:
            target = output.reshape(-1)[row * output_stride :]
        else:
            target = _table_row(output, output_stride.numpy(), write_group_ids.item(write), row)
        target[start : start + end - begin] = write_contents[begin:end]
        begin = end


@replaces("worker.gpu.block_table._gather_block_tables_kernel")
def gather_block_tables(
    grid: tuple[int, int],
    batch_idx_to_req_idx: Array,
    src_block_table_ptrs: Array,
    dst_block_table_ptrs: Array,
    block_table_strides: Array,
    num_blocks: Array,
    num_reqs: int,
    num_computed_tokens: Array,
    sliding_window_reach: Array,
    block_sizes: Array,
    MASK_SLIDING_WINDOW: bool,
) -> None:
    for group in range(grid[0]):
        for request in range(grid[1]):
            target = _table_row(dst_block_table_ptrs, block_table_strides, group, request)
            if request >= num_reqs:
                target[:] = 0
                continue
            row = batch_idx_to_req_idx.item(request)
            used = num_blocks.item(group, row)
            target[:used] = _table_row(src_block_table_ptrs, block_table_strides, group, row)[:used]
            if MASK_SLIDING_WINDOW and (reach := sliding_window_reach.item(group)):
                passed = max(num_computed_tokens.item(row) - reach, 0) // block_sizes.item(group)
                target[: min(passed, used)] = 0


@replaces(
    "worker.gpu.block_table._compute_slot_mappings_kernel",
    ignoring=["max_num_tokens", "dcp_sharded", "cp_rank", "CP_INTERLEAVE"],
)
def find_slots(
    grid: tuple[int, int],
    idx_mapping: Array,
    query_start_loc: Array,
    pos: Array,
    block_table_ptrs: Array,
    block_table_strides: Array,
    block_sizes: Array,
    slot_mapping_enabled: Array,
    slot_mappings: Array,
    CP_SIZE: int,
    PAD_ID: int,
) -> Any:
    if CP_SIZE != 1:
        return NotImplemented
    for group in range(grid[0]):
        slots, size = slot_mappings[group], block_sizes.item(group)
        slots[:] = PAD_ID
        for _, row, start, end in spans(idx_mapping, query_start_loc):
            if row >= 0 and slot_mapping_enabled.item(group):
                blocks = _table_row(block_table_ptrs, block_table_strides, group, row)
                slots[start:end] = [
                    blocks.item(p // size) * size + p % size for p in pos[start:end].tolist()
                ]
    return None
