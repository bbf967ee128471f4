"""Streams and events. Kernels run at once, but a copy to the host arrives as late as it may.

Until the host has waited for it, the copy's target holds poison.
"""

import threading
import time
from contextlib import nullcontext

import torch

from tests.simulated.any_card.graphs import forbid_in_capture
from tests.simulated.any_card.memory import CARD

POISON = -99  # vLLM takes -1 for padding, and would pass over it.

_in_flight = {}  # In order of launch, from a copy's key to its target and its values.
_thread = threading.local()
_arriving = threading.Lock()


def copy_to_host(target, source):
    """Start a non-blocking copy on the current stream."""
    values = source.clone()
    if target.is_floating_point():
        target.fill_(torch.nan)
    else:
        target.copy_(POISON if target.dtype.is_signed else ~values)
    _in_flight[key := object()] = target.detach(), values
    current_stream().follow({key})
    return target


def _deliver(copies):
    with _arriving, torch.inference_mode(), torch._C.DisableTorchFunction():
        for key in [key for key in list(_in_flight) if key in copies]:
            target, values = _in_flight.pop(key)
            target.copy_(values)


class _Marker:
    """A point in the card's work, and the copies that are over once it is reached."""

    device = CARD

    def __init__(self, *_, **__):
        self.copies = set()

    def synchronize(self):
        forbid_in_capture(f"{type(self).__name__}.synchronize")
        _deliver(self.copies)

    def query(self):
        self.synchronize()
        return True


class Event(_Marker):
    def record(self, stream=None):
        self.copies, self.time = (stream or current_stream()).copies, time.perf_counter()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


class Stream(_Marker):
    cuda_stream = npu_stream = 0

    def follow(self, copies):
        self.copies = {key for key in self.copies | copies if key in _in_flight}

    def wait_stream(self, other):
        self.follow(other.copies)

    wait_event = wait_stream

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def __enter__(self):
        _thread.outer = [*getattr(_thread, "outer", ()), current_stream()]
        set_stream(self)
        return self

    def __exit__(self, *_):
        set_stream(_thread.outer.pop())


_DEFAULT = Stream()


def default_stream(device=None):
    return _DEFAULT


def current_stream(device=None):
    return getattr(_thread, "stream", _DEFAULT)


def set_stream(stream):
    _thread.stream = stream


def stream(stream):
    return stream or nullcontext()


def synchronize(device=None):
    forbid_in_capture("synchronize")
    _deliver(set(_in_flight))


def install(*modules):
    """Replace what these modules, such as `torch.cuda` and `torch.accelerator`, have of streams."""
    for module in modules:
        for each in (
            Event,
            Stream,
            default_stream,
            current_stream,
            set_stream,
            stream,
            synchronize,
        ):
            if hasattr(module, each.__name__):
                setattr(module, each.__name__, each)
