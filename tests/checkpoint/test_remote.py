"""A hub that fails now and then, under each of its client's releases."""

import os
import time
from itertools import count

import pytest
import torch
from safetensors.torch import save_file

from tests.support.isolated import isolated
from tests.tools.check.hub import Hub
from vllm_accel.checkpoint import CheckpointError, Uninspectable
from vllm_accel.checkpoint.formats import read_values
from vllm_accel.checkpoint.hubs import Access, locate
from vllm_accel.checkpoint.tensors import read_headers

pytestmark = [pytest.mark.slow, pytest.mark.every_line]
REPOSITORIES = ("org/pickled", "org/safe")


def vocabulary_map(name, revision=None):
    try:
        source = locate(name, Access(revision))
        return read_values(source, read_headers(source)["d2t"])
    except CheckpointError as error:
        return error


def failing(status, requests):
    """Counted from 0."""
    numbers = count()
    return lambda *_: status if next(numbers) in requests else None


def cases(root):
    hub, waits = Hub(root), []
    os.environ.update(HF_ENDPOINT=hub.url, HF_HOME=str(root.with_name("home")))
    for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN"):
        os.environ.pop(name, None)
    time.sleep = waits.append
    found = {"empty": vocabulary_map("org/empty"), "revision": vocabulary_map("org/safe", "a")}
    for name in REPOSITORIES:
        asked = []
        hub.fault = lambda *request, asked=asked: asked.append(request)
        vocabulary_map(name)
        hub.fault = failing(429, range(0, 1000, 2))
        waits.clear()
        found[name, "busy"] = vocabulary_map(name), len(waits), len(asked)
        for status in (429, 403, 206):
            found[name, status] = []
            for first in range(1, len(asked)):
                hub.fault = failing(status, range(first, 1000))
                found[name, status].append(vocabulary_map(name))
    hub.stop()
    return found


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    root = tmp_path_factory.mktemp("remote") / "hub"
    for name in (*REPOSITORIES, "org/empty"):
        (root / name).mkdir(parents=True)
    tensors = {"fc.weight": torch.ones(1 << 18), "d2t": torch.arange(3)}
    torch.save(tensors, root / "org/pickled/pytorch_model.bin")
    save_file(tensors, root / "org/safe/model.safetensors")
    (root / "org/empty/model.safetensors").touch()
    return isolated(cases, root, fresh=True)  # The hub's client reads its address as it loads.


@pytest.mark.parametrize("name", REPOSITORIES)
def test_each_request_is_made_again_after_a_429(found, name):
    result, waits, requests = found[name, "busy"]
    assert (result, waits) == ((0, 1, 2), requests)


@pytest.mark.parametrize("name", REPOSITORIES)
@pytest.mark.parametrize(
    ("status", "cause"),
    [
        (429, "is limiting requests.*Try again later"),
        (403, "did not give"),
        (206, "other bytes|not tell the size"),
    ],
)
def test_no_file_is_blamed_for_a_read_that_failed(found, name, status, cause):
    assert len(found[name, status]) > 3
    for error in found[name, status]:
        with pytest.raises(Uninspectable, match=cause):
            raise error


def test_an_empty_file_is_still_blamed(found):
    assert str(found["empty"]) == "org/empty/model.safetensors is empty. Download it again."


def test_a_revision_is_found(found):
    assert found["revision"] == (0, 1, 2)
