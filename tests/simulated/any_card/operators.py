"""torch's operators on a card that is made of the CPU."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from tests.simulated.any_card import graphs, streams
from tests.simulated.any_card.memory import CARD, is_pinned, on_card, placed, tensors_in

HOST = torch.device("cpu")
_DEVICE = torch.Tensor.device.__get__
# The host needs their values, or the size of their result depends on values.
_WAITING = {
    *("item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__index__", "__float__"),
    *("__contains__", "equal", "allclose", "nonzero", "argwhere", "masked_select", "unique"),
    *("unique_consecutive", "bincount"),
}
_NO_KERNEL = {
    *("empty", "empty_like", "new_empty", "empty_strided", "record_stream", "__get__", "__set__"),
    *("squeeze_", "unsqueeze_", "t_", "transpose_", "as_strided_", "resize_", "set_"),
}
_python_operators = set()


class Card(TorchFunctionMode):
    """Within it, the vendor's device is the CPU, with a memory of its own.

    Transfers copy, a non-blocking one to the host arrives late, and an open graph captures what
    runs on the card. A vendor's subclass sets `device_type`.
    """

    device_type: str

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            return CARD if func == _DEVICE and on_card(args[0]) else func(*args)
        if func is torch.device:
            return self.mapped(func(*args, **kwargs))
        if name in ("to", "cpu", self.device_type) and isinstance(args[0], torch.Tensor):
            return self._transfer(name, *args, **kwargs)
        if name == "pin_memory":
            return args[0] if is_pinned(args[0]) else placed(args[0].clone(), "pinned")
        if name == "is_pinned":  # torch would start the real driver to ask.
            return True
        if func is torch.Tensor.copy_:
            return _copy(*args, **kwargs)
        if name.partition(".")[0] in _python_operators and _is_vllms(func):
            return func(*args, **kwargs)  # Only what it launches is captured.

        inputs = list(tensors_in([*args, *kwargs.values()]))
        pinned, device = kwargs.pop("pin_memory", False), kwargs.get("device")
        if device is not None:
            device = kwargs["device"] = self.mapped(device)
        elif func in _device._device_constructors():
            device = _device.CURRENT_DEVICE
        if not (any(map(on_card, inputs)) if device is None else device == CARD):
            result = func(*args, **kwargs)
            return placed(result, "pinned", inputs) if pinned else result
        if _waits(name, args, kwargs):
            _wait(name)
        return _launch(func, args, kwargs, inputs)

    def mapped(self, device):
        named = isinstance(device, str | torch.device) and str(device).startswith(self.device_type)
        return CARD if named or type(device) is int or device == "cpu:0" else device

    def _transfer(self, name, source, *args, copy=False, **kwargs):
        if name != "to":
            kwargs["device"], args = HOST if name == "cpu" else CARD, ()
        if args and isinstance(args[0], torch.Tensor):
            other = args[0]
            args = CARD if on_card(other) else other.device, other.dtype, *args[1:]
        args = [self.mapped(each) for each in args]
        kwargs |= {"device": self.mapped(kwargs["device"])} if "device" in kwargs else {}
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        options = {"dtype": dtype or source.dtype, "memory_format": layout or torch.preserve_format}
        here = CARD if on_card(source) else source.device
        if device not in (None, here) and "meta" in (device.type, here.type):
            return source.to(device, **options)
        if device not in (None, here):
            target = torch.empty_like(source, **options)
            place = "card" if device == CARD else "pinned" if non_blocking else None
            return _copy(placed(target, place), source, non_blocking)
        if here != CARD:
            return source.to(copy=copy, **options)
        return _launch(torch.Tensor.to, (source,), {"copy": copy, **options}, [source])

    @classmethod
    def run_python_operators(cls, dispatch_key):
        """Make what vLLM and its plugins register for the card's dispatch key run here."""
        impl = torch.library.Library.impl

        def for_cpu(library, name, function, key="", **options):
            key = options.pop("dispatch_key", key)
            if not library.ns.startswith("vllm") or key != dispatch_key:
                return impl(library, name, function, key, **options)

            def on_the_card(*args, **kwargs):
                with cls():  # A mode is off inside the call that it handles.
                    return function(*args, **kwargs)

            _python_operators.add(name)
            return impl(library, name, on_the_card, "CPU", **options)

        torch.library.Library.impl = for_cpu


def _is_vllms(func):
    packet = getattr(func, "overloadpacket", func)
    return getattr(packet, "_qualified_op_name", "").startswith("vllm")


def _launch(func, args, kwargs, inputs):
    result = placed(func(*args, **kwargs), "card", inputs)
    writes = result is None or bool(list(tensors_in([result])))
    if graphs.being_captured() and writes and func.__name__ not in _NO_KERNEL:
        graphs.record(func, args, kwargs, result)
    return result


def _copy(target, source, non_blocking=False):
    if not isinstance(source, torch.Tensor):
        source = placed(torch.tensor(source, device=HOST), "card" if on_card(target) else None)
    if not (on_card(target) or on_card(source)):
        return target.copy_(source)
    if on_card(target) != on_card(source):
        arrives_later = non_blocking and is_pinned(target)
        if arrives_later and not graphs.being_captured():
            return streams.copy_to_host(target, source)
        if not (arrives_later or (non_blocking and on_card(target))):
            _wait("A blocking copy")
    return _launch(torch.Tensor.copy_, (target, source), {}, [target])


def _waits(name, args, kwargs):
    if name in ("__getitem__", "__setitem__"):
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        bounds = [(each.start, each.stop) for each in indices if isinstance(each, slice)]
        masked = any(each.dtype is torch.bool for each in tensors_in(indices))
        fills = name == "__setitem__" and not isinstance(args[2], torch.Tensor)
        return (masked and not fills) or any(map(on_card, tensors_in(bounds)))
    if name == "repeat_interleave":
        repeats = kwargs.get("repeats", args[min(1, len(args) - 1)])
        return isinstance(repeats, torch.Tensor) and kwargs.get("output_size") is None
    if name in ("tensor", "as_tensor"):  # The values come from pageable memory.
        return bool(args) and not (isinstance(args[0], torch.Tensor) and on_card(args[0]))
    return name in _WAITING or (name == "where" and len(args) + len(kwargs) == 1)


def _wait(what):
    graphs.forbid_in_capture(what)
    streams.current_stream().synchronize()
