"""Views of one tensor, as vLLM's model runners make them for the layers that share it."""

import pytest
import torch
from vllm_accel.patches.shared_cache_layout import align

from vllm_accel.findings import Refused

BLOCKS = 6


def memory():
    """Each element holds its own address."""
    return torch.arange(BLOCKS * 2 * 16 * 2 * 8)


def addresses(block):
    return sorted(block.flatten().tolist())


@pytest.mark.parametrize("kernel_blocks", [1, 2])
@pytest.mark.parametrize("heads_first", [False, True])
def test_a_block_id_means_the_same_memory_to_each_layer(kernel_blocks, heads_first):
    raw, tokens = memory(), 16 // kernel_blocks
    split = raw.view(2, BLOCKS, 16, 2, 8)
    by_block = raw.view(-1, 2, tokens, 2, 8)
    if heads_first:
        by_block = raw.view(-1, 2, 2, tokens, 8).transpose(2, 3)
    align({"draft": split, "target": [by_block]})
    assert split.is_contiguous()
    for block, pieces in enumerate(by_block.split(kernel_blocks)):
        assert addresses(pieces) == addresses(split[:, block])


def test_layers_that_agree_are_left_alone():
    raw = memory()
    views = {"dense": raw.view(BLOCKS, 2, 16, 2, 8), "MLA": raw.view(BLOCKS, 16, 32)}
    beside_mamba = raw.view(BLOCKS, 2, 16, 2, 8).transpose(0, 1)
    align(views | {"restrided": beside_mamba, "Mamba": [raw.view(BLOCKS, -1)]})
    assert all(view.is_contiguous() for view in views.values())


def test_a_layout_without_separate_keys_and_values_is_refused():
    raw = memory()
    with pytest.raises(Refused, match="draft and target share KV cache memory"):
        align({"target": raw.view(2, BLOCKS, 16, 2, 8), "draft": raw.view(BLOCKS, 16, 32)})
