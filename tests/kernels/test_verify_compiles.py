"""The machine code of the verify kernels, from Triton's compiler. No card runs it."""

import re
from dataclasses import replace

import pytest
import torch

from tests.support.isolated import isolated
from vllm_accel.kernels.verify.tiles import LATENT, TILES

pytestmark = pytest.mark.slow

KIB = 1024
# LDS bytes of a compute unit, and vector registers of one of its four SIMDs.
LIMITS = {
    "gfx90a": (64 * KIB, 512),
    "gfx942": (64 * KIB, 512),
    "gfx950": (160 * KIB, 512),
    "gfx1100": (64 * KIB, 1536),
    "gfx1201": (64 * KIB, 1536),
}


def compile_tiles(arch, settings):
    """Each setting is (width, tile, changes to the shape). Returns {kernel: report} for each."""
    from tests.kernels.compiler import compile_launches
    from vllm_accel.kernels.verify.launch import Gpu
    from vllm_accel.kernels.verify.problems import Shape

    reports = []
    for width, tile, changes in settings:
        shape = Shape(16, 1, LATENT, rope=64) if width == LATENT else Shape(16, 2, width)
        lengths = [(tile.rows * shape.kv_heads // shape.heads, 40)]
        reports.append(compile_launches(Gpu(arch, 64), replace(shape, **changes), lengths))
    return reports


def compiled(function, *args):
    return isolated(function, *args, env={"TRITON_INTERPRET": "0"}, fresh=True)


def repeats_no_work(width, tile, report):
    """A step multiplies each row with each key, and with each value."""
    needed = tile.rows * tile.tokens * (2 * width + 64 * (width == LATENT))
    return 1 <= report.multiplications() * tile.warps / needed <= 1.1


def every_tile(arch):
    return [(width, tile, {}) for width in TILES[arch] for tile in TILES[arch][width]]


def faults(arch, settings):
    all_reports = compiled(compile_tiles, arch, settings)
    lds, registers = LIMITS[arch]
    found = []
    for (width, tile, changes), reports in zip(settings, all_reports, strict=True):
        attend = reports["attend"]
        waves = tile.resident * tile.warps // 4
        checks = {
            "matrix instructions": repeats_no_work(width, tile, attend),
            "16-byte cache loads": re.search(r"global_load_(dwordx4|b128)", attend.assembly),
            "LDS": attend.lds * tile.resident <= lds and reports.get("merge", attend).lds <= lds,
            "registers": attend.figure("vgpr_count") * waves <= registers,
            "no spills": not any(report.spills() for report in reports.values()),
        }
        found += [(width, tile, changes, name) for name, holds in checks.items() if not holds]
    return found


def test_every_amd_architecture_with_tiles_is_checked():
    assert set(LIMITS) == {arch for arch in TILES if arch.startswith("gfx")}


@pytest.mark.parametrize(
    "arch", [a if a == "gfx942" else pytest.param(a, marks=pytest.mark.survey) for a in LIMITS]
)
def test_every_tile_fits_its_card(arch):
    assert faults(arch, every_tile(arch)) == []


@pytest.mark.survey
def test_no_tile_repeats_work_on_hopper():
    settings = every_tile("sm90")
    found = zip(settings, compiled(compile_tiles, "sm90", settings), strict=True)
    assert [t for (w, t, _), each in found if not repeats_no_work(w, t, each["attend"])] == []


def compile_lookup():
    from tests.kernels.compiler import compiling_for
    from vllm_accel.kernels.lookup.programs import search

    with compiling_for("gfx942") as reports:
        search(torch.zeros(2, 5000).int(), torch.tensor([1]), torch.tensor([9]).int(), 5000)
    return reports["find_match"]


def test_the_lookup_kernel_compiles_for_an_mi300x():
    report = compiled(compile_lookup)
    assert "global_atomic_smax" in report.assembly or "buffer_atomic_smax" in report.assembly
    assert report.spills() == 0


@pytest.mark.every_line
def test_every_option_fits_an_mi300x():
    tiles = TILES["gfx942"]
    fp8 = torch.float8_e4m3fnuz
    settings = [
        (64, tiles[64][0], {"window": 128, "sinks": True}),
        (64, tiles[64][0], {"window": 4096, "sinks": True}),
        (128, tiles[128][1], {"size": 80, "soft_cap": 30.0, "block_size": 48}),
        (128, tiles[128][2], {"fp8": fp8, "dtype": torch.float16}),
        (LATENT, tiles[LATENT][2], {"fp8": fp8}),
        (128, tiles[128][1], {"causal": False, "window": 2048}),
    ]
    assert faults("gfx942", settings) == []
