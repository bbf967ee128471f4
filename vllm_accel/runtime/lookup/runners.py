"""Puts lookup into model runner V1 or V2, or into vllm-ascend's subclass of either.

Lookup wraps methods and keeps its own state. Of vLLM's state it edits only the draft's
distributions and confidences, which verifying reads. If lookup fails, the draft's tokens stand.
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
LENGTH = "num_speculative_tokens"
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
        self._adaptive = getattr(self._speculator, "enable_adaptive_verification", False)
        self._rows: Tensor | None = None
        self._verified: Copies | None = None
        self._off = False
        runner.add_requests = guard.wrap(PART, self._admit, runner.add_requests)
        runner.sample = partial(self._sample, guard.wrap(PART, self._count, runner.sample))
        runner.speculator.propose = partial(self._propose, runner.speculator.propose)
        if self._adaptive and (observe := getattr(self._speculator, "observe_verification", None)):
            runner.speculator.observe_verification = guard.wrap(PART, self._observe, observe)
        if reset := getattr(self._speculator, "reset_state", None):
            runner.speculator.reset_state = guard.wrap(PART, self._forget_the_warm_up, reset)

    def _forget_the_warm_up(self, reset: Call) -> None:
        reset()
        self._lookup.hit_rates.reset()

    def _admit(self, add_requests: Call, scheduler_output: Any) -> None:
        add_requests(scheduler_output)
        for request in scheduler_output.scheduled_new_reqs:
            row = self._states.req_id_to_index[request.req_id]
            self._lookup.admit(row, request.prefill_token_ids, request.sampling_params)

    def _sample(self, sample: Call, *args: Any, **kwargs: Any) -> Any:
        if not self._off:
            return sample(*args, **kwargs)
        # The failure may have left the cache half written. Verifying without it is exact too.
        cache, self._speculator.draft_logits = self._speculator.draft_logits, None
        try:
            return sample(*args, **kwargs)
        finally:
            self._speculator.draft_logits = cache

    def _count(self, sample: Call, hidden_states: Any, batch: Any, *args: Any) -> Any:
        output, sampled, rejected = outcome = sample(hidden_states, batch, *args)
        lookup, slots = self._lookup, batch.idx_mapping_np.tolist()
        rows = lookup.history.append(slots, output.sampled_token_ids, sampled)
        logits, verified = self._draft_logits(), None
        if batch.num_draft_tokens or logits is not None:
            verified = lookup.count(rows, (sampled + rejected - 1) * (sampled > 0), sampled - 1)
            if logits is not None:
                verified.withdraw_logits(logits)
        self._rows, self._verified, self._sampled = rows, verified, sampled
        return outcome

    def _observe(self, observe: Call, rows: Tensor, sampled: Tensor, rejected: Tensor) -> None:
        """Keep the verdicts on copies from vLLM's estimate of the draft's acceptance."""
        drafted = ~self._verified.chosen[:, 0] if self._verified else 1
        observe(rows, sampled * drafted, rejected * drafted)

    def _propose(self, propose: Call, *args: Any, **kwargs: Any) -> Any:
        rows, self._rows, self._verified = self._rows, None, None  # A dummy run has none.
        length = kwargs.get(LENGTH, self._lookup.length)
        if length == 0:
            return propose(*args, **kwargs)
        copies = None if rows is None else guard.attempt(PART, partial(self._find, rows, length))
        if skip := bool(copies and self._may_skip and LENGTH in kwargs and copies.chosen.all()):
            kwargs[LENGTH] = 0  # The first pass still fills the draft's cache.
        drafted = propose(*args, **kwargs)
        proposal = None
        if copies:
            proposal = guard.attempt(PART, partial(self._overwrite, copies, drafted, length, skip))
        if proposal is None:
            proposal = torch.zeros_like(drafted) if skip else drafted
        if getattr(self._speculator, "draft_logits", None) is not None:
            self._off = self._off or _failed_on_any_rank()
        return _from_the_first_rank(proposal)

    def _find(self, rows: Tensor, length: int) -> Copies:
        return self._lookup.find(rows, length, self._draft_logits())

    def _overwrite(self, copies: Copies, drafted: Tensor, length: int, skipped: bool) -> Tensor:
        lookup, logits = self._lookup, self._draft_logits()
        lookup.learn(copies, drafted[:, :length], self._sampled, skipped or logits is not None)
        if logits is not None:
            copies.write_logits(logits)
        if self._adaptive:
            lookup.write_confidences(copies, self._speculator.draft_token_confidence_probs)
        return copies.over(drafted)

    def _draft_logits(self) -> Tensor | None:
        cache = getattr(self._speculator, "draft_logits", None)
        return cache if cache is None or torch.is_tensor(cache) else cache.values


class _InRunnerV1:
    def __init__(self, runner: Any, lookup: Lookup) -> None:
        self._runner, self._lookup = runner, lookup
        self._table = RowTable(len(lookup.history.lengths), lookup.admit)
        prepare = runner.drafter.prepare_next_token_ids_padded
        runner.drafter.prepare_next_token_ids_padded = guard.wrap(PART, self._count, prepare)
        runner.sample_tokens = guard.wrap(PART, self._admit, runner.sample_tokens)
        runner.propose_draft_token_ids = partial(self._propose, runner.propose_draft_token_ids)

    def _admit(self, sample_tokens: Call, *args: Any, **kwargs: Any) -> Any:
        # Before the step, since vllm-ascend gives the host this step's tokens before it drafts.
        self._batch = self._table.rows_of(self._runner.input_batch.req_ids, self._runner.requests)
        return sample_tokens(*args, **kwargs)

    def _count(self, prepare: Call, *args: Any, **kwargs: Any) -> Any:
        _, sampled = outcome = prepare(*args, **kwargs)
        history = self._lookup.history
        tokens = next(filter(torch.is_tensor, (*args, *kwargs.values())))
        self._rows, self._sampled = history.append(self._batch, tokens, sampled), sampled
        proposals = self._runner.input_batch.spec_token_ids[: len(self._batch)]
        proposed = history.upload(list(map(len, proposals)), sampled.dtype)
        self._lookup.count(self._rows, proposed * (sampled > 0), sampled - 1)
        return outcome

    def _propose(self, propose: Call, *args: Any, **kwargs: Any) -> Any:
        drafted = propose(*args, **kwargs)
        if not (torch.is_tensor(drafted) and drafted.numel()):  # The draft length is 0.
            return drafted
        # vllm-ascend's drafts may end with the rows that pad a graph.
        drafted = drafted[: self._runner.input_batch.num_reqs]
        probabilities = getattr(self._runner, "_draft_probs", None)
        proposal = guard.attempt(PART, partial(self._overwrite, drafted, probabilities))
        if probabilities is not None and _failed_on_any_rank():
            # The failure may have left them half written. Verifying without them is exact too.
            self._runner._draft_probs = None
        return _from_the_first_rank(drafted if proposal is None else proposal)

    def _overwrite(self, drafted: Tensor, probabilities: Tensor | None) -> Tensor:
        copies = self._lookup.find(self._rows, drafted.shape[1], probabilities)
        self._lookup.learn(copies, drafted, self._sampled, probabilities is not None)
        if probabilities is not None:
            copies.write_probabilities(probabilities)
        return copies.over(drafted)


def _from_the_first_rank(proposal: Tensor) -> Tensor:
    """Make the ranks that sample together verify the same tokens, even if lookup fails on one.

    The broadcast is queued on the device, so no rank's host waits for it. Dummy runs take part,
    so that its communicator exists before vLLM sizes the cache.
    """
    for group in (get_tp_group(), get_pcp_group()):
        if group.world_size > 1:
            proposal = group.broadcast(proposal.contiguous())
    return proposal


def _failed_on_any_rank() -> bool:
    """Share a failure among the ranks that sample together, by a vote on the CPU.

    Only a probabilistic draft needs it in each step, since each rank edits its own distributions.
    """
    for group in (get_tp_group(), get_pcp_group()):
        if group.world_size > 1:
            votes = torch.tensor([int(PART in guard.failures)], device="cpu")
            torch.distributed.all_reduce(votes, group=group.cpu_group)
            if votes:
                guard.failures.setdefault(PART, "an error on another rank")
    return PART in guard.failures
