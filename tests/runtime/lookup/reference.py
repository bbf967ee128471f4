"""Lookup and a windowed draft, as plainly as they can be said."""

from dataclasses import dataclass

import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.support.eagle3 import Eagle3
from vllm_accel.kernels.lookup.search import LONGEST_MATCH


def copied(known, count, shortest=2):
    """By default, the copy that lookup proposes before it has learnt anything."""
    for size in range(LONGEST_MATCH, shortest - 1, -1):
        for end in range(len(known) - 1, size - 1, -1):
            if known[end - size : end] == known[-size:]:
                return (known[end:] * count)[:count]
    return None


@dataclass
class Windowed(Eagle3):
    window: int = 0

    def attend(self, query, key, value, scale):
        distance = torch.arange(len(query))[:, None] - torch.arange(len(key))
        by_head = (each.transpose(0, 1) for each in (query, key, value))
        seen = (distance >= 0) & (distance < self.window)
        output = scaled_dot_product_attention(*by_head, seen, scale=scale, enable_gqa=True)
        return output.transpose(0, 1).flatten(1)
