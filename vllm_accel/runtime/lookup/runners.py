"""Puts lookup into model runner V1 or V2, or into vllm-ascend's subclass of either.

Lookup wraps methods and keeps its own state. Of vLLM's state it edits only the draft's
distributions, which the rejection sampler reads. If lookup fails, the draft's tokens stand.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.distributed.parallel_state import get_pcp_group, get_tp_group

from vllm_accel import guard
from vllm_accel.kernels.lookup.search import Search
from vllm_accel.runtime.lookup import counts
from vllm_accel.runtime.lookup.history import History, RowTable
from vllm_accel.runtime.lookup.lookup import Copies, Lookup

PART = "draft-lookup"
Call = Callable[..., Any]


def attach(runner: Any, search: Search, synchronous: bool) -> None:
    """Call after the draft has loaded. `synchronous` is for a device that costs nothing to read."""
    speculator = getattr(runner, "speculator", None)
    if not (speculator or getattr(runner, "drafter", None)):
        return  # an earlier pipeline stage
    config = runner.vllm_config

    def build() -> Lookup:
        sizes = config.scheduler_config.max_num_seqs, config.model_config.max_model_len
        length = config.speculative_config.num_speculative_tokens
        history = History(*sizes, runner.device)
        return Lookup(search, history, length, config.model_config.get_vocab_size())

    lookup = guard.attempt(PART, build)
    if _failed_on_any_rank() or lookup is None:
        return
    if speculator:
        # Ranks must run as many draft passes as each other, even if lookup fails on one of them.
        alone = config.parallel_config.world_size_across_dp == 1
        _InRunnerV2(runner, lookup, may_skip=synchronous and alone)
    else:
        _InRunnerV1(runner, lookup)
    runner.sample_tokens = counts.with_totals(runner.sample_tokens, lookup.totals)


class _InRunnerV2:
    def __init__(self, runner: Any, lookup: Lookup, may_skip: bool) -> None:
        self._states, self._speculator = runner.req_states, runner.speculator
        self._lookup, self._may_skip = lookup, may_skip
        self._copies: Copies | None = None
        self._skip = self._off = False
        runner.add_requests = guard.wrap(PART, self._admit, runner.add_requests)
        runner.sample = partial(self._sample, guard.wrap(PART, self._find, runner.sample))
        runner.speculator.propose = partial(self._propose, runner.speculator.propose)

    def _admit(self, add_requests: Call, scheduler_output: Any) -> None:
        add_requests(scheduler_output)
        for request in scheduler_output.scheduled_new_reqs:
            row = self._states.req_id_to_index[request.req_id]
            self._lookup.history.admit(row, request.prefill_token_ids)

    def _sample(self, sample: Call, *args: Any, **kwargs: Any) -> Any:
        if not self._off or (cache := getattr(self._speculator, "draft_logits", None)) is None:
            return sample(*args, **kwargs)
        # The failure may have left the cache half written. Verifying without it is exact too.
        self._speculator.draft_logits = None
        try:
            return sample(*args, **kwargs)
        finally:
            self._speculator.draft_logits = cache

    def _find(self, sample: Call, hidden_states: Any, batch: Any, *args: Any) -> Any:
        output, sampled, rejected = outcome = sample(hidden_states, batch, *args)
        lookup, logits = self._lookup, self._draft_logits()
        slots = batch.idx_mapping_np.tolist()
        rows = lookup.history.append(slots, output.sampled_token_ids, sampled)
        lookup.count(rows, (sampled + rejected - 1) * (sampled > 0), sampled - 1)
        if logits is not None:
            lookup.last_copies(rows).withdraw_logits(logits)
        copies = lookup.find(rows, logits)
        self._copies, self._skip = copies, self._may_skip and bool(copies.matched.all())
        return outcome

    def _propose(self, propose: Call, *args: Any, **kwargs: Any) -> Any:
        copies, self._copies = self._copies, None  # A dummy run has sampled nothing.
        if skip := copies and self._skip and "num_speculative_tokens" in kwargs:
            kwargs["num_speculative_tokens"] = 0  # The first pass still fills the draft's cache.
        drafted = propose(*args, **kwargs)
        if self._off:
            return drafted
        proposal = copies and guard.attempt(PART, partial(self._overwrite, copies, drafted))
        self._off = _failed_on_any_rank()
        if self._off or proposal is None:
            return torch.zeros_like(drafted) if skip else drafted
        return proposal

    def _overwrite(self, copies: Copies, drafted: Tensor) -> Tensor:
        if (logits := self._draft_logits()) is not None:
            copies.write_logits(logits)
        return copies.over(drafted)

    def _draft_logits(self) -> Tensor | None:
        cache = getattr(self._speculator, "draft_logits", None)
        return cache if cache is None or torch.is_tensor(cache) else cache.values


class _InRunnerV1:
    def __init__(self, runner: Any, lookup: Lookup) -> None:
        self._runner, self._lookup, self._table = runner, lookup, RowTable(lookup.history)
        self._off = False
        prepare = runner.drafter.prepare_next_token_ids_padded
        runner.drafter.prepare_next_token_ids_padded = guard.wrap(PART, self._append, prepare)
        runner.sample_tokens = guard.wrap(PART, self._admit, runner.sample_tokens)
        runner.propose_draft_token_ids = partial(self._propose, runner.propose_draft_token_ids)

    def _admit(self, sample_tokens: Call, *args: Any, **kwargs: Any) -> Any:
        # Before the step, since vllm-ascend gives the host this step's tokens before it drafts.
        self._batch = self._table.rows_of(self._runner.input_batch.req_ids, self._runner.requests)
        return sample_tokens(*args, **kwargs)

    def _append(self, prepare: Call, *args: Any, **kwargs: Any) -> Any:
        _, sampled = outcome = prepare(*args, **kwargs)
        history = self._lookup.history
        tokens = next(filter(torch.is_tensor, (*args, *kwargs.values())))
        self._rows = history.append(self._batch, tokens, sampled)
        proposals = self._runner.input_batch.spec_token_ids[: len(self._batch)]
        proposed = history.upload(list(map(len, proposals)), sampled.dtype)
        self._lookup.count(self._rows, proposed * (sampled > 0), sampled - 1)
        return outcome

    def _propose(self, propose: Call, *args: Any, **kwargs: Any) -> Any:
        drafted = propose(*args, **kwargs)
        if self._off:
            return drafted
        proposal = guard.attempt(PART, partial(self._overwrite, drafted))
        self._off = _failed_on_any_rank()
        if self._off:
            # The failure may have left them half written. Verifying without them is exact too.
            self._runner._draft_probs = None
            return drafted
        return proposal

    def _overwrite(self, drafted: Tensor) -> Tensor:
        probabilities = getattr(self._runner, "_draft_probs", None)
        copies = self._lookup.find(self._rows, probabilities)
        if probabilities is not None:
            copies.write_probabilities(probabilities)
        # vllm-ascend's drafts may end with the rows that pad a graph.
        return copies.over(drafted[: len(self._batch)])


def _failed_on_any_rank() -> bool:
    """Share a failure among the ranks that sample together, which must verify the same tokens.

    The vote goes through the CPU, so it waits for no device.
    """
    for group in (get_tp_group(), get_pcp_group()):
        if group.world_size > 1:
            votes = torch.tensor([int(PART in guard.failures)], device="cpu")
            torch.distributed.all_reduce(votes, group=group.cpu_group)
            if votes:
                guard.failures.setdefault(PART, "an error on another rank")
    return PART in guard.failures
