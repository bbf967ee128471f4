"""Serves tiny targets with a draft length that changes far more often than it would by itself."""

import itertools
import random
from collections import Counter

from tests.methods.pairs import FEW_TOKENS
from tests.support import engines

AUTO = {"VLLM_ACCEL_DRAFT_LENGTH": "auto"}


def restless(lengths, seed=0):
    """Return a stand-in for `Controller.choose` that goes through every change of length."""
    changes = list(itertools.permutations(lengths, 2))
    random.Random(seed).shuffle(changes)
    following = itertools.cycle(itertools.chain(*changes))
    return lambda *_: next(following)


def serve(pair, config, start=engines.start, **engine_args):
    """Answer the pair's prompts at changing lengths, and again at the controller's own.

    Returns both sets of answers, the drafts that were verified by their length, the tokens that
    were accepted, and the parts of the plugin that failed.
    """
    from vllm import SamplingParams

    from vllm_accel import guard

    llm = start(pair, config, **engine_args)
    llm.apply_model(engines.route_in_float32)
    controller = llm.llm_engine.engine_core.engine_core.scheduler.accel_length.controller
    reference, verified, accepted, count = pair.reference, Counter(), Counter(), controller.count

    def keep(length, drafts):
        verified[length] += 1
        accepted[length] += sum(tokens * number for tokens, number in drafts.items())
        count(length, drafts)

    greedy = SamplingParams(
        temperature=0,
        max_tokens=len(reference["answers"][0]),
        detokenize=False,
        allowed_token_ids=None if reference["proposals"] or "model" in config else FEW_TOKENS,
    )

    def answer():
        prompts = [{"prompt_token_ids": ids} for ids in reference["prompts"]]
        return [list(o.outputs[0].token_ids) for o in llm.generate(prompts, greedy, use_tqdm=False)]

    own = answer()
    controller.count, controller.choose = keep, restless(controller.lengths)
    return [own, answer()], verified, accepted, guard.failures
