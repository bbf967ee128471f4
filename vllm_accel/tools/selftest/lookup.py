"""The search for a match, as this card runs it."""

import torch


def check() -> tuple[bool, str]:
    from vllm.platforms import current_platform

    from vllm_accel.kernels.lookup.search import search
    from vllm_accel.platforms.catalog import current_card

    device = torch.device(current_platform.device_type)
    history = torch.randint(4, [3, 5000], generator=torch.Generator().manual_seed(0)).int()
    tensors = history, torch.tensor([2, 0, 1]), torch.tensor([4999, 2, 7001], dtype=torch.int32)
    texts, rows, lengths = (each.to(device) for each in tensors)
    found = current_card().lookup_search()(texts, rows, lengths, 7001)
    right = found.tolist() == search(*tensors, 7001).tolist()
    return right, f"it finds {'the same' if right else 'other'} matches as torch on the CPU"
