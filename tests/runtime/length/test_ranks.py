"""The roll call of data-parallel ranks, through torch's own store."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch

from vllm_accel.findings import Refused
from vllm_accel.runtime.length import ranks


def roll_call(ceilings):
    """Return what each rank raises. One whose ceiling is None has a fixed length."""
    store = torch.distributed.HashStore()
    cores = [mock.Mock(dp_store=store, dp_size=len(ceilings), dp_rank=n) for n in (0, 1)]
    automatic = [ranks.Ranks(*rank) for rank in zip(cores, ceilings, strict=True) if rank[1]]
    with ThreadPoolExecutor() as pool:
        return [call.exception() for call in [pool.submit(rank.attach) for rank in automatic]]


def test_ranks_with_one_ceiling_start():
    assert roll_call([3, 3]) == [None, None]


@pytest.mark.parametrize("ceilings", [[3, None], [3, 2]])
def test_ranks_that_would_draft_different_lengths_refuse_to_start(ceilings, monkeypatch):
    monkeypatch.setattr(ranks, "ROLL_CALL", timedelta(milliseconds=50))
    for error in roll_call(ceilings):
        assert isinstance(error, Refused)
        assert "VLLM_ACCEL_DRAFT_LENGTH=auto on every node" in str(error)
