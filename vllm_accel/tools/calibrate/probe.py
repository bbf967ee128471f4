"""Scores sets of aux layers inside vLLM's workers, on the target and the draft that they loaded.

While the engine prefills one known text, the target hands over every layer that is wanted, and
the draft's pass over that text is repeated for each candidate. So any draft that vLLM can run is
measured as vLLM runs it, on any device, and no hidden state is stored or leaves the worker.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_accel.compat.configs import Fields
from vllm_accel.patching import Edits
from vllm_accel.tools.calibrate.block_pass import Blocks, first_logits

Sums = list[tuple[float, int]]
"""For each candidate: its cross-entropy summed over the answer, and the tokens it got right."""


class Probe:
    """A worker extension: vLLM adds these methods to its worker, for `collective_rpc`."""

    model_runner: Any

    def accel_begin_pass(
        self, candidates: list[list[int]], start: int, end: int, blocks: Fields | None = None
    ) -> None:
        """The next request has `end` tokens, and its answer begins at `start`.

        `blocks` are the fields of `Blocks`, for a block draft.
        """
        runner = self.model_runner
        proposer = getattr(runner, "drafter", None) or runner.speculator
        models, laid_out = (
            (runner.get_model(), proposer.model),
            Blocks(**blocks) if blocks else None,
        )
        self._accel_pass = _Pass(*models, candidates, start, end, laid_out)

    def accel_end_pass(self) -> Sums | None:
        """Empty on a rank that gets no logits. None if the target did not give every state."""
        self._accel_pass.edits.undo()
        return self._accel_pass.sums


class _Pass:
    def __init__(
        self,
        target: Any,
        draft: Any,
        candidates: Sequence[Sequence[int]],
        start: int,
        end: int,
        blocks: Blocks | None,
    ) -> None:
        self.sums: Sums | None = []
        self.edits, self._blocks = Edits(), blocks
        self._target, self._draft, self._candidates = target, draft, candidates
        self._ids = sorted({each for candidate in candidates for each in candidate})
        self._states: dict[int, Tensor] = {}
        # The draft's row i has read token i + 1, and so guesses what the target's row i + 1 does.
        self._target_rows, self._draft_rows = slice(start, end), slice(start - 1, end - 1)
        _remove_own_hooks(target)
        target.set_aux_hidden_state_layers(tuple(self._ids))
        self._run_target, self._run_draft = target.forward, draft.forward
        self.edits.replace(target, "forward", self._keep_states)
        self.edits.replace(draft, "forward", self._try_candidates)
        self.edits.commit()

    def _keep_states(self, *args: Any, **kwargs: Any) -> tuple[Tensor, list[Tensor]]:
        output = self._run_target(*args, **kwargs)
        hidden, states = output if isinstance(output, tuple) else (output, [])
        if len(states) == len(self._ids):
            self._states = dict(zip(self._ids, states, strict=True))
            self._wanted = self._target.compute_logits(hidden[self._target_rows])
            if self._blocks:  # Their pass needs nothing of the runner's.
                self._score({})
        else:
            self.sums = None
        # The runner wants as many states as the draft takes. What it drafts from them is unused.
        return hidden, [(states or [hidden])[0]] * len(self._candidates[0])

    def _try_candidates(self, **inputs: Any) -> Any:
        self._score(inputs)
        return self._run_draft(**inputs)

    def _score(self, inputs: dict[str, Any]) -> None:
        states, self._states = self._states, {}
        if states:
            guesses = (self._guess(inputs, [states[i] for i in ids]) for ids in self._candidates)
            judge = None
            for logits in guesses:  # Every rank takes part, though some get no logits.
                if logits is not None and self._wanted is not None and self.sums is not None:
                    judge = judge or _Judge(self._wanted, logits)
                    self.sums.append(judge.score(logits))

    def _guess(self, inputs: dict[str, Any], states: list[Tensor]) -> Tensor | None:
        if self._blocks:
            return first_logits(self._draft, torch.cat(states, dim=-1), self._blocks)
        combined = self._draft.combine_hidden_states(torch.cat(states, dim=-1))
        hidden = torch.zeros_like(inputs["hidden_states"])  # Either may be padded.
        rows = min(len(hidden), len(combined))
        hidden[:rows] = combined[:rows]
        output = self._run_draft(**inputs | {"hidden_states": hidden})
        return self._draft.compute_logits(output[0][self._draft_rows])


def _remove_own_hooks(target: Any) -> None:
    """vLLM's Transformers backend adds hooks for each set of layers, and keeps the earlier ones."""
    for module in target.modules():
        for hooks in (module._forward_hooks, module._forward_pre_hooks):
            for key, hook in list(hooks.items()):
                owner = getattr(hook, "__self__", None)
                if hasattr(owner, "_aux_hidden_states") and hook.__name__.startswith("_record"):
                    del hooks[key]


class _Judge:
    """Compares a draft's logits with the target's, over the tokens that the draft knows."""

    def __init__(self, wanted: Tensor, any_guess: Tensor) -> None:
        width = min(wanted.shape[1], any_guess.shape[1])
        self._known = (any_guess[0, :width] != -torch.inf).nonzero().flatten()
        self._choices = wanted.argmax(dim=-1)
        self._distribution = wanted[:, self._known].float().softmax(dim=-1)

    def score(self, logits: Tensor) -> tuple[float, int]:
        guess = logits[:, self._known].float().log_softmax(dim=-1)
        right = self._known[guess.argmax(dim=-1)] == self._choices
        return float(-(self._distribution * guess).sum()), int(right.sum())
