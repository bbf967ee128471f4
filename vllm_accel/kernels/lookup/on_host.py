"""The same search in numpy, for the host, where torch's many small operators cost far more."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vllm_accel.kernels.lookup.search import LONGEST_MATCH, REACH


def search(history: Tensor, rows: Tensor, lengths: Tensor, longest: int) -> Tensor:
    texts, width = history.numpy(), history.shape[1]
    scores = [
        _score(texts[row, :length] if length <= width else np.roll(texts[row], -length))
        for row, length in zip(rows.tolist(), lengths.tolist(), strict=True)
    ]
    return torch.from_numpy(np.array(scores, np.int32))


def _score(text: NDArray[np.int32]) -> int:
    ends, score = np.flatnonzero(text[:-1] == text[-1:]), 0
    for size in range(1, LONGEST_MATCH + 1):
        if not len(ends):
            break
        score = (size + 1) * REACH - (len(text) - ends[-1])
        ends = ends[ends >= size]
        ends = ends[text[ends - size] == text[-1 - size]]
    return score
