"""The verify kernels against torch: on the GPU if there is one, or in Triton's interpreter.

On a GPU they need no vLLM, so they also run on a machine that has only torch and Triton.
"""

import functools
from dataclasses import replace
from importlib.metadata import version

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.isolated import isolated
from vllm_accel.kernels.verify.tiles import LATENT, tiles_for

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
FP8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz]
if GPU:  # A card has one of the two.
    FP8 = [FP8["gfx942" in getattr(torch.cuda.get_device_properties(0), "gcnArchName", "")]]
elif version("triton").startswith("3.6."):  # Its interpreter lacks fnuz.
    FP8 = FP8[:1]

needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
needs_interpreter = pytest.mark.skipif(GPU, reason="runs in the interpreter")


def in_own_process(test):
    """Whether Triton interprets is fixed on import, and a fault on a GPU ruins its process."""

    def body(**arguments):
        import tests.conftest  # noqa: F401  (seeds Hypothesis in this process too)

        if not GPU:
            from vllm_accel.platforms.host import interpreter

            interpreter.prepare()
        test(**arguments)

    @functools.wraps(test)
    def run(**arguments):
        isolated(body, env={"TRITON_INTERPRET": "0" if GPU else "1"}, fresh=GPU, **arguments)

    return run


def problem_of(lengths, **shape):
    from vllm_accel.kernels.verify.problems import Shape, random_problem

    return random_problem(Shape(**shape), lengths, DEVICE)


def scratch_for(problem, arch="gfx942", units=3):
    """The interpreter takes any architecture's tiles. A GPU takes its own."""
    from vllm_accel.kernels.verify.launch import Gpu

    scratch = problem.scratch(Gpu(Gpu.from_device(DEVICE).arch if GPU else arch, units))
    scratch.partial_out.fill_(torch.nan)
    scratch.partial_lse.fill_(torch.nan)
    return scratch


def assert_solved(problem, scratch):
    from vllm_accel.kernels.verify.problems import TOLERANCE, relative_error

    out = problem.blank_output()
    lse = torch.full(out.shape[:2], torch.nan, device=out.device)
    problem.solve(scratch, out, lse)
    expected, expected_lse = problem.reference()
    assert relative_error(out, expected) <= TOLERANCE[out.dtype]
    torch.testing.assert_close(lse, expected_lse, atol=1e-4, rtol=1e-4)


# Padding requests have no tokens, and under context parallelism a rank may hold no keys.
odd_requests = st.sampled_from([(0, 0), (0, 37), (1, 0), (3, 0), (1, 1), (5, 5)])


def batches(longest_query):
    requests = st.tuples(st.integers(1, longest_query), st.integers(16, 420))
    lengths = st.lists(requests | odd_requests, max_size=3)
    return st.tuples(requests, lengths).flatmap(lambda both: st.permutations([both[0], *both[1]]))


common = {
    "block_size": st.sampled_from([16, 32, 48, 128, 544]),
    "dtype": st.sampled_from([torch.bfloat16, torch.float16]),
    "fp8": st.sampled_from([None, None, *FP8]),
    "arch": st.sampled_from(["gfx942", "gfx1100", "sm90"]),
    "units": st.integers(1, 24),
}


@pytest.mark.slow
@in_own_process
def test_dense_attention_equals_torch():
    @settings(max_examples=30)
    @given(
        lengths=batches(16),
        group=st.sampled_from([1, 2, 3, 4, 6, 7, 8, 16]),
        kv_heads=st.integers(1, 2),
        size=st.sampled_from([32, 64, 80, 96, 128, 192, 256]),
        window=st.sampled_from([0, 0, 1, 7, 128, 300]),
        soft_cap=st.sampled_from([0.0, 3.0]),
        sinks=st.booleans(),
        causal=st.booleans(),
        **common,
    )
    def check(lengths, group, kv_heads, arch, units, **shape):
        problem = problem_of(lengths, heads=group * kv_heads, kv_heads=kv_heads, **shape)
        assert_solved(problem, scratch_for(problem, arch, units))

    check()


@pytest.mark.slow
@in_own_process
def test_mla_equals_torch():
    plain = {"block_size": 16, "dtype": torch.bfloat16, "arch": "gfx942", "units": 16}
    plain["causal"] = True

    @settings(max_examples=10)
    @given(
        lengths=batches(5),
        heads=st.sampled_from([1, 5, 8, 12, 16]),
        causal=st.booleans(),
        **common,
    )
    # Those in which AITER is reported to fail: K + 1 not a power of two, 8 heads a rank, and an fp8
    # cache with 32 heads or with more than 4 tokens.
    @example(lengths=[(3, 150), (3, 20)], heads=8, fp8=None, **plain)
    @example(lengths=[(5, 150)], heads=32, fp8=FP8[0], **plain)
    @example(lengths=[(1, 140), (1, 0)], heads=128, fp8=None, **plain)
    def check(lengths, arch, units, **shape):
        problem = problem_of(lengths, kv_heads=1, size=512, rope=64, **shape)
        assert_solved(problem, scratch_for(problem, arch, units))

    check()


@pytest.mark.every_line
@pytest.mark.parametrize(
    "shape",
    [
        {"heads": 6, "kv_heads": 2, "size": 80, "window": 270, "soft_cap": 3.0, "sinks": True},
        {"heads": 40, "kv_heads": 1, "size": 64, "window": 128, "sinks": True},
        {"heads": 4, "kv_heads": 1, "size": 128, "block_size": 48, "fp8": FP8[-1]},
        {"heads": 5, "kv_heads": 1, "size": 512, "rope": 64, "dtype": torch.float16},
        {"heads": 4, "kv_heads": 2, "size": 64, "window": 3, "causal": False},
        {"heads": 2, "kv_heads": 1, "size": 512, "rope": 64, "window": 40, "causal": False},
    ],
    ids=["window, cap and sinks", "short window", "fp8", "mla", "non-causal", "non-causal mla"],
)
@in_own_process
def test_a_ragged_batch_with_padding(shape):
    problem = problem_of([(4, 290), (0, 0), (1, 1), (3, 0), (2, 70)], **shape)
    assert_solved(problem, scratch_for(problem))


@pytest.mark.parametrize("requests", [1, 5, 17], ids="{} requests".format)
@in_own_process
def test_a_context_in_more_splits_than_the_merge_takes_at_once(requests):
    splits = {1: 66, 5: 18, 17: 6}[requests]
    lengths = [(1, 128 * splits)] + [(0, 0)] * (requests - 1)
    problem = problem_of(lengths, heads=2, kv_heads=1, size=64)
    scratch = scratch_for(problem, units=33)
    assert_solved(problem, scratch)
    assert scratch.split_ranges[0, 1] >= splits - 1


@needs_interpreter
@in_own_process
def test_a_long_request_among_short_ones_gets_most_of_the_card():
    lengths = [(4, 60), (4, 1792), (4, 60)]
    problem = problem_of(lengths, heads=4, kv_heads=1, size=128)
    scratch = scratch_for(problem, units=5)
    assert_solved(problem, scratch)
    assert scratch.split_ranges.tolist() == [[0, 0], [0, 9], [9, 9]]


@in_own_process
def test_a_batch_of_more_than_256_requests():
    problem = problem_of([(0, 0)] * 256 + [(2, 200)], heads=2, kv_heads=1, size=64)
    assert_solved(problem, scratch_for(problem))


@in_own_process
def test_scores_too_large_for_exp_are_merged_stably():
    problem = problem_of([(4, 500)], heads=4, kv_heads=1, size=64, dtype=torch.float16)
    problem = replace(problem, layer=replace(problem.layer, scale=20.0))
    assert problem.reference()[1].min() > 200
    assert_solved(problem, scratch_for(problem))


@in_own_process
def test_tokens_outside_every_request_are_left_alone():
    problem = problem_of([(3, 300)], heads=4, kv_heads=2, size=80)
    padded = replace(problem, query=torch.cat([problem.query, problem.query]))
    out = padded.blank_output()
    padded.solve(scratch_for(problem), out)
    assert out[:3].isfinite().all()
    assert out[3:].isnan().all()


@in_own_process
def test_a_cache_past_two_to_the_31_elements(tmp_path):
    problem = problem_of([(4, 200)], heads=4, kv_heads=2, size=64, fp8=FP8[0])
    blocks, block_size, _, size = problem.layer.keys.shape
    # Both the last blocks and the second head lie past 2^31.
    strides = (2**28, 2 * size, 2**31 + 2**20, 1)
    if GPU:
        memory = torch.empty(2**33, dtype=torch.uint8, device=DEVICE)
    else:
        with (sparse := tmp_path / "cache").open("wb") as file:
            file.truncate(2**33)
        memory = torch.from_file(str(sparse), shared=True, size=2**33, dtype=torch.uint8)
    keys, values = (
        memory.view(FP8[0]).as_strided((blocks, block_size, 2, size), strides, offset).copy_(part)
        for offset, part in [(0, problem.layer.keys), (size, problem.layer.values)]
    )
    assert (blocks - 1) * strides[0] > 2**31
    far = replace(problem, layer=replace(problem.layer, keys=keys, values=values))
    assert_solved(far, scratch_for(far))


@needs_interpreter
@pytest.mark.parametrize("causal", [True, False])
@in_own_process
def test_a_captured_launch_is_right_for_other_lengths(causal):
    """Does what a graph does: records the launches, and repeats them on the same memory."""
    from torch.utils._python_dispatch import TorchDispatchMode
    from triton.runtime.interpreter import GridExecutor

    from vllm_accel.kernels.verify.problems import TOLERANCE, relative_error

    lengths = [(4, 600), (1, 30), (3, 200)]
    problem = problem_of(lengths, heads=8, kv_heads=2, size=64, causal=causal)
    batch, scratch, out = problem.batch, scratch_for(problem), problem.blank_output()
    starts, seq_lens = batch.query_starts.clone(), batch.seq_lens.clone()
    batch.query_starts.copy_(torch.tensor([0, 4, 8, 8]))
    batch.seq_lens.fill_(1)  # as vLLM does for a capture
    launches, operators = [], set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.add(str(operator))
            return operator(*args, **(kwargs or {}))

    with pytest.MonkeyPatch.context() as patch, Watch():
        patch.setattr(GridExecutor, "__call__", lambda *a, **k: launches.append((a, k)))
        problem.solve(scratch, out)
    assert operators <= {"aten.detach.default"}  # No allocation, and nothing is read.

    batch.query_starts.copy_(starts)
    batch.seq_lens.copy_(seq_lens)
    for args, kwargs in launches:
        GridExecutor.__call__(*args, **kwargs)
    assert relative_error(out, problem.reference()[0]) <= TOLERANCE[out.dtype]


@needs_gpu
@pytest.mark.parametrize(
    "shape",
    [
        {"heads": 8, "kv_heads": 2, "size": 128},
        {"heads": 16, "kv_heads": 2, "size": 64, "window": 128, "sinks": True},
        {"heads": 16, "kv_heads": 1, "size": LATENT, "rope": 64},
        {"heads": 8, "kv_heads": 2, "size": 128, "causal": False},
    ],
    ids=["dense", "window", "mla", "non-causal"],
)
@in_own_process
def test_a_graph_is_right_for_other_lengths(shape):
    from vllm_accel.kernels.verify.problems import TOLERANCE, relative_error

    problem = problem_of([(4, 9000), (1, 30), (0, 0), (3, 700)], **shape)
    batch, scratch, out = problem.batch, scratch_for(problem, units=100), problem.blank_output()
    real = batch.query_starts.tolist(), batch.seq_lens.tolist()
    batch.seq_lens.fill_(1)  # as vLLM does for a capture
    problem.solve(scratch, out)  # Compiling cannot be captured.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        problem.solve(scratch, out)

    for starts, seq_lens in [real, ([0, 4, 4, 4, 7], [9000, 0, 0, 700]), real]:
        batch.query_starts.copy_(torch.tensor(starts))
        batch.seq_lens.copy_(torch.tensor(seq_lens))
        out.fill_(torch.nan)
        graph.replay()
        assert relative_error(out[: starts[-1]], problem.reference()[0]) <= TOLERANCE[out.dtype]


@needs_gpu
@pytest.mark.slow
@pytest.mark.parametrize("options", ["plain", "fp8", "odd"])
@pytest.mark.parametrize("width", [64, 128, 256, LATENT])
@in_own_process
def test_every_tile_of_this_gpu_equals_torch_and_repeats_exactly(width, options):
    from vllm_accel.kernels.verify.launch import Gpu

    card = Gpu.from_device(DEVICE)
    shape = {"heads": 8, "kv_heads": 2, "size": width}
    odd = {"size": width * 3 // 4, "window": 1500, "soft_cap": 3.0, "sinks": True}
    if width == LATENT:
        shape, odd = {"heads": 4, "kv_heads": 1, "size": LATENT, "rope": 64}, {}
    odd |= {"block_size": 48, "dtype": torch.float16}
    shape |= {"plain": {}, "fp8": {"fp8": FP8[0]}, "odd": odd}[options]
    for tile in tiles_for(card.arch, width):
        tokens = tile.rows // 4
        short = [(1 + i % tokens, tokens + 37 * i % 400) for i in range(40)]
        problem = problem_of([(tokens, 50_001), (0, 0), (1, 0), *short, (1, 3000)], **shape)
        scratch = scratch_for(problem, units=card.compute_units)
        assert_solved(problem, scratch)
        outs = [problem.blank_output() for _ in range(20)]
        for out in outs:
            problem.solve(scratch, out)
        assert all(torch.equal(out, outs[0]) for out in outs)  # A race would show here.


@pytest.mark.parametrize("causal", [True, False])
@in_own_process
def test_the_reference_equals_torchs_own_attention(causal):
    problem = problem_of(
        [(5, 48)], heads=6, kv_heads=2, size=64, dtype=torch.float32, causal=causal
    )
    layer, blocks = problem.layer, problem.batch.block_table[0, :3].long()
    keys, values = (
        part[blocks].flatten(0, 1).transpose(0, 1) for part in (layer.keys, layer.values)
    )
    expected = torch.nn.functional.scaled_dot_product_attention(
        problem.query.transpose(0, 1),
        keys,
        values,
        attn_mask=torch.ones(5, 48, dtype=torch.bool, device=DEVICE).tril(43 if causal else 48),
        scale=layer.scale,
        enable_gqa=True,
    )
    torch.testing.assert_close(problem.reference()[0], expected.transpose(0, 1))


@in_own_process
def test_arguments_that_would_corrupt_memory_are_refused():
    one = problem_of([(2, 20)], heads=2, kv_heads=2, size=64)
    two = problem_of([(2, 20)] * 2, heads=2, kv_heads=2, size=64)
    with pytest.raises(ValueError, match="scratch is for 1 requests"):
        two.solve(scratch_for(one), two.blank_output())
    with pytest.raises(ValueError, match="must be contiguous"):
        one.solve(scratch_for(one), one.blank_output().transpose(0, 1))
    values = one.layer.values.transpose(1, 2).contiguous().transpose(1, 2)
    with pytest.raises(ValueError, match="same strides"):
        replace(one, layer=replace(one.layer, values=values)).solve(
            scratch_for(one), one.blank_output()
        )
    with pytest.raises(ValueError, match="up to 512 elements"):
        scratch_for(problem_of([(1, 1)], heads=1, kv_heads=1, size=1024))
