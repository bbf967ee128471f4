"""Lookup's own copy of each request's tokens, on the device.

Model runner V1 has the tokens only on the host, a step late under async scheduling. V2 keeps them
in host memory, in a buffer that its sampler and every logits processor hold too.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from vllm_accel.kernels.lookup.search import REACH


class History:
    def __init__(self, rows: int, max_length: int, device: torch.device) -> None:
        self._width = min(max_length, REACH)
        # Rejected tokens go to one more column, which spares a mask of unknown size.
        self._cells = torch.zeros(rows, self._width + 1, dtype=torch.int32, device=device)
        self.tokens = self._cells[:, : self._width]
        self.lengths = torch.zeros(rows, dtype=torch.int32, device=device)
        self._length_bounds = [0] * rows
        self.longest = 0
        """An upper bound on the lengths of the last batch, which the host knows without waiting."""

    def admit(self, row: int, tokens: Sequence[int]) -> None:
        """Give a row to a new request."""
        tokens = tokens[-self._width :]
        self.tokens[row, : len(tokens)] = self.upload(tokens, torch.int32)
        self.lengths[row : row + 1].fill_(len(tokens))
        self._length_bounds[row] = len(tokens)

    def append(self, batch: list[int], sampled: Tensor, counts: Tensor) -> Tensor:
        """Append the first `counts` sampled tokens to the batch's rows, and return those rows."""
        rows = self.upload(batch, torch.int64)
        steps = torch.arange(sampled.shape[1], device=sampled.device)
        places = (self.lengths[rows, None] + steps) % self._width
        places = torch.where(steps < counts[:, None], places, self._width)
        self._cells[rows[:, None], places] = sampled.to(torch.int32)
        self.lengths[rows] += counts.to(torch.int32)
        for row in batch:
            self._length_bounds[row] += sampled.shape[1]
        self.longest = max(self._length_bounds[row] for row in batch)
        return rows

    def upload(self, numbers: Sequence[int], dtype: torch.dtype) -> Tensor:
        device = self.tokens.device
        pinned = torch.tensor(numbers, dtype=dtype, pin_memory=device.type != "cpu")
        return pinned.to(device, non_blocking=True)


class CachedRequest(Protocol):
    prompt_token_ids: list[int] | None
    output_token_ids: list[int]
    sampling_params: object


class RowTable:
    """Gives each request a lasting row of the history, since model runner V1 reorders its own."""

    def __init__(self, rows: int, admit: Callable[[int, Sequence[int], object], None]) -> None:
        self._admit = admit
        self._holders: dict[str, tuple[CachedRequest, int]] = {}
        self._free = list(range(rows))

    def rows_of(self, batch: Sequence[str], requests: Mapping[str, CachedRequest]) -> list[int]:
        """Return the batch's rows. A request that has none is admitted from the host's tokens."""
        for name, (request, _) in list(self._holders.items()):
            if requests.get(name) is not request:
                self._release(name)
        for name in batch:
            if name not in self._holders:
                if not self._free:  # A preempted request holds one.
                    self._release(next(holder for holder in self._holders if holder not in batch))
                request, row = self._holders[name] = requests[name], self._free.pop()
                prompt = request.prompt_token_ids or []
                self._admit(row, [*prompt, *request.output_token_ids], request.sampling_params)
        return [self._holders[name][1] for name in batch]

    def _release(self, name: str) -> None:
        self._free.append(self._holders.pop(name)[1])
