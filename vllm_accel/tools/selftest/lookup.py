"""The search for a match, as this card runs it, against plain Python."""

from collections.abc import Sequence

import torch

from vllm_accel.kernels.lookup.search import LONGEST_MATCH, match_of


def check() -> tuple[bool, str]:
    from vllm.platforms import current_platform

    from vllm_accel.platforms.catalog import current_card

    history = torch.randint(4, [3, 5000], generator=torch.Generator().manual_seed(0)).int()
    rows, lengths = [2, 0, 1], [4999, 40, 7001]  # The last has wrapped around.
    tensors = history, torch.tensor(rows), torch.tensor(lengths, dtype=torch.int32)
    on_the_card, places, ends = (tensor.to(current_platform.device_type) for tensor in tensors)
    sizes, distances = match_of(
        current_card().lookup_search()(on_the_card, places, ends, max(lengths))
    )
    texts = history.repeat(1, 2)[rows].tolist()
    expected = [match(text[:end][-5000:]) for text, end in zip(texts, lengths, strict=True)]
    right = list(zip(sizes.tolist(), distances.tolist(), strict=True)) == expected
    return right, f"its matches {'equal' if right else 'differ from'} those of plain Python"


def match(text: Sequence[int]) -> tuple[int, int]:
    """Return the length and the distance of the longest, then nearest, repeat of the text's end."""
    repeats = (
        (size, len(text) - end)
        for size in range(LONGEST_MATCH, 0, -1)
        for end in range(len(text) - 1, size - 1, -1)
        if text[end - size : end] == text[-size:]
    )
    return next(repeats, (0, 0))
