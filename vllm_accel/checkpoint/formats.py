"""The two formats that weights come in."""

import math
import pickle
import struct
import zipfile
from dataclasses import dataclass
from typing import Any, BinaryIO

from vllm_accel.checkpoint.errors import CheckpointError, Uninspectable, expect_content, shown
from vllm_accel.checkpoint.json_files import MAX_TABLE_BYTES, expect_within, parse_object
from vllm_accel.checkpoint.sources import Source, size_of

FLOATS = ("F64", "F32", "F16", "BF16")
INTEGERS = {"I64": "q", "I32": "i", "I16": "h", "U64": "Q", "U32": "I", "U16": "H"}
_FROM_TORCH = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    "bfloat16": "BF16",
    "uint8": "U8",
    "bool": "BOOL",
}
_PEEK_BYTES = 64


@dataclass(frozen=True)
class TensorInfo:
    dtype: str
    """As safetensors spells it."""
    shape: tuple[int, ...]
    size: int
    """In bytes."""
    file: str
    offset: int | None
    """Where its bytes start in the file. None if they do not lie in one piece."""

    @property
    def count(self) -> int:
        return math.prod(self.shape)


def safetensors_header(source: Source, file: str) -> dict[str, TensorInfo]:
    where = source.where(file)
    with source.open(file) as stream:
        size = size_of(stream)
        start = stream.read(_PEEK_BYTES)
        expect_content(where, start)
        if len(start) > 8 and start[8:].lstrip()[:1] not in (b"{", b""):
            raise CheckpointError(f"{where} is not a safetensors file. Download it again.")
        length = int.from_bytes(start[:8], "little")
        expect_within(f"The header of {where}", length, MAX_TABLE_BYTES)
        if 8 + length > size:
            raise _cut_short(where, size, 8 + length)
        stream.seek(8)
        header = parse_object(f"The header of {where}", stream.read(length))
    header.pop("__metadata__", None)
    tensors = {name: _entry(where, file, name, each, 8 + length) for name, each in header.items()}
    end = max(((each.offset or 0) + each.size for each in tensors.values()), default=0)
    if end > size:
        raise _cut_short(where, size, end)
    return tensors


def pickle_header(source: Source, file: str) -> dict[str, TensorInfo]:
    """Under fake tensors torch reads the pickle, runs none of its code, and skips the data."""
    import torch
    from torch._subclasses import FakeTensorMode

    where = source.where(file)
    with source.open(file) as stream:
        _expect_torch_archive(where, stream)
        try:
            with FakeTensorMode():
                state = torch.load(stream, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise CheckpointError(
                f"{where} holds more than tensors, or is damaged. vLLM does not run a pickle's "
                "code: save the state dict alone, as safetensors."
            ) from None
        except Exception as error:
            raise Uninspectable(f"torch cannot list {where} ({type(error).__name__}).") from None
    if not isinstance(state, dict) or not all(
        isinstance(name, str) and isinstance(each, torch.Tensor) for name, each in state.items()
    ):
        raise CheckpointError(f"{where} is not a flat state dict. Save the model's own alone.")
    return {name: _pickled(file, tensor) for name, tensor in state.items()}


def read_integers(source: Source, tensor: TensorInfo) -> tuple[int, ...] | None:
    """None if it holds something else."""
    code = INTEGERS.get(tensor.dtype)
    if code is None or tensor.offset is None or tensor.size != tensor.count * struct.calcsize(code):
        return None
    with source.open(tensor.file) as stream:
        stream.seek(tensor.offset)
        data = stream.read(tensor.size)
    if len(data) < tensor.size:
        needed = tensor.offset + tensor.size
        raise _cut_short(source.where(tensor.file), tensor.offset + len(data), needed)
    return struct.unpack(f"<{tensor.count}{code}", data)


def _entry(where: str, file: str, name: str, entry: Any, data_start: int) -> TensorInfo:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(begin), int(end)]}:
            sizes_are_sound = all(type(each) is int and 0 <= each < 1 << 63 for each in shape)
            if sizes_are_sound and len(shape) <= 64 and 0 <= begin <= end < 1 << 63:
                return TensorInfo(dtype, tuple(shape), end - begin, file, data_start + begin)
    raise CheckpointError(f"The header of {where} is damaged at {shown(name)}. Download it again.")


def _expect_torch_archive(where: str, stream: BinaryIO) -> None:
    start = stream.read(_PEEK_BYTES)
    expect_content(where, start)
    if start.startswith(pickle.PROTO):
        raise Uninspectable(f"{where} is in torch's old format, which has no table of contents.")
    try:
        members = zipfile.ZipFile(stream).infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise CheckpointError(
            f"{where} is cut short, or is not a torch file. Download it again."
        ) from None
    table = sum(each.file_size for each in members if "/data/" not in each.filename)
    expect_within(f"The header of {where}", table, MAX_TABLE_BYTES)
    stream.seek(0)


def _pickled(file: str, tensor: Any) -> TensorInfo:
    dtype, width = str(tensor.dtype).removeprefix("torch."), tensor.element_size()
    storage = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
    whole = storage is not None and tensor.is_contiguous()
    offset = storage + tensor.storage_offset() * width if whole else None
    size = tensor.numel() * width
    return TensorInfo(_FROM_TORCH.get(dtype, dtype), tuple(tensor.shape), size, file, offset)


def _cut_short(where: str, size: int, needed: int) -> CheckpointError:
    return CheckpointError(
        f"{where} is cut short: it has {size:,} bytes of at least {needed:,}. Download it again."
    )
