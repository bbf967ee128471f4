"""The card's operator that lays out a draft's inputs, in plain torch."""

import torch


def copy_and_expand_inputs(
    tokens, positions, sampled, starts, ends, pad, mask, slots, shift, total
):
    """Each request's accepted tokens, then its sampled one and masks, then its rejected places."""
    rows, new, of_states = [], [], []  # A row is a token, a position, rejected, masked.
    for index, last in enumerate(ends.tolist()):
        start, stop = starts[index : index + 2].tolist()
        text = [*tokens[start + shift : last + 1].tolist(), int(sampled[index])]
        new += range(len(rows) + len(text) - 1, len(rows) + len(text) - 1 + slots)
        of_states += range(len(rows), len(rows) + stop - start)
        for n, token in enumerate(text + [mask] * (slots - 1)):
            rows.append((token, int(positions[start]) + n, False, n >= len(text)))
        rows += [(pad, 0, True, False)] * (stop - last - 1)
    assert len(rows) == total
    columns = *zip(*rows, strict=True), new, of_states
    types = torch.int32, torch.int32, torch.int8, torch.int8, torch.int32, torch.int32
    return tuple(torch.tensor(each, dtype=kind) for each, kind in zip(columns, types, strict=True))
