"""What is recorded must replay as it ran, and what cannot must not be replayed."""

import pytest
import torch

from tests.support.isolated import isolated


def replay(function, first, second):
    from vllm_accel.host import worker  # noqa: F401  (the worker's imports come first)
    from vllm_accel.host.graphs import lowering
    from vllm_accel.host.graphs.recording import record
    from vllm_accel.host.graphs.replay import Graph

    recording = record(lambda: function(first), whole=lowering.RULES)
    return recording.obstacle or Graph({"x": first}, recording)({"x": second}, {})


def mixed(x):
    """Native steps, operations that have none, views, writes in place and a literal."""
    left, right = x.chunk(2, dim=-1)
    y = torch.cat([-right, left], dim=-1) * x.cos()
    y[:, :2] += torch.tensor([1.0, 2.0])
    total = torch.zeros_like(y).add_(y, alpha=2)
    return [torch.nn.functional.silu(total) - y, (y.T @ y).tanh(), x.argsort()]


@pytest.mark.slow
def test_a_replay_computes_from_its_new_input_or_is_refused():
    first, second = torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(0))
    unrepeatable = [lambda x: x * x.sum().item(), lambda x: x[x > 0], torch.rand_like]
    result, *obstacles = isolated(
        lambda: [replay(each, first.clone(), second) for each in (mixed, *unrepeatable)]
    )
    torch.testing.assert_close(result, mixed(second))
    assert [name.split(".")[1] for name in obstacles] == [
        "_local_scalar_dense",
        "index",
        "rand_like",
    ]
