"""The tiles that `vllm-accel tune` measured fastest, in one file for each GPU and shape."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import triton

from vllm_accel.kernels.verify.launch import Gpu
from vllm_accel.kernels.verify.problems import Shape
from vllm_accel.kernels.verify.tiles import CHOICES, LONGEST_UNSPLIT, Tile
from vllm_accel.plan.tuned_results import FORMAT, UnusableResult, read_record


@dataclass(frozen=True)
class StoredTiles:
    triton: str
    tiles: tuple[Tile, ...]


def file_of(folder: Path, gpu: Gpu, shape: Shape) -> Path:
    digest = hashlib.sha256(json.dumps(_key(gpu, shape)).encode()).hexdigest()
    return folder / "tiles" / f"{digest[:16]}.json"


def to_json(gpu: Gpu, shape: Shape) -> str:
    stored = asdict(StoredTiles(triton.__version__, gpu.tuned))
    return json.dumps({"format": FORMAT, "key": _key(gpu, shape), **stored}, indent=2) + "\n"


def load(folder: Path, gpu: Gpu, shape: Shape) -> Gpu:
    """Return the GPU with its stored tiles, if it has any. Raises UnusableResult."""
    if not (stored := read_record(path := file_of(folder, gpu, shape), StoredTiles)):
        return gpu
    if stored.triton != triton.__version__:
        raise UnusableResult(f"{path} was measured with another version of Triton")
    if any(getattr(tile, name) not in CHOICES[name] for tile in stored.tiles for name in CHOICES):
        raise UnusableResult(f"{path} is damaged")
    return replace(gpu, tuned=stored.tiles)


def _key(gpu: Gpu, shape: Shape) -> dict[str, object]:
    """Describe a layer as a config does. Sinks and a soft cap cost next to nothing."""
    return {
        "arch": gpu.arch,
        "compute_units": gpu.compute_units,
        **{name: getattr(shape, name) for name in ("heads", "kv_heads", "size", "rope")},
        "dtype": str(shape.dtype),
        "fp8": bool(shape.fp8),
        "short_window": 0 < shape.window <= LONGEST_UNSPLIT,
    }
