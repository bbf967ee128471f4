"""Learns how often a copy is right at each match length, and how often the draft is there.

The tokens that a request goes on to get score both guesses, whichever of them was proposed. The
counts are integers, so ranks that have seen the same tokens hold exactly the same rates.
"""

import torch
from torch import Tensor

from vllm_accel.kernels.lookup.search import LONGEST_MATCH
from vllm_accel.runtime.lookup.history import History

UNKNOWN = -1
# A match length's counts are halved after this many trials, so that they follow the traffic.
MEMORY = 128
# Where the draft could not be scored, it gets one hit for this many trials. So it is tried again.
PATIENCE = 32
# Learning takes some sixty operators, so after the first steps only one step in a few learns.
FIRST_STEPS, PERIOD = 256, 4
# Each guess begins with one trial. It is a hit, except for half a hit after a match of one token.
_FIRST_HITS = [0.5, 0.5] + [1.0] * (LONGEST_MATCH - 1)


class HitRates:
    def __init__(self, history: History, length: int) -> None:
        self._history = history
        rows, device = len(history.lengths), history.lengths.device
        self._steps = torch.arange(length, dtype=torch.int32, device=device)
        self._first_hits = torch.tensor(_FIRST_HITS, device=device)[:, None]
        # By match length; hits and trials; the draft and the copy; and position.
        self._counts = torch.zeros(len(_FIRST_HITS), 2, 2, length, dtype=torch.int32, device=device)
        # A request has one pair of guesses at a time that awaits its tokens, or else the size 0.
        self._sizes = torch.zeros(rows, dtype=torch.int64, device=device)
        self._starts = torch.zeros(rows, dtype=torch.int32, device=device)
        self._guesses = torch.zeros(rows, 2, length, dtype=torch.int32, device=device)
        self.reset()

    @property
    def is_learning(self) -> bool:
        return self._step < FIRST_STEPS or self._step % PERIOD == 0

    def rates(self) -> tuple[Tensor, Tensor]:
        """Return the draft's and the copy's chances of being right up to each position.

        Both are [match length, position].
        """
        hits, trials = self._counts.unbind(1)
        credit = 1 + (trials[:, 1] - trials[:, 0]) / PATIENCE
        draft = (hits[:, 0] + credit) / (trials[:, 0] + credit)
        return draft, (hits[:, 1] + self._first_hits) / (trials[:, 1] + 1)

    def reset(self) -> None:
        self._counts.zero_()
        self._step = 0
        self._compare()

    def forget(self, row: int) -> None:
        self._sizes[row : row + 1].fill_(0)

    def expect(self, rows: Tensor, sizes: Tensor, drafted: Tensor, copied: Tensor) -> None:
        """Keep the guesses of those rows that have none waiting. A token may be UNKNOWN."""
        guesses = torch.stack([drafted.int(), copied.int()], dim=1)
        missing = len(self._steps) - guesses.shape[2]
        guesses = torch.nn.functional.pad(guesses, (0, missing), value=UNKNOWN)
        waiting = self._sizes[rows]
        free = waiting == 0
        self._sizes[rows] = torch.where(free, sizes, waiting)
        self._starts[rows] = torch.where(free, self._history.lengths[rows], self._starts[rows])
        self._guesses[rows] = torch.where(free[:, None, None], guesses, self._guesses[rows])

    def score(self, rows: Tensor) -> None:
        """Begin a step. If it learns, count the guesses whose tokens have all arrived."""
        self._step += 1
        if not self.is_learning:
            return
        texts, starts, sizes = self._history.tokens, self._starts[rows], self._sizes[rows]
        arrived = self._history.lengths[rows] - starts >= len(self._steps)
        truth = texts[rows[:, None], (starts[:, None] + self._steps) % texts.shape[1]]
        guesses = self._guesses[rows]
        trials = (guesses != UNKNOWN) & arrived[:, None, None]
        hits = trials & ((guesses != truth[:, None]).cumsum(dim=2) == 0)
        self._counts.index_add_(0, sizes, torch.stack([hits, trials], dim=1).int())
        self._counts //= 1 + (self._counts[:, 1:, 1:, :1] > MEMORY).int()
        self._sizes[rows] = sizes * ~arrived
        self._compare()

    def _compare(self) -> None:
        draft, copy = (rates.cumsum(dim=1) for rates in self.rates())
        self.favour_a_copy = (copy >= draft).T
        """[draft length - 1, match length]: whether a copy should have more tokens right."""
