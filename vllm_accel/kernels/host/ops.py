"""The CPU kernels that the rest of the package calls, one operation at a time."""

import torch

from vllm_accel.kernels.host import reference
from vllm_accel.kernels.host.paged import PagedCache, RaggedBatch, Scoring

try:
    from vllm_accel.kernels.host import steps
except ImportError as error:
    NATIVE_ERROR: ImportError | None = error
else:
    NATIVE_ERROR = None

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def store_kv(key: torch.Tensor, value: torch.Tensor, cache: PagedCache, batch: RaggedBatch) -> None:
    if NATIVE_ERROR:
        reference.store_kv(key, value, cache, batch)
    else:
        steps.Program([steps.store_kv(_dense(key), _dense(value), cache, 0)])([batch])


def paged_attention(
    query: torch.Tensor, cache: PagedCache, batch: RaggedBatch, scoring: Scoring, out: torch.Tensor
) -> None:
    # The C++ kernel is causal, and has no ALiBi.
    if NATIVE_ERROR or scoring.slopes is not None or not batch.causal:
        reference.paged_attention(query, cache, batch, scoring, out)
    else:
        steps.Program([steps.attention(_dense(query), cache, 0, scoring, out)])([batch])


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if NATIVE_ERROR:
        return torch.nn.functional.linear(x, weight, bias)
    out = x.new_empty(x.shape[0], weight.shape[0])
    steps.Program([steps.linear(_dense(x), _dense(weight), bias, out)])()
    return out


def _argmax(x: torch.Tensor) -> torch.Tensor:
    if NATIVE_ERROR:
        return x.argmax(-1)
    out = torch.empty(x.shape[0], dtype=torch.int64)
    steps.Program([steps.argmax(_dense(x), out)])()
    return out


# Torch operators, so that torch.compile and graph recording see them. They take matrices.
_library = torch.library.Library("vllm_accel", "FRAGMENT")
_library.define("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_library.impl("linear", _linear, "CPU")
_library.impl("linear", torch.nn.functional.linear, "Meta")
_library.define("argmax(Tensor x) -> Tensor")
_library.impl("argmax", _argmax, "CPU")
linear = torch.ops.vllm_accel.linear.default
argmax = torch.ops.vllm_accel.argmax.default
