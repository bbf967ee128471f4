"""The C++ kernels against plain torch, on each instruction set that this processor has."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_accel.kernels.host import _native, ops, reference, steps
from vllm_accel.kernels.host.paged import PagedCache, RaggedBatch, Scoring

TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
dtypes = st.sampled_from(list(TOLERANCE))
seeds = st.integers(0, 2**16)
few = settings(max_examples=40)


@pytest.fixture(scope="module", params=_native.instruction_sets(), autouse=True)
def instruction_set(request):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    _native.choose_instruction_set(request.param)
    yield
    _native.choose_instruction_set(_native.instruction_sets()[0])
    torch.set_num_threads(threads)


def run(step, *batches):
    steps.Program([step])(batches)


def assert_close(actual, expected):
    tolerance = TOLERANCE[actual.dtype]
    torch.testing.assert_close(actual.double(), expected.double(), atol=tolerance, rtol=tolerance)


@few
@given(dtypes, st.integers(0, 15), st.integers(0, 70), st.integers(1, 140), st.booleans(), seeds)
def test_linear(dtype, tokens, features, depth, biased, seed):
    torch.manual_seed(seed)
    x = torch.randn(tokens, depth + 3).to(dtype)[:, 3:]  # rows that are neither dense nor aligned
    weight = (torch.randn(features, depth) / depth**0.5).to(dtype)
    bias = torch.randn(features).to(dtype) if biased else None
    expected = x.double() @ weight.double().T + (bias.double() if biased else 0)
    assert_close(ops.linear(x, weight, bias), expected)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_a_row_of_a_product_is_the_same_in_any_batch(dtype):
    """So that verifying a token gives exactly what decoding it does. 200 rows span panels."""
    torch.manual_seed(0)
    x, weight = torch.randn(200, 600).to(dtype), (torch.randn(400, 600) / 25).to(dtype)
    together = ops.linear(x, weight, None)
    assert_close(together, x.double() @ weight.double().T)
    for rows in (slice(0, 1), slice(7, 11), slice(190, 200)):
        assert torch.equal(ops.linear(x[rows], weight, None), together[rows])


def paged(requests, kv_heads, sizes, block_size, dtype):
    """A batch of (queries, earlier tokens), over a shuffled cache whose unused slots are NaN."""
    lengths = [queries + earlier for queries, earlier in requests]
    width = -(-max(*lengths, 1) // block_size)
    table = torch.randperm(len(requests) * width).view(-1, width).int()
    cache = PagedCache(
        *(torch.full((table.numel(), kv_heads, block_size, s), torch.nan).to(dtype) for s in sizes)
    )
    contexts = [[torch.randn(n, kv_heads, s).to(dtype) for s in sizes] for n in lengths]
    starts = torch.tensor([0] + [queries for queries, _ in requests]).cumsum(0).int()
    at = [torch.arange(n) for n in lengths]
    slots = [
        row[p // block_size] * block_size + p % block_size for row, p in zip(table, at, strict=True)
    ]
    batch = RaggedBatch(starts, torch.tensor(lengths).int(), table, torch.cat(slots))
    return cache, batch, contexts


def attend(query, keys, values, scoring):
    """One query [heads, size] over the tokens up to its own."""
    seen = slice(-scoring.window or None, None)
    keys, values = (
        each[seen].double().repeat_interleave(len(query) // each.shape[1], 1)
        for each in (keys, values)
    )
    scores = (query.double() * keys).sum(-1) * scoring.scale
    if scoring.soft_cap:
        scores = (scores / scoring.soft_cap).tanh() * scoring.soft_cap
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.double()[None]])
    return (scores.softmax(0)[: len(values), :, None] * values).sum(0)


@pytest.mark.parametrize("kernels", [ops, reference], ids=["native", "without a compiler"])
@few
@given(
    dtype=dtypes,
    requests=st.lists(
        st.tuples(st.sampled_from([0, 1, 1, 3, 4, 29]), st.integers(0, 150)), min_size=1, max_size=3
    ),
    kv_heads=st.integers(1, 3),
    group=st.sampled_from([1, 2, 3, 7, 26]),
    sizes=st.sampled_from([(64, 64), (80, 80), (13, 13), (96, 20)]),
    block_size=st.sampled_from([1, 16, 24, 128]),
    window=st.sampled_from([0, 0, 1, 5, 70]),
    soft_cap=st.sampled_from([0.0, 2.0]),
    sunk=st.booleans(),
    seed=seeds,
)
def test_attention(
    kernels, dtype, requests, kv_heads, group, sizes, block_size, window, soft_cap, sunk, seed
):
    torch.manual_seed(seed)
    cache, batch, contexts = paged(requests, kv_heads, sizes, block_size, dtype)
    kernels.store_kv(*map(torch.cat, zip(*contexts, strict=True)), cache, batch)
    heads = kv_heads * group
    scoring = Scoring(sizes[0] ** -0.5, window, soft_cap, torch.randn(heads) if sunk else None)
    query = torch.randn(int(batch.query_starts[-1]), heads, sizes[0]).to(dtype)
    out = query.new_full((len(query), heads, sizes[1]), torch.nan)
    kernels.paged_attention(query, cache, batch, scoring, out)

    rows = iter(range(len(query)))
    for (queries, earlier), (keys, values) in zip(requests, contexts, strict=True):
        for end, row in zip(range(earlier + 1, earlier + queries + 1), rows, strict=False):
            assert_close(out[row], attend(query[row], keys[:end], values[:end], scoring))


POINTWISE = {
    "copy": lambda a: a,
    "neg": torch.neg,
    "silu": torch.nn.functional.silu,
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
}


@few
@given(dtypes, st.sampled_from(list(POINTWISE)), st.integers(1, 4), st.integers(1, 70), seeds)
def test_pointwise(dtype, op, rows, size, seed):
    torch.manual_seed(seed)
    a = (10 * torch.randn(rows, 3, size + 1)).to(dtype)[..., 1:]
    operands = [a, torch.randn(rows, 1, size).to(dtype)][: 2 if op in ("add", "sub", "mul") else 1]
    out = torch.empty(a.shape, dtype=dtype)
    run(steps.pointwise(op, a, operands[1] if operands[1:] else None, out))
    if op == "silu":
        assert_close(out, POINTWISE[op](a.double()))
    else:
        assert torch.equal(out, POINTWISE[op](*operands))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_rounded_as_torch_rounds_it(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)[None]
    factors, out = torch.full_like(values, 1.37), torch.empty_like(values)
    run(steps.pointwise("mul", values, factors, out))
    torch.testing.assert_close(out, values * factors, atol=0, rtol=0, equal_nan=True)


@few
@given(dtypes, st.integers(1, 4), st.integers(1, 70), st.booleans(), seeds)
def test_rms_norm(dtype, rows, size, with_residual, seed):
    torch.manual_seed(seed)
    x, residual, out, total = torch.randn(4, rows, size).to(dtype)
    weight = torch.randn(size).to(dtype)
    both = x.double() + residual.double() * with_residual
    extras = (residual, total) if with_residual else (None, None)
    run(steps.rms_norm(x, extras[0], weight, 1e-5, out, extras[1]))
    assert_close(out, torch.nn.functional.rms_norm(both, [size], weight.double(), 1e-5))
    if with_residual:
        assert_close(total, both)


@few
@given(dtypes, st.integers(1, 1300), st.sampled_from([0.0, 0.9, 1.0]), seeds)
def test_argmax_takes_the_first_of_equals(dtype, size, masked, seed):
    torch.manual_seed(seed)
    x = (torch.randn(3, size) * 2 - 9).round().to(dtype)
    x[torch.rand(x.shape) < masked] = -torch.inf
    assert torch.equal(ops.argmax(x), x.argmax(-1))


@few
@given(dtypes, st.integers(0, 37), st.sampled_from([8, 700]), seeds)
def test_steps_compute_only_the_rows_in_use(dtype, rows, size, seed):
    """The larger size is enough for threads to share the rows."""
    torch.manual_seed(seed)
    x, weight = torch.randn(37, 2, size).to(dtype), torch.randn(5, size).to(dtype)
    indices = torch.randint(5, [37])

    def outputs(in_use):
        product, gathered = x.new_full((37, 5), 7), x.new_full((37, size), 7)
        negated, normed, best = torch.full_like(x, 7), torch.full_like(x, 7), indices * 0 + 7
        program = [
            steps.linear(x[:, 0], weight, None, product),
            steps.gather_rows(weight, indices, gathered),
            steps.pointwise("neg", x.transpose(0, 1), None, negated.transpose(0, 1)),
            steps.rms_norm(x, None, weight[0], 1e-5, normed, None),
            steps.argmax(x[:, 1], best),
        ]
        steps.Program(program)(in_use=in_use)
        return product, gathered, negated, normed, best

    whole = outputs({})
    assert torch.equal(whole[2], -x)
    for part, full in zip(outputs({37: rows, 4: 1}), whole, strict=True):
        assert torch.equal(part[:rows], full[:rows])
        assert (part[rows:] == 7).all()
    for outside in (-1, 38):
        with pytest.raises(ValueError, match="more rows are in use"):
            outputs({37: outside})


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_gather_rows(index_type):
    table, out = torch.randn(9, 5), torch.empty(3, 5)
    run(steps.gather_rows(table, torch.tensor([8, 0, 8], dtype=index_type), out))
    assert torch.equal(out, table[[8, 0, 8]])
    for outside in (-1, 9):
        with pytest.raises(ValueError, match="outside the table"):
            run(steps.gather_rows(table, torch.tensor([0, 1, outside], dtype=index_type), out))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("block_table", [[0, 2]], "block id is outside"),
        ("block_table", [[-1, 0]], "block id is outside"),
        ("block_table", [[0]], "outgrows the block table"),
        ("context_lengths", [33], "outgrows the block table"),
        ("context_lengths", [2], "shorter than its queries"),
        ("context_lengths", [-5], "shorter than its queries"),
        ("context_lengths", [20, 20], "one longer"),
        ("query_starts", [0, 4], "within the tokens"),
        ("query_starts", [2, 1], "must rise"),
        ("query_starts", [-1, 2], "must rise"),
        ("slots", [0, 1, 32], "slot is outside"),
        ("slots", [0, 1, 2, 3], "more slots than tokens"),
    ],
)
def test_a_bad_batch_raises(field, value, message):
    cache, good, _ = paged([(3, 17)], 1, (8, 8), 16, torch.float32)
    fields = vars(good) | {"slots": good.slots[-3:]}
    batch = RaggedBatch(**fields | {field: torch.tensor(value, dtype=fields[field].dtype)})
    x = torch.zeros(3, 1, 8)
    both = [steps.store_kv(x, x, cache, 0), steps.attention(x, cache, 0, Scoring(1.0), x.clone())]
    with pytest.raises(ValueError, match=message):
        steps.Program(both)([batch])


@few
@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=4), min_size=4, max_size=4))
def test_shapes_that_do_not_fit_raise(shapes):
    a, b, c, d = (torch.zeros(*shape) for shape in shapes)
    out, cache = torch.zeros(5, 7), PagedCache(b, c)  # a shape that none of the others has
    for make in (
        lambda: steps.linear(a, b, None, out),
        lambda: steps.rms_norm(a, None, b, 1e-5, out, None),
        lambda: steps.gather_rows(a, b.long(), out),
        lambda: steps.argmax(a, out.long()),
        lambda: steps.attention(a, cache, 0, Scoring(1.0, sinks=d), out),
        lambda: steps.store_kv(a, out, cache, 0),
    ):
        with pytest.raises(ValueError, match=r"must|has no heads"):
            make()


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (torch.zeros(4, 8).half(), "match x in type"),
        (torch.zeros(4, 8).double(), "expected float32"),
        (torch.zeros(8, 4).T, "must be dense"),
    ],
)
def test_a_tensor_of_the_wrong_kind_raises(weight, message):
    with pytest.raises(ValueError, match=message):
        steps.linear(torch.zeros(2, 8), weight, None, torch.zeros(2, 4))
