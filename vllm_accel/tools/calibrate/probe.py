"""Scores sets of aux layers inside vLLM's workers, on the target and the draft that they loaded.

While the engine prefills one known text, the target hands over every layer that is wanted, and
the draft's pass over that text is repeated for each candidate. So any draft that vLLM can run is
measured as vLLM runs it, on any device, and no hidden state is stored or leaves the worker.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from vllm_accel.compat.configs import Fields
from vllm_accel.patching import Edits
from vllm_accel.tools.calibrate.block_pass import Blocks, first_logits

Sums = list[tuple[float, int]]
"""For each candidate: its cross-entropy summed over the answer, and the tokens it got right."""


class Probe:
    """A worker extension: vLLM adds these methods to its worker, for `collective_rpc`."""

    def accel_begin_pass(self, *job: Any) -> None:
        """Replace the last pass, which has kept an idle rank's dummy batches working."""
        if hasattr(self, "_accel_pass"):
            self._accel_pass.edits.undo()
        self._accel_pass: _Pass = _Pass(self, *job)

    def accel_end_pass(self) -> Sums | None:
        """Return nothing on a rank that gets no logits, and None if a state was missing."""
        return self._accel_pass.sums


class _Pass:
    def __init__(
        self,
        worker: Any,
        candidates: Sequence[Sequence[int]],
        text: list[int],
        start: int,
        layout: Fields | None,
    ) -> None:
        """The next request is `text`, with its answer at `start`. A block draft has a layout."""
        runner = worker.model_runner
        target = runner.get_model()
        draft = (getattr(runner, "drafter", None) or runner.speculator).model
        self.sums: Sums | None = []
        self.edits, self._blocks = Edits(), Blocks(text, start, **layout) if layout else None
        self._target, self._draft, self._candidates = target, draft, candidates
        self._ids = sorted({layer for candidate in candidates for layer in candidate})
        self._states: dict[int, Tensor] = {}
        # The draft's row i has read token i + 1, and so guesses what the target's row i + 1 does.
        self._target_rows = slice(start, len(text))
        self._draft_rows = slice(start - 1, len(text) - 1)
        _remove_own_hooks(target)
        target.set_aux_hidden_state_layers(tuple(self._ids))
        self._run_target, self._run_draft = target.forward, draft.forward
        self._run_step, self._has_text = worker.execute_model, False
        self.edits.replace(worker, "execute_model", self._note_text)
        self.edits.replace(target, "forward", self._keep_states)
        self.edits.replace(draft, "forward", self._try_candidates)
        self.edits.commit()

    def _note_text(self, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        """Tell the text from the dummy batches that a data-parallel rank runs around it."""
        self._has_text = bool(scheduled.scheduled_new_reqs)
        return self._run_step(scheduled, *args, **kwargs)

    def _keep_states(self, *args: Any, **kwargs: Any) -> tuple[Tensor, list[Tensor]]:
        output = self._run_target(*args, **kwargs)
        hidden, states = output if isinstance(output, tuple) else (output, [])
        if len(states) != len(self._ids):
            self.sums = None
        elif self._has_text:
            self._has_text = False
            self._states = dict(zip(self._ids, states, strict=True))
            self._wanted = self._target.compute_logits(hidden[self._target_rows])
            if self._blocks:  # Their pass needs nothing of the runner's.
                self._score({})
        # The runner wants as many states as the draft takes. What it drafts from them is unused.
        return hidden, [(states or [hidden])[0]] * len(self._candidates[0])

    def _try_candidates(self, **inputs: Any) -> Any:
        self._score(inputs)
        return self._run_draft(**inputs)

    def _score(self, inputs: dict[str, Any]) -> None:
        states, self._states = self._states, {}
        for ids in self._candidates if states else ():
            logits = self._guess(inputs, [states[layer] for layer in ids])  # Every rank takes part.
            if logits is not None and self._wanted is not None and self.sums is not None:
                self.sums.append(_compare(logits, self._wanted))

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
    """Remove the hooks that vLLM's Transformers backend added for earlier sets of layers."""
    for module in target.modules():
        for hooks in (module._forward_hooks, module._forward_pre_hooks):
            for key, hook in list(hooks.items()):
                owner = getattr(hook, "__self__", None)
                if hasattr(owner, "_aux_hidden_states") and hook.__name__.startswith("_record"):
                    del hooks[key]


def _compare(logits: Tensor, wanted: Tensor) -> tuple[float, int]:
    """Score a draft's logits against the target's, over the tokens that the draft knows."""
    known = (logits[0, : wanted.shape[1]] != -torch.inf).nonzero().flatten()
    guess, distribution = logits[:, known].float(), wanted[:, known].float().softmax(dim=-1)
    right = known[guess.argmax(dim=-1)] == wanted.argmax(dim=-1)
    return float(cross_entropy(guess, distribution, reduction="sum")), int(right.sum())
