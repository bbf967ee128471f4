"""ACL graphs, whose attention calls take their lengths from the host.

Such a call is captured as a task, after a wait for an event. The host starts a replay, and then
gives each task its new arguments and records that event.
"""

from collections import deque

import torch
import torch_npu
import wrapt

from tests.simulated.any_card import graphs

_queued = deque()  # The kernels of a replay that has not reached its end.


class NPUGraph(graphs.Graph):
    def run(self):
        assert not _queued, "A card would hang: the last replay still waits for an update."
        _queued.extend(self.kernels)
        _resume()


class ExternalEvent:
    recorded = False

    def wait(self, stream=None):
        graphs.being_captured().kernels.append(self)

    def reset(self, stream=None):
        graphs.being_captured().kernels.append(lambda: setattr(self, "recorded", False))

    def record(self, stream=None):
        self.recorded = True
        _resume()


class Task(graphs.Graph):
    """A part of a graph that can be captured anew."""

    is_updated = False

    def capture_begin(self):
        self.reset()
        super().capture_begin()
        graphs.COUNTS.captures -= 1  # It is no graph of its own.


def _resume():
    ready = graphs.Graph()
    while _queued and getattr(_queued[0], "recorded", True):
        if not isinstance(launch := _queued.popleft(), ExternalEvent):
            ready.kernels.append(launch)
    ready.run()


def graph_task_group_begin(stream):
    graphs.being_captured().kernels.append((task := Task()).run)
    task.capture_begin()


def graph_task_group_end(stream):
    (task := graphs.being_captured()).capture_end()
    return task


def graph_task_update_begin(stream, task):
    task.is_updated = True
    task.capture_begin()


def into_out(attention):
    """Make an attention operator's `.out` overload, which an update records and does not run."""

    def run(*args, out, workspace=None, **options):
        if not getattr(graphs.being_captured(), "is_updated", False):
            out[0].copy_(attention(*args, **options)[0])
        return tuple(out)

    return run


def install():
    npu = torch.npu
    npu.NPUGraph, npu.graph, npu.ExternalEvent = NPUGraph, graphs.capture, ExternalEvent
    npu.graph_task_group_begin = graph_task_group_begin
    npu.graph_task_update_begin = graph_task_update_begin
    npu.graph_task_group_end = npu.graph_task_update_end = graph_task_group_end
    npu.graph_pool_handle = lambda: (0, 1)
    npu.is_current_stream_capturing = lambda: graphs.being_captured() is not None
    torch_npu._C._weak_ref_tensor = lambda tensor: tensor
    wrapt.register_post_import_hook(_leave_uncompiled, "vllm.compilation.decorators")
    wrapt.register_post_import_hook(
        lambda module: graphs.count_steps(module.NPUWorker), "vllm_ascend.worker.worker"
    )


def _leave_uncompiled(decorators):
    """Before 0.35, vllm-ascend has graphs only with torch.compile, and its compiler needs CANN."""
    decorators._should_ignore_torch_compile = lambda cls: True
