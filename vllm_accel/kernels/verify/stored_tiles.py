"""The tiles that `vllm-accel tune` measured fastest, in one file for each card and shape."""

import hashlib
import json
from dataclasses import asdict, replace
from pathlib import Path

import triton
from pydantic import TypeAdapter

from vllm_accel.kernels.verify.launch import Card
from vllm_accel.kernels.verify.problems import Shape
from vllm_accel.kernels.verify.tiles import CHOICES, LONGEST_UNSPLIT, Tile

FORMAT = 1
SUBFOLDER = "tiles"
MAX_BYTES = 1 << 16


class UnusableTiles(ValueError):
    """Their file is stale or damaged."""


def file_of(folder: Path, card: Card, shape: Shape) -> Path:
    digest = hashlib.sha256(json.dumps(_key(card, shape)).encode()).hexdigest()
    return folder / SUBFOLDER / f"{digest[:16]}.json"


def to_json(card: Card, shape: Shape) -> str:
    stored = {"format": FORMAT, "key": _key(card, shape), "triton": triton.__version__}
    return json.dumps(stored | {"tiles": list(map(asdict, card.tuned))}, indent=2) + "\n"


def load(folder: Path, card: Card, shape: Shape) -> Card:
    """The card with its stored tiles, if it has any. Raises UnusableTiles."""
    path = file_of(folder, card, shape)
    try:
        with path.open("rb") as file:
            stored = json.loads(file.read(MAX_BYTES))
        version, compiler = stored["format"], stored["triton"]
        tiles = TypeAdapter(tuple[Tile, ...]).validate_python(stored["tiles"])
    except (FileNotFoundError, NotADirectoryError):
        return card
    except OSError as error:
        raise UnusableTiles(f"{path} cannot be read ({error.strerror})") from None
    except (ValueError, TypeError, LookupError, RecursionError):
        raise UnusableTiles(f"{path} is damaged") from None
    if version != FORMAT:
        raise UnusableTiles(f"{path} has a format that this vllm-accel does not read")
    if compiler != triton.__version__:
        raise UnusableTiles(f"{path} was measured with another version of Triton")
    if any(getattr(tile, name) not in CHOICES[name] for tile in tiles for name in CHOICES):
        raise UnusableTiles(f"{path} is damaged")
    return replace(card, tuned=tiles)


def _key(card: Card, shape: Shape) -> dict[str, object]:
    """What a config tells of a layer. Sinks and a soft cap cost next to nothing."""
    return {
        "arch": card.arch,
        "compute_units": card.compute_units,
        **{name: getattr(shape, name) for name in ("heads", "kv_heads", "size", "rope")},
        "dtype": str(shape.dtype),
        "fp8": bool(shape.fp8),
        "short_window": 0 < shape.window <= LONGEST_UNSPLIT,
    }
