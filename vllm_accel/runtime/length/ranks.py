"""Makes the data-parallel ranks of an MoE target draft the same length.

Their experts exchange tokens in every pass, so a rank that ran one draft pass more than another
would wait for ever. The engines step together, and every few steps they meet to learn whether all
are idle. The length is agreed there, and an idle rank's dummy batches follow it.
"""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from vllm_accel import guard, settings
from vllm_accel.findings import Refused
from vllm_accel.runtime.length import scheduling

FAILED = -1
# The ranks have just loaded the same weights, but perhaps from disks of very different speeds.
ROLL_CALL = timedelta(minutes=10)
Call = Callable[..., Any]


class Ranks:
    """Nothing here is guarded as a whole: a rank that left out a meeting would hang the others."""

    def __init__(self, core: Any, ceiling: int) -> None:
        self._core, self._ceiling = core, ceiling
        # Kept here too, since the ranks must agree even if a scheduler's controller has failed.
        self._verified = self._drafted = ceiling
        self._told: tuple[int, int] | None = None

    def attach(self) -> None:
        core = self._core
        keys = [f"{scheduling.PART}-{self._ceiling}-{rank}" for rank in range(core.dp_size)]
        core.dp_store.set(keys[core.dp_rank], "auto")
        try:
            core.dp_store.wait(keys, ROLL_CALL)
        except torch.distributed.DistStoreError:
            raise Refused(
                "Some data-parallel ranks have a fixed draft length, or another ceiling. Set "
                f"{settings.DRAFT_LENGTH.name}=auto on every node of this server, or on none."
            ) from None
        wrappers: dict[str, Call] = {
            "run_busy_loop": self._serve,
            "_has_global_unfinished_reqs": self._after_a_step,
            "execute_dummy_batch": self._idle,
        }
        vars(core).update({name: partial(w, getattr(core, name)) for name, w in wrappers.items()})

    def _serve(self, run_busy_loop: Call) -> Any:
        """The scheduler exists by now."""
        scheduler = self._core.scheduler
        scheduler._update_after_schedule = partial(self._draft, scheduler._update_after_schedule)
        return run_busy_loop()

    def _draft(self, update: Call, output: Any) -> None:
        output.num_spec_tokens_to_schedule = self._drafted
        update(output)

    def _after_a_step(self, meet: Call, has_requests: bool) -> Any:
        core = self._core
        running = meet(has_requests)
        self._verified = self._drafted
        if core.step_counter == 1 or core.step_counter % core.dp_sync_interval == 0:
            self._agree()
        if length := self._length():
            length.verified = self._verified
        return running

    def _agree(self) -> None:
        """Take the choice of the first rank that has requests, so that one rank does the trying."""
        core, length = self._core, self._length()
        choice = guard.attempt(scheduling.PART, length.best) if length else None
        votes = torch.zeros(core.dp_size, 2, dtype=torch.int32)
        votes[core.dp_rank, 0] = len(core.scheduler.running)
        votes[core.dp_rank, 1] = FAILED if choice is None else choice
        torch.distributed.all_reduce(votes, group=core.dp_group)
        requests, choices = votes.T.tolist()
        if FAILED in choices:
            self._drafted = self._ceiling
        elif any(requests):
            self._drafted = next(k for count, k in zip(requests, choices, strict=True) if count)
        if length:
            length.busiest_rank = max(requests)

    def _idle(self, execute_dummy_batch: Call) -> Any:
        if self._told != (lengths := (self._verified, self._drafted)):
            self._core.model_executor.collective_rpc(_shape_dummy_batches, args=lengths)
            self._told = lengths
        return execute_dummy_batch()

    def _length(self) -> scheduling.DraftLength | None:
        return getattr(self._core.scheduler, "accel_length", None)


def _shape_dummy_batches(worker: Any, verified: int, drafted: int) -> None:
    """In a worker: make a dummy batch verify and draft as many tokens as the busy ranks do."""
    runner = worker.model_runner
    originals = runner.execute_model, runner.speculator.propose
    execute, propose = vars(runner).setdefault("accel_originals", originals)

    def execute_model(output: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dummy_run") and output.total_num_scheduled_tokens == runner.decode_query_len:
            output.num_scheduled_tokens = {next(iter(output.num_scheduled_tokens)): 1 + verified}
            output.total_num_scheduled_tokens = 1 + verified
            output.num_spec_tokens_to_schedule = drafted
        return execute(output, *args, **kwargs)

    runner.execute_model = execute_model
    # Only a dummy batch of vLLM 0.35 leaves this out, and would get the ceiling.
    runner.speculator.propose = partial(propose, num_speculative_tokens=drafted)
