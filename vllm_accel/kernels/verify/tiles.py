"""Tile settings for each architecture. Plain data: neither torch nor Triton is imported.

AMD's were chosen from the compiler's register and LDS reports, and have not been timed on a card.
Hopper's were timed on an H200, except those of width 256 and of 128 rows.
"""

from dataclasses import dataclass

LATENT = 512  # The width of an MLA tile. The others are head sizes, rounded up.
# A window of up to this many keys is read by one program in less time than a merge would take.
LONGEST_UNSPLIT = 256


@dataclass(frozen=True)
class Tile:
    rows: int  # (token, query head) pairs
    tokens: int  # keys a step
    warps: int = 4
    resident: int = 2  # programs that fit on one compute unit at once
    slices: int = 1  # warps among which the columns are shared out, to save registers
    stages: int = 1  # of Triton's pipeline, which needs copies straight into shared memory
    shortest_split: int = 128  # keys; a shorter one costs more to merge than it saves


# What `vllm-accel tune` tries, in this order.
CHOICES = {
    "tokens": (16, 32, 64, 128),
    "warps": (1, 2, 4, 8),
    "slices": (1, 2, 4, 8),
    "resident": (1, 2, 4, 8),
    "stages": (1, 2, 3, 4),
    "shortest_split": (64, 128, 256),
}

# On AMD a warp takes 16 rows. With fewer for each, warps repeat work unless they have slices.
_CDNA = {
    64: [Tile(32, 64, warps=2, resident=4), Tile(64, 64), Tile(128, 32)],
    128: [
        Tile(16, 64, slices=4),
        Tile(32, 32, warps=2, resident=4),
        Tile(64, 32),
        Tile(128, 32, resident=1),
    ],
    256: [Tile(16, 32, slices=4), Tile(64, 32, resident=1)],
    LATENT: [
        Tile(16, 32, slices=4),
        Tile(32, 32, resident=1, slices=4),
        Tile(64, 16, resident=1),
    ],
}
# The MI350's kernels come out with fewer registers, and its faster memory wants more in flight.
_CDNA4 = _CDNA | {128: [*_CDNA[128][:2], Tile(64, 64), Tile(128, 32, resident=1)]}
_RDNA = {
    64: [Tile(16, 32, resident=4, slices=4), Tile(64, 16, resident=4)],
    128: [Tile(16, 32, resident=4, slices=4), Tile(32, 32, warps=8, slices=8)],
    256: [Tile(16, 32, warps=8, slices=8)],
    LATENT: [Tile(16, 16, warps=8, slices=8)],
}
_HOPPER = {
    64: [
        Tile(16, 128, stages=3),
        Tile(32, 128, stages=3),
        Tile(64, 64, stages=3, shortest_split=64),
    ],
    128: [
        Tile(16, 128, resident=1, stages=3, shortest_split=64),
        Tile(64, 32, stages=3),
        Tile(128, 64, warps=8, resident=1, stages=3),
    ],
    256: [Tile(16, 32, stages=3), Tile(64, 32, resident=1, stages=4)],
    LATENT: [
        Tile(16, 32, stages=3, shortest_split=64),
        Tile(32, 64, warps=8, resident=1, stages=3, shortest_split=64),
    ],
}
TILES = {
    "gfx90a": _CDNA,
    "gfx942": _CDNA,
    "gfx950": _CDNA4,
    "gfx1100": _RDNA,
    "gfx1201": _RDNA,
    "sm90": _HOPPER,  # for timing on NVIDIA as a proxy
}


def tiles_for(arch: str, size: int) -> list[Tile]:
    """The tiles for values of this size, fewest rows first."""
    table = TILES.get(arch, _RDNA)  # RDNA's are smallest.
    if size > LATENT:
        raise ValueError(f"The verify kernels take values of up to {LATENT} elements, not {size}.")
    return table[min(width for width in table if width >= size)]
