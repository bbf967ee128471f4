"""The simulated cards are as strict as real ones, so that a test on them can fail."""

import pytest
import torch

from tests.simulated.any_card import graphs, streams
from tests.simulated.any_card.memory import CARD
from tests.simulated.any_card.operators import Card


class Cuda(Card):
    device_type = "cuda"


@pytest.fixture
def values():
    with Cuda():
        yield torch.tensor([1, 2, 3], device="cuda")


def test_what_comes_from_the_cards_tensors_is_on_the_card(values):
    host = torch.zeros(3)
    with torch.device("cuda:1"):
        by_default = torch.ones(1)
    theirs = values[1:] * 2, values.float(), host.to(values.device), host.cuda(), by_default
    assert [each.device for each in theirs] == [CARD] * len(theirs)
    assert CARD not in [each.device for each in (values.cpu(), host.copy_(values), host + 1)]
    assert values.to("cuda") is values


def test_a_replay_keeps_the_addresses_and_the_hosts_values_of_its_capture(values):
    graph, length, captured = graphs.Graph(), torch.tensor([2]), values
    with graphs.capture(graph):
        total = (values[: (length + 0).item()] * 10).sum()
    captured += 1
    length += 1
    values.data = torch.zeros_like(values)
    graph.replay()
    assert total.item() == 50


@pytest.mark.parametrize(
    "wait",
    [
        lambda values: values[0].item(),
        lambda values: values.tolist(),
        lambda values: values.cpu(),
        lambda values: bool(values.any()),
        lambda values: values[values > 1],
        lambda values: values[: values[0]],
        lambda values: values.repeat_interleave(values),
        lambda values: torch.tensor([1], device=values.device),
        lambda _: streams.Event().synchronize(),
        lambda _: streams.synchronize(),
    ],
)
def test_a_wait_for_the_device_fails_during_capture(values, wait):
    wait(values)
    with pytest.raises(graphs.CaptureError), graphs.capture(graphs.Graph()):
        wait(values)


def test_a_copy_to_the_host_arrives_only_once_it_is_waited_for(values):
    pinned, before, after = torch.zeros(3, pin_memory=True), streams.Event(), streams.Event()
    with streams.Stream():
        before.record()
        array = values.to("cpu", non_blocking=True).numpy()
        pinned.copy_(values, non_blocking=True)
        after.record()
    values += 1
    before.synchronize()
    streams.current_stream().synchronize()
    assert array.tolist() == [streams.POISON] * 3
    assert pinned.isnan().all()
    after.synchronize()
    assert array.tolist() == pinned.tolist() == [1, 2, 3]
