"""Several cards: gloo for the vendor's collectives, and forks for the workers."""

from functools import wraps

import torch
import torch.distributed as dist
import wrapt

from tests.simulated.any_card.graphs import kernel
from tests.simulated.any_card.memory import on_card, tensors_in

COLLECTIVES = (
    *("all_reduce", "all_gather", "all_gather_into_tensor", "reduce_scatter_tensor"),
    *("all_to_all_single", "broadcast", "gather"),
)


def install():
    """Call before vLLM is imported."""
    init, new = dist.init_process_group, dist.new_group

    def new_group(ranks=None, backend=None, pg_options=None, device_id=None, **rest):
        return new(ranks, backend="gloo", **rest)

    dist.init_process_group = lambda backend=None, device_id=None, **rest: init("gloo", **rest)
    dist.new_group = new_group
    for name in COLLECTIVES:
        setattr(dist, name, _captured_on_the_card(getattr(dist, name)))
    wrapt.register_post_import_hook(_keep_forking, "vllm.utils.system_utils")


def _captured_on_the_card(collective):
    launch = kernel(collective)

    @wraps(collective)
    def call(*args, **kwargs):
        with torch._C.DisableTorchFunction():
            is_the_cards = any(map(on_card, tensors_in([*args, *kwargs.values()])))
        return (launch if is_the_cards else collective)(*args, **kwargs)

    return call


def _keep_forking(system_utils):
    """A spawned process would have no card."""
    system_utils._maybe_force_spawn = lambda: None
