"""Puts lookup into a model runner: vLLM's first or second, or vllm-ascend's subclass of either."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import wrapt
from torch import Tensor

from vllm_accel.kernels.lookup.search import Search
from vllm_accel.runtime.lookup import totals
from vllm_accel.runtime.lookup.history import History
from vllm_accel.runtime.lookup.lookup import Lookup

# Upstream keeps the history in host memory, which the search would read across the bus.
_LARGEST_ON_THE_DEVICE = 1 << 30

Call = Callable[..., Any]


def attach(worker: Any, search: Search, synchronous: bool) -> None:
    """After the draft has loaded. `synchronous` is for a device that can be read at no cost."""
    runner = worker.model_runner
    second = getattr(runner, "speculator", None)
    if not (second or getattr(runner, "drafter", None)):
        return  # an earlier pipeline stage
    config = runner.vllm_config
    sizes = config.scheduler_config.max_num_seqs, config.speculative_config.num_speculative_tokens
    lookup = Lookup(search, *sizes, config.model_config.get_vocab_size(), runner.device)
    if second:
        _to_the_second(runner, lookup, synchronous)
    else:
        _to_the_first(runner, lookup)

    def with_totals(sample: Call, _: object, args: Any, kwargs: Any) -> Any:
        return totals.into_output(sample(*args, **kwargs), lookup.totals())

    def uncounted(warm_up: Call, _: object, args: Any, kwargs: Any) -> Any:
        times = warm_up(*args, **kwargs)  # The second runner's made-up requests are no dummy runs.
        lookup.reset_counts()
        return times

    runner.sample_tokens = wrapt.FunctionWrapper(runner.sample_tokens, with_totals)
    warm_up = worker.compile_or_warm_up_model
    worker.compile_or_warm_up_model = wrapt.FunctionWrapper(warm_up, uncounted)


def _to_the_second(runner: Any, lookup: Lookup, synchronous: bool) -> None:
    speculator, states = runner.speculator, runner.req_states
    kept = states.all_token_ids
    if kept.gpu.nbytes <= _LARGEST_ON_THE_DEVICE:
        states.all_token_ids = type(kept)(kept.gpu.shape, dtype=kept.dtype, device=runner.device)
    signature = inspect.signature(type(speculator).propose)
    # Data-parallel ranks must run as many passes as each other.
    may_skip = synchronous and runner.vllm_config.parallel_config.data_parallel_size == 1

    def propose(draft: Call, _: object, args: Any, kwargs: Any) -> Any:
        given = signature.bind(speculator, *args, **kwargs).arguments
        if given.get("dummy_run"):
            return draft(*args, **kwargs)
        batch, sampled = given["input_batch"], given["num_sampled"]
        rows = batch.idx_mapping.long()
        lookup.count(rows, (sampled + given["num_rejected"] - 1) * (sampled > 0), sampled - 1)
        longest = int(batch.seq_lens_cpu_upper_bound[: batch.num_reqs].max()) + 1
        copies = lookup.find(states.all_token_ids.gpu, rows, states.total_len.gpu[rows], longest)
        if may_skip and "num_speculative_tokens" in kwargs and copies.found.all():
            kwargs["num_speculative_tokens"] = 0  # The first pass still fills the draft's cache.
        drafted = draft(*args, **kwargs)
        if (cache := speculator.draft_logits) is not None:
            logits = cache if torch.is_tensor(cache) else cache.values
            logits[rows] = copies.as_certain(logits[rows], are_logits=True)
        return copies.over(drafted)

    speculator.propose = wrapt.FunctionWrapper(speculator.propose, propose)


def _to_the_first(runner: Any, lookup: Lookup) -> None:
    config, drafter = runner.vllm_config, runner.drafter
    most, length = config.scheduler_config.max_num_seqs, config.model_config.max_model_len
    history, rows = History(most, length, runner.device), Tensor()

    def admit(sample: Call, _: object, args: Any, kwargs: Any) -> Any:
        nonlocal rows  # Now, since vllm-ascend gives the host this step's tokens before it drafts.
        rows = history.rows_of(runner.input_batch.req_ids, runner.requests)
        return sample(*args, **kwargs)

    def keep_tokens(prepare: Call, _: object, args: Any, kwargs: Any) -> Any:
        _, counts = result = prepare(*args, **kwargs)
        sampled = next(each for each in (*args, *kwargs.values()) if torch.is_tensor(each))
        verified = history.append(rows, sampled, counts)
        lookup.count(rows, (sampled.shape[1] - 1) * verified, counts - 1)
        return result

    def propose(draft: Call, _: object, args: Any, kwargs: Any) -> Any:
        drafted = draft(*args, **kwargs)
        states = (runner.requests[name] for name in runner.input_batch.req_ids)
        longest = max(each.num_tokens for each in states) + 2 * (drafted.shape[1] + 1)
        copies = lookup.find(history.tokens, rows, history.lengths[rows], longest)
        if (chances := getattr(runner, "_draft_probs", None)) is not None:
            runner._draft_probs = copies.as_certain(chances, are_logits=False)
        # vllm-ascend's drafts may end with the rows that pad a graph.
        return copies.over(drafted[: len(rows)])

    runner.sample_tokens = wrapt.FunctionWrapper(runner.sample_tokens, admit)
    prepare = drafter.prepare_next_token_ids_padded
    drafter.prepare_next_token_ids_padded = wrapt.FunctionWrapper(prepare, keep_tokens)
    runner.propose_draft_token_ids = wrapt.FunctionWrapper(runner.propose_draft_token_ids, propose)
