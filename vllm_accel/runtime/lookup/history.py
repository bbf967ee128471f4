"""Each request's tokens on the device, for a model runner that keeps them only on the host.

Under async scheduling the host learns of a token a step too late to copy after it.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from vllm_accel.kernels.lookup.search import REACH


class Request(Protocol):
    prompt_token_ids: list[int] | None
    output_token_ids: list[int]


class History:
    def __init__(self, rows: int, max_length: int, device: torch.device) -> None:
        self._width = min(max_length, REACH)
        # Rejected tokens go to one more column, which spares a mask of unknown size.
        self._cells = torch.zeros(rows, self._width + 1, dtype=torch.int32, device=device)
        self.tokens = self._cells[:, : self._width]
        self.lengths = torch.zeros(rows, dtype=torch.int32, device=device)
        self._decoding = torch.zeros(rows, dtype=torch.bool, device=device)
        self._held: dict[str, tuple[Request, int]] = {}
        self._free = list(range(rows))

    def rows_of(self, names: Sequence[str], requests: Mapping[str, Request]) -> Tensor:
        """A request that is new here brings its tokens from the host."""
        for name, (request, _) in list(self._held.items()):
            if requests.get(name) is not request:
                self._release(name)
        for name in names:
            if name not in self._held:
                if not self._free:  # It is held by a request that was preempted.
                    self._release(next(each for each in self._held if each not in names))
                self._admit(name, requests[name])
        return self._sent([self._held[name][1] for name in names], torch.int64)

    def append(self, rows: Tensor, sampled: Tensor, counts: Tensor) -> Tensor:
        """The first `counts` tokens of each row. Returns which rows have verified a proposal."""
        verified, self._decoding[rows] = self._decoding[rows] & (counts > 0), counts > 0
        steps = torch.arange(sampled.shape[1], device=sampled.device)
        places = (self.lengths[rows, None] + steps) % self._width
        places = torch.where(steps < counts[:, None], places, self._width)
        self._cells[rows[:, None], places] = sampled.to(torch.int32)
        self.lengths[rows] += counts.to(torch.int32)
        return verified

    def _admit(self, name: str, request: Request) -> None:
        row = self._free.pop()
        self._held[name] = request, row
        known = [*(request.prompt_token_ids or ()), *request.output_token_ids][-self._width :]
        self.tokens[row, : len(known)] = self._sent(known, torch.int32)
        self.lengths[row : row + 1].fill_(len(known))
        self._decoding[row : row + 1].fill_(False)

    def _release(self, name: str) -> None:
        self._free.append(self._held.pop(name)[1])

    def _sent(self, numbers: list[int], dtype: torch.dtype) -> Tensor:
        device = self.tokens.device
        pinned = torch.tensor(numbers, dtype=dtype, pin_memory=device.type != "cpu")
        return pinned.to(device, non_blocking=True)
