"""Watches an engine speculate, and compares what it computed with the references."""

from dataclasses import dataclass, field

import torch

from tests.support import engines
from tests.support.eagle3 import Eagle3
from tests.support.line import LINE


@dataclass
class Seen:
    """Every row that one worker computed, in whatever batches the scheduler made."""

    states: list = field(default_factory=list)
    draft_logits: list = field(default_factory=list)


@dataclass
class Evidence:
    answers: list
    workers: list


def gather(target, speculative_config, **engine_args):
    if LINE == "0.23":
        # Its first runner ends each chunk of a prompt by giving the draft the prompt's last token.
        engine_args["max_num_batched_tokens"] = engines.SMALL["max_model_len"]
    llm = engines.start(target, speculative_config, **engine_args)
    llm.collective_rpc(_watch)
    answers = engines.greedy(llm, target.prompts)
    return Evidence(answers, llm.collective_rpc(_report))


def _watch(worker):
    from vllm_accel.compat.worker import draft_model

    worker.seen = seen = Seen()
    draft = draft_model(worker.model_runner)
    compute_logits = draft.compute_logits

    def keep_states(model, args, output):
        seen.states += torch.cat(output[1], dim=-1).tolist()

    def keep_logits(*args, **kwargs):
        logits = compute_logits(*args, **kwargs)
        seen.draft_logits += logits.tolist()
        return logits

    engines.route_in_float32(worker.get_model())
    worker.get_model().register_forward_hook(keep_states)
    draft.compute_logits = keep_logits


def _report(worker):
    return worker.seen


def assert_states_match(seen, target, draft):
    for prompt in range(len(target.prompts)):
        # No step reads the last token of an answer.
        _assert_among(seen.states, target.states(prompt, draft.ids)[:-1].flatten(1))


def assert_draft_logits_match(seen, target, draft, count):
    """The engine drafts where the reference does, so it also accepted and rejected as that did."""
    reference, accepted = Eagle3.load(draft.path, target), set()
    for index, prompt in enumerate(target.prompts):
        tokens, states = target.tokens(index), target.states(index, draft.ids)
        for logits, right in reference.speculate(tokens, states, len(prompt), count):
            _assert_among(seen.draft_logits, logits)
            accepted.add(right)
    assert accepted >= {0, 1, 2}, "the steps should accept no, one and several tokens"


def _assert_among(rows, expected):
    rows = torch.tensor(rows)
    distances = torch.cdist(expected.nan_to_num(neginf=0), rows.nan_to_num(neginf=0))
    torch.testing.assert_close(rows[distances.argmin(dim=1)], expected, rtol=0, atol=2e-4)
