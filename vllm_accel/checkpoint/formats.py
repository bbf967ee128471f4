"""The two formats that weights come in."""

import math
import pickle
import re
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO

from vllm_accel.checkpoint.errors import CheckpointError, Uninspectable, expect_content, shown
from vllm_accel.checkpoint.json_files import MAX_TABLE_BYTES, expect_within
from vllm_accel.checkpoint.sources import Source, size_of

if TYPE_CHECKING:
    from torch import Tensor

FLOATS = ("F64", "F32", "F16", "BF16")
_FROM_TORCH = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "bfloat16": "BF16",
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
    """Read the header. The library opens only files on disk, so it gets a copy without the data."""
    from safetensors import SafetensorError, safe_open

    where, tensors = source.where(file), {}
    with source.open(file) as stream, tempfile.NamedTemporaryFile() as hollow:
        size, start = size_of(stream), stream.read(_PEEK_BYTES)
        expect_content(where, start)
        length = int.from_bytes(start[:8], "little")
        hollow.write(start)
        if length < size:
            expect_within(f"The header of {where}", length, MAX_TABLE_BYTES)
            hollow.write(stream.read(length))
        hollow.truncate(size)
        try:
            header = safe_open(hollow.name, "numpy")
        except SafetensorError as error:
            raise CheckpointError(
                f"{where} is cut short, or is not a safetensors file ({shown(str(error))}). "
                "Download it again."
            ) from None
    offset = 8 + length
    for name in header.offset_keys():  # The format allows no gaps.
        part = header.get_slice(name)
        dtype, shape = part.get_dtype(), tuple(part.get_shape())
        bits = re.search(r"\d+", dtype)  # Only BOOL has none in its name.
        size = math.prod(shape) * (int(bits[0]) if bits else 8) // 8
        tensors[name] = TensorInfo(dtype, shape, size, file, offset)
        offset += size
    return tensors


def pickle_header(source: Source, file: str) -> dict[str, TensorInfo]:
    """List a torch file. Under fake tensors torch runs none of its code, and skips the data."""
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
        isinstance(name, str) and isinstance(value, torch.Tensor) for name, value in state.items()
    ):
        raise CheckpointError(f"{where} is not a flat state dict. Save the model's own alone.")
    return {name: _pickled(file, tensor) for name, tensor in state.items()}


def read_values(
    source: Source, tensor: TensorInfo, start: int = 0, most: int | None = None
) -> Sequence[float]:
    """Read values of the flattened tensor, or none if its type or layout cannot be read."""
    import torch

    dtypes = {name: getattr(torch, torch_name) for torch_name, name in _FROM_TORCH.items()}
    dtype, count = dtypes.get(tensor.dtype), min(tensor.count - start, most or tensor.count)
    if dtype is None or tensor.offset is None or count <= 0:
        return ()
    with source.open(tensor.file) as stream:
        stream.seek(tensor.offset + start * dtype.itemsize)
        data = bytearray(stream.read(count * dtype.itemsize))
    if len(data) < count * dtype.itemsize:
        raise CheckpointError(f"{source.where(tensor.file)} is cut short. Download it again.")
    return tuple(torch.frombuffer(data, dtype=dtype).tolist())


def _expect_torch_archive(where: str, stream: BinaryIO) -> None:
    start = stream.read(_PEEK_BYTES)
    expect_content(where, start)
    if start.startswith(pickle.PROTO):
        raise Uninspectable(f"{where} is in torch's old format, which has no table of contents.")
    try:
        members = zipfile.ZipFile(stream).infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        if isinstance(error.__context__, OSError):  # A read failed, which is not the file's fault.
            raise error.__context__ from None
        raise CheckpointError(
            f"{where} is cut short, or is not a torch file. Download it again."
        ) from None
    table = sum(member.file_size for member in members if "/data/" not in member.filename)
    expect_within(f"The header of {where}", table, MAX_TABLE_BYTES)
    stream.seek(0)


def _pickled(file: str, tensor: "Tensor") -> TensorInfo:
    dtype, width = str(tensor.dtype).removeprefix("torch."), tensor.element_size()
    storage = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
    start = int(tensor.storage_offset()) * width
    offset = storage + start if storage is not None and tensor.is_contiguous() else None
    size = tensor.numel() * width
    return TensorInfo(_FROM_TORCH.get(dtype, dtype), tuple(tensor.shape), size, file, offset)
