"""The sweep of the verify kernels' tiles, its file, and its use at start-up."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support import engines
from tests.support.isolated import isolated
from tests.support.targets import tiny
from vllm_accel.kernels.verify.tiles import Tile

USUAL = Tile(32, 32)


def descended(seconds):
    from vllm_accel.tools.tune.tiles import descend

    return descend(USUAL, seconds)


def test_it_finds_the_fastest_tile_that_is_right():
    def seconds(tile):
        wrong = tile.tokens == 128
        return None if wrong else 64 / tile.tokens * (0.5 if tile.warps == 8 else 1)

    assert isolated(descended, seconds) == (replace(USUAL, tokens=64, warps=8), 4)


def test_one_lucky_timing_changes_nothing():
    timings = iter([1.0, 0.5])
    assert isolated(descended, lambda tile: next(timings, 1.0)) == (USUAL, 1)


def sweep_and_serve(folder, target):
    """On a clock by which more keys a step are faster, with a kernel that is wrong at 128."""
    import triton.language as tl

    from vllm_accel.compat.configs import Setup
    from vllm_accel.kernels.verify import launch, programs, stopwatch
    from vllm_accel.platforms.attention import common, self_test
    from vllm_accel.platforms.host import interpreter
    from vllm_accel.tools.tune import tiles

    interpreter.prepare()
    choose, right, used = launch.Gpu.tile, programs.LOG2_E, []

    def tile(card, *args):
        used.append(choose(card, *args))
        programs.LOG2_E = tl.constexpr(1.0) if used[-1].tokens == 128 else right
        return used[-1]

    def seconds(run):
        return 1 / run.args[0].card.tuned[0].resident / run.args[0].card.tuned[0].tokens

    launch.Gpu.tile, stopwatch.timer = tile, lambda device: seconds
    tiles.LOADS, tiles.CHECKED_CONTEXT = ((1, 16),), 140
    tiles.CHOICES = {"tokens": (32, 128), "resident": (8,)}
    common.interpreting, self_test._LONG_CONTEXT, self_test._BATCH_SIZES = lambda: False, 140, (2,)
    llm = engines.start(target)
    [shape] = set(tiles.shapes_of(Setup.from_config(llm.llm_engine.vllm_config)))
    file, gain = tiles.sweep(shape, (1,), folder)
    [groups] = llm.collective_rpc(lambda worker: worker.model_runner.attn_groups)
    builder, saved = groups[0][0].get_metadata_builder(0), Path(file).read_text()
    [impl, *_] = common.layer_impls(builder, groups[0][0].layer_names)
    shapes = [impl.shape(16, llm.llm_engine.model_config.dtype)]

    def started_with(text):
        Path(file).write_text(text)
        return common.start(builder, shapes)

    spoilt = [
        saved.replace('"tokens": 64', '"tokens": 128'),
        saved.replace('"tokens": 64', '"tokens": 7'),
        saved.replace('"format": 1', '"format": 2'),
        saved.replace('"triton": "', '"triton": "0'),
        "[",
    ]
    ignored = [started_with(each).card.tuned for each in spoilt]
    builder._scratch = started_with(saved)
    answers = engines.greedy(llm, target.prompts[:1], 3)
    return json.loads(saved), gain, ignored, used[-1], answers


@pytest.mark.slow
def test_the_winner_is_stored_and_serves_unless_its_file_is_spoilt(tmp_path):
    env = {"VLLM_ACCEL_ATTENTION_BACKEND": "ACCEL_VERIFY", "VLLM_ACCEL_TUNING_DIR": str(tmp_path)}
    target = tiny("llama")
    saved, gain, ignored, used, answers = isolated(sweep_and_serve, tmp_path, target, env=env)
    assert (saved["format"], gain, ignored) == (1, pytest.approx(2), [()] * 5)
    assert [Tile(**each) for each in saved["tiles"]] == [used]
    assert (used.tokens, used.resident) == (64, 8)
    assert answers == [target.answers[0][:3]]
