"""Where a tensor lies. All are the CPU's, so each storage carries a mark."""

import torch

CARD = torch.device("cpu", 0)  # Not equal to a tensor's own "cpu", so `.to(CARD)` copies.


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from tensors_in(value)


def on_card(tensor):
    return getattr(tensor.untyped_storage(), "place", None) == "card"


def is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "place", None) == "pinned"


def placed(result, place, inputs=()):
    """Mark the new tensors in an operator's result as "card" or "pinned", and return it."""
    old = [tensor.untyped_storage() for tensor in inputs]
    for tensor in tensors_in([result]):
        storage = tensor.untyped_storage()
        if not any(storage is other for other in old):
            storage.place = place
    return result


def mapped_to_card(tensor):
    """Return the card's view of pinned memory, as unified addressing gives."""
    return placed(torch.from_numpy(tensor.view(torch.uint8).numpy()).view(tensor.dtype), "card")
