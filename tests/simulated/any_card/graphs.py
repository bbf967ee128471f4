"""Graph capture and replay.

A graph is the kernels that were launched during capture, with their very addresses and host
scalars. A replay runs no Python of vLLM's or ours. Unlike a card, capture also runs each kernel,
because that is how the shapes of its results become known.
"""

from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps

import torch
import wrapt
from torch.utils._pytree import tree_map_only

from tests.simulated.any_card.memory import placed, tensors_in

_open = []


@dataclass
class Step:
    """One step of a worker."""

    tokens: list[int]
    """How many were scheduled for each request."""
    target_replays: int = 0
    """0 outside the graphs, 1 in a full graph, and more in a piecewise one."""
    draft_replays: int = 0


@dataclass
class Counts:
    captures: int = 0
    replays: int = 0
    steps: list[Step] = field(default_factory=list)

    @property
    def outside_graphs(self):
        return [step for step in self.steps if not step.target_replays]


COUNTS = Counts()
"""Of this process."""


class CaptureError(RuntimeError):
    """Something was done during capture that a card does not permit."""


class Graph:
    """Stands in for `torch.cuda.CUDAGraph` and `torch.npu.NPUGraph`."""

    def __init__(self, *_, **__):
        self.kernels = []

    def capture_begin(self, *_, **__):
        COUNTS.captures += 1
        _open.append(self)

    def capture_end(self):
        _open.remove(self)

    def replay(self):
        COUNTS.replays += 1
        self.run()

    def run(self):
        with torch.inference_mode(), torch._C.DisableTorchFunction():
            for launch in self.kernels:
                launch()

    def reset(self):
        self.kernels.clear()


@contextmanager
def capture(graph, *_, **__):
    """Stands in for `torch.cuda.graph` and `torch.npu.graph`."""
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


def being_captured():
    """Return the graph that is being captured, if any."""
    return _open[-1] if _open else None


def forbid_in_capture(what):
    if _open:
        raise CaptureError(f"{what} waits for the device, which is not permitted during capture")


def record(function, args, kwargs, result):
    """Add a call that has just run to the open graph. A replay writes to the same result."""
    with torch._C.DisableTorchFunction():  # An alias keeps the address, whatever its owner does.
        args, kwargs, result = tree_map_only(torch.Tensor, torch.detach, (args, kwargs, result))

    def launch():
        again = function(*args, **kwargs)
        for old, new in zip(tensors_in([result]), tensors_in([again]), strict=True):
            if old.data_ptr() != new.data_ptr():
                old.copy_(new)

    _open[-1].kernels.append(launch)


def kernel(function):
    """Make a Python function one kernel: it may read the card's tensors, and is captured whole."""

    @wraps(function)
    def launch(*args, **kwargs):
        if not torch._C._is_torch_function_mode_enabled():  # It is part of another kernel.
            return function(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            result = function(*args, **kwargs)
            placed(result, "card", tensors_in([*args, *kwargs.values()]))
        if _open:
            record(function, args, kwargs, result)
        return result

    return launch


def capture_triton():
    """Make each launch in Triton's interpreter a kernel. Call after any other change to it."""
    from triton.runtime.interpreter import InterpretedFunction

    launch = kernel(InterpretedFunction.run)

    def run(function, *args, grid, **kwargs):
        if callable(grid):  # A compiled launch shows it the real tensors, and Mamba's needs that.
            grid = grid(dict(zip(function.arg_names, args, strict=False)) | kwargs)
        return launch(function, *args, grid=grid, **kwargs)

    InterpretedFunction.run = run


def count_steps(worker_class):
    """List in `COUNTS.steps` each step that such a worker takes after its warm-up."""

    def execute(method, _, args, kwargs):
        before, scheduled = COUNTS.replays, args[0] if args else kwargs["scheduler_output"]
        output = method(*args, **kwargs)
        if tokens := list(scheduled.num_scheduled_tokens.values()):
            COUNTS.steps.append(Step(tokens, COUNTS.replays - before))
        return output

    def sample(method, _, args, kwargs):
        before, output = COUNTS.replays, method(*args, **kwargs)
        for step in COUNTS.steps[-1:]:
            step.draft_replays += COUNTS.replays - before
        return output

    def warm_up(method, _, args, kwargs):
        result = method(*args, **kwargs)
        COUNTS.steps.clear()
        return result

    wrapt.wrap_function_wrapper(worker_class, "execute_model", execute)
    wrapt.wrap_function_wrapper(worker_class, "sample_tokens", sample)
    wrapt.wrap_function_wrapper(worker_class, "compile_or_warm_up_model", warm_up)
