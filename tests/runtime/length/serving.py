"""Serves tiny targets with a draft length that changes far more often than it would by itself."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass, field

from tests.methods.pairs import FEW_TOKENS
from tests.support import engines

AUTO = {"VLLM_ACCEL_DRAFT_LENGTH": "auto"}


@dataclass
class Served:
    answers: list = field(default_factory=list)
    accepted: Counter = field(default_factory=Counter)
    """Tokens, by each length that was verified."""
    failures: dict = field(default_factory=dict)


def restless(lengths, seed=0):
    """Return a stand-in for `Controller.choose` that goes through every change of length."""
    changes = list(itertools.permutations(lengths, 2))
    random.Random(seed).shuffle(changes)
    following = itertools.cycle(itertools.chain(*changes))
    return lambda *_: next(following)


def serve(pair, config, **engine_args):
    from vllm import SamplingParams

    from vllm_accel import guard

    llm = engines.start(pair, config, **engine_args)
    llm.apply_model(engines.route_in_float32)
    controller = scheduler_of(llm).accel_length.controller
    reference, served, count = pair.reference, Served(failures=guard.failures), controller.count

    def keep(length, drafts):
        served.accepted[length] += sum(tokens * number for tokens, number in drafts.items())
        count(length, drafts)

    controller.count, controller.choose = keep, restless(controller.lengths)
    greedy = SamplingParams(
        temperature=0,
        max_tokens=len(reference["answers"][0]),
        detokenize=False,
        allowed_token_ids=None if reference["proposals"] or "model" in config else FEW_TOKENS,
    )
    for prompts in (reference["prompts"][:1], reference["prompts"][1:]):
        outputs = llm.generate(
            [{"prompt_token_ids": ids} for ids in prompts], greedy, use_tqdm=False
        )
        served.answers += [list(output.outputs[0].token_ids) for output in outputs]
    return served


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler
