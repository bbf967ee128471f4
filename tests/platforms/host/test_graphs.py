"""What is recorded must replay as it ran, at any size, and what cannot must not be replayed."""

import pytest
import torch

from tests.support.isolated import isolated

pytestmark = pytest.mark.slow

PADDED = 23
GENERATOR = torch.Generator().manual_seed(0)
TABLE, WEIGHT = torch.randn(2, 6, 8, generator=GENERATOR)
# A long one before a short one, which must not see what that left behind.
INPUTS = [torch.randn(rows, 8, generator=GENERATOR) for rows in (3, 22, 1, 5)]


def replay(function):
    """The result for each input, all from one graph; or what stood in the way."""
    from vllm_accel.platforms.host import worker  # noqa: F401  (the worker's imports come first)
    from vllm_accel.platforms.host.graphs.recording import Obstacle
    from vllm_accel.platforms.host.graphs.replay import Graph

    try:
        graph = Graph(function, {"x": torch.zeros(PADDED, 8)}, {PADDED: len(INPUTS[0])})
    except Obstacle as obstacle:
        return str(obstacle)
    return [graph({"x": x}, {PADDED: len(x)}, {}) for x in INPUTS]


def mixed(x):
    """Native steps, operations that have none, views, writes in place and a literal."""
    from vllm_accel.kernels.host import ops

    left, right = x.chunk(2, dim=-1)
    y = torch.cat([-right, left], dim=-1) * x.cos()
    y[:, :2] += torch.tensor([1.0, 2.0])
    total = torch.zeros_like(y).add_(y, alpha=2)
    return [torch.nn.functional.silu(total) - y, ops.linear(y, WEIGHT, None), x.argsort()]


def rows_elsewhere(x):
    """The tokens in another dimension, merged with one, and counted in an argument."""
    heads = x.view(1, -1, 2, 4).transpose(1, 2)
    turned = (torch.cat([heads, -heads], dim=-1) * x[None, None]).transpose(1, 2)
    merged = (x + x).view(-1, 4).softmax(-1).view(-1, 8)
    indices = (x.view(-1, 2) > 0).sum(-1) + 2
    return [turned, merged + torch.ones(len(x), 1), TABLE.index_select(0, indices).view(-1, 32)]


def across_rows(x):
    return [(x.T @ x).tanh(), x - x.amax()]


@pytest.mark.parametrize("function", [mixed, rows_elsewhere, across_rows])
def test_one_graph_computes_inputs_of_every_length(function):
    torch.testing.assert_close(isolated(replay, function), [function(x) for x in INPUTS])


def test_what_a_replay_would_get_wrong_is_refused():
    like_the_padding = torch.ones(PADDED, 8)
    unrepeatable = {
        "_local_scalar_dense": lambda x: x * x.sum().item(),
        "index": lambda x: x[x > 0],
        "rand_like": lambda x: torch.rand_like(x),
        "a constant of shape": lambda x: x @ like_the_padding.T,
        "a result of type": lambda x: (x, 1),
    }
    obstacles = isolated(lambda: {name: replay(each) for name, each in unrepeatable.items()})
    for name, obstacle in obstacles.items():
        assert name in obstacle
