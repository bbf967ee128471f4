"""Puts the controller into a scheduler of vLLM's or vllm-ascend's.

vLLM's own seam, a table by batch size, switches off the padding of a request that joins with one
token, and such a step then misses its graph. So the scheduler keeps working as for a fixed length,
and is told before each step what that length is.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from vllm_accel import guard
from vllm_accel.runtime.length.controller import Controller, Load, Report
from vllm_accel.runtime.seeds import is_seeded

PART = "draft-length"
Call = Callable[..., Any]


@dataclass(frozen=True)
class _Step:
    output: Any
    load: Load
    verified: int
    drafted: int
    decoding: int
    """The requests that verify a whole draft."""
    prompt_tokens: int


class DraftLength:
    """A scheduler has one as `accel_length`. If it fails, the length goes back to the ceiling."""

    def __init__(self, scheduler: Any, lengths: Sequence[int], follows: bool = False) -> None:
        """With `follows`, the data-parallel ranks set the length, and this one only proposes."""
        self.controller, self._follows = Controller(lengths), follows
        self.ceiling = self.verified = lengths[-1]
        """`verified` is what the last step drafted."""
        self.load, self.busiest_rank = Load(1, 1), 0
        """`busiest_rank` counts the requests of the rank that the others wait for."""
        self._held: int | None = None
        self._seeded: set[str] = set()
        self._scheduler = scheduler
        self._in_flight: deque[_Step] = deque()
        self._last_output: float | None = None

    def attach(self) -> None:
        """Wrap the instance's methods, which vllm-ascend's schedulers override."""
        scheduler = self._scheduler
        wrappers: dict[str, Call] = {
            "schedule": self._schedule,
            "_update_after_schedule": self._choose,
            "_request_remaining_blocks": self._reserve,
            "update_from_output": self._observe,
        }
        wrapped = {
            name: guard.wrap(PART, w, getattr(scheduler, name)) for name, w in wrappers.items()
        }
        vars(scheduler).update(wrapped, dynamic_sd_lookup=None, accel_length=self)

    def hold(self, length: int | None) -> None:
        """Stay at one of the controller's lengths, and learn nothing. None lets it choose again."""
        if length is not None and length not in self.controller.lengths:
            raise ValueError(f"This engine drafts one of {self.controller.lengths}, not {length}.")
        self._held = length

    def best(self) -> int:
        if self._held is not None:
            return self._held
        return self.ceiling if self._seeded else self.controller.choose(self.load)

    def report(self) -> Report:
        return self.controller.report(self.load)

    def _schedule(self, schedule: Call, *args: Any, **kwargs: Any) -> Any:
        return self._at_length(self.verified, schedule, *args, **kwargs)

    def _reserve(self, count_blocks: Call, *args: Any, **kwargs: Any) -> Any:
        """A request that waits for its cache must have room for any length when it starts."""
        return self._at_length(self.ceiling, count_blocks, *args, **kwargs)

    def _at_length(self, length: int, call: Call, *args: Any, **kwargs: Any) -> Any:
        before, self._scheduler.num_spec_tokens = self._scheduler.num_spec_tokens, length
        try:
            return call(*args, **kwargs)
        finally:
            self._scheduler.num_spec_tokens = before

    def _choose(self, update: Call, output: Any) -> None:
        """Set the step's draft length, before the async scheduler makes room for the drafts."""
        self._seeded -= output.finished_req_ids
        joined = output.scheduled_new_reqs
        self._seeded.update(new.req_id for new in joined if is_seeded(new.sampling_params))
        if tokens := list(output.num_scheduled_tokens.values()):
            contexts = output.scheduled_cached_reqs.num_computed_tokens
            context = sum(contexts) // len(contexts) if contexts else self.load.context
            self.load = Load(max(len(tokens), self.busiest_rank), context)
            drafted = output.num_spec_tokens_to_schedule if self._follows else self.best()
            output.num_spec_tokens_to_schedule = drafted
            decoding = tokens.count(1 + self.verified)
            prompt_tokens = sum(tokens) - decoding * (1 + self.verified)
            step = _Step(output, self.load, self.verified, drafted, decoding, prompt_tokens)
            self._in_flight.append(step)
            self.verified = drafted
        update(output)

    def _observe(self, update: Call, output: Any, result: Any, *args: Any) -> Any:
        """Time the gaps between outputs, since steps overlap under async scheduling."""
        if not any(step.output is output for step in self._in_flight):
            return update(output, result, *args)
        began, now = self._last_output, time.perf_counter()
        while (step := self._in_flight.popleft()).output is not output:
            began = None
        if self._held is None and step.decoding:
            # Before vLLM cuts the tokens at a stop.
            self.controller.count(step.verified, _accepted(step, result))
            # The gap may hold the work of a step on either side of this one.
            steady = all(near.drafted == step.verified for near in (step, *self._in_flight))
            if began and steady and 2 * step.decoding >= len(output.num_scheduled_tokens):
                self.controller.time(step.load, step.verified, now - began, step.prompt_tokens)
        outputs = update(output, result, *args)
        self._last_output = now if self._scheduler.running else None
        return outputs


def _accepted(step: _Step, result: Any) -> Counter[int]:
    """Count the whole drafts of a step by the number of tokens that were accepted."""
    drafts = step.output.scheduled_spec_decode_tokens
    if not drafts:
        return Counter()
    padded = {request.req_id for request in step.output.scheduled_new_reqs}
    return Counter(
        len(tokens) - 1
        for request, tokens in zip(result.req_ids, result.sampled_token_ids, strict=False)
        if tokens and len(drafts.get(request, ())) == step.verified and request not in padded
    )
