"""Runs one case's engine, and holds what it gave against transformers on the CPU."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, cycle, takewhile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, logging

from vllm_accel import methods, settings
from vllm_accel.plan.apply import plan_of
from vllm_accel.plan.plan import Features
from vllm_accel.tools import engines
from vllm_accel.tools.selftest import checkpoints, lookup, traffic
from vllm_accel.tools.selftest.cases import Case
from vllm_accel.tools.selftest.checkpoints import DRAFT_TOKENS
from vllm_accel.tools.selftest.report import CaseResult
from vllm_accel.tools.selftest.traffic import Served

# The longest spans the blocks of any backend, and is read in chunks.
PROMPT_LENGTHS, NEW_TOKENS = (43, 17, 131), 24
STATE_TOLERANCE = 0.03
# In nats: over twice what rounding moves a logit by, in float16 and in the MLA targets' bfloat16.
NEAR_TIE = {"dense": 0.75, "moe": 0.75, "mla": 1.5, "mla-moe": 1.5}
# Rounding may break a draft's tie the other way in this many steps, and in this share of all.
TIED_STEPS, TIED_SHARE = 2, 0.1


def serve(case: Case, root: Path, flags: Sequence[str]) -> Served:
    if case.in_traffic:
        return traffic.serve(case.arguments(root, flags), case.target)
    engine = engines.start(case.arguments(root, flags))
    served = Served(plan_of(engine.vllm_config), prompts := checkpoints.prompts(PROMPT_LENGTHS))
    if case.eager and methods.named(case.method) in methods.WITH_AUX_STATES:
        seen = []

        def keep(_model: object, _inputs: object, output: object) -> None:
            aux = output[1] if isinstance(output, tuple) else ()
            seen.append([state[: len(prompts[0])].float().cpu().tolist() for state in aux])

        [hook] = engine.apply_model(lambda model: model.register_forward_hook(keep))
        engines.complete(engine, prompts[:1], 1)
        hook.remove()
        served.aux_states = seen[0] if seen else []
    answers = engines.complete(engine, prompts, NEW_TOKENS, ignore_eos=True)
    for prompt, answer in zip(prompts, answers, strict=True):
        served.answers.append(tokens := answer.tokens)
        for known, gain in zip(accumulate(answer.gains), answer.gains[1:], strict=False):
            served.gains[tuple(prompt + tokens[:known])] = tokens[known : known + gain]
    return served


def judge(case: Case, served: Served, root: Path, baseline: Served | None = None) -> CaseResult:
    """Check the tokens against transformers', and the acceptance against the baseline's."""
    if (plan := served.plan) is None:
        return CaseResult(case.name, "skipped", f"there is no plan: is {settings.MODE.name} off?")
    remarks = list(_against_transformers(case, served, root))
    if case.method:
        length = sum(map(len, served.gains.values())) / max(len(served.gains), 1)
        accepted = f"{length:.2f} tokens a step" if length > 1 else "no draft token was accepted"
        remarks.append((length > 1, accepted))
    if baseline:
        differing, steps = differing_steps(served, baseline, plan.features)
        remark = f"acceptance differs from the eager run's in {differing} of {steps} steps"
        remarks.append((differing <= TIED_STEPS + TIED_SHARE * steps, remark))
    faults = [remark for right, remark in remarks if not right]
    facts = [remark for right, remark in remarks if right]
    facts += [f"{role} on {choice.backend}" for role, choice in plan.backends.items()]
    facts += [name for name, value in vars(plan.features).items() if value]
    facts += [f"{event}: {count}" for event, count in sorted(served.events.items())]
    return CaseResult(case.name, "failed" if faults else "passed", "; ".join(faults + facts))


def differing_steps(served: Served, baseline: Served, features: Features) -> tuple[int, int]:
    """Count the steps that accept another number than the baseline's, and the steps compared.

    A draft that reads a stale buffer still gives right tokens, so this is its only sign. Steps are
    paired by the text before them, since two runs seldom batch their requests alike. Which
    proposals are copies, and how long they are, depends on what the engine has learnt by then.
    """
    texts = [(*p, *a) for p, a in zip(served.prompts, served.answers, strict=True)]
    differing = steps = 0
    for known in served.gains.keys() & baseline.gains.keys():
        gained, expected = served.gains[known], baseline.gains[known]
        if gained[: len(expected)] != expected[: len(gained)]:
            continue  # Rounding broke a tie of the target's.
        right = {len(expected) - 1}
        if features.lookup and (distance := lookup.match(known)[1]):
            text = next(text for text in texts if text[: len(known)] == known)
            pairs = zip(cycle(known[len(known) - distance :]), text[len(known) :])
            right.add(len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))))
        possible = {min(n, length) for n in right for length in features.lengths or [DRAFT_TOKENS]}
        differing, steps = differing + (len(gained) - 1 not in possible), steps + 1
    return differing, steps


@torch.no_grad()
def _against_transformers(case: Case, served: Served, root: Path) -> Iterator[tuple[bool, str]]:
    """Check that each token is plain decoding's for the text before it, or all but tied with it."""
    logging.set_verbosity_error()  # It would list the MTP head's tensors.
    logging.disable_progress_bar()
    reference = AutoModelForCausalLM.from_pretrained(root / case.target).float()
    wrong, states = 0, []
    for prompt, answer in zip(served.prompts, served.answers, strict=True):
        answer = [t if 0 <= t < checkpoints.VOCABULARY else checkpoints.MASK for t in answer]
        output = reference(torch.tensor([prompt + answer]), output_hidden_states=True)
        logits = output.logits[0, len(prompt) - 1 : -1]
        shortfall = logits.max(dim=1).values - logits[range(len(logits)), answer]
        wrong += int((shortfall > NEAR_TIE[case.target]).sum())
        states.append(torch.cat(output.hidden_states)[:, : len(prompt)])
    if wrong:
        yield False, f"{wrong} of {sum(map(len, served.answers))} tokens are not plain decoding's"
    if served.aux_states is not None:
        wanted, actual = states[0][checkpoints.AUX_LAYERS], torch.tensor(served.aux_states)
        error = torch.inf
        if actual.shape == wanted.shape:
            error = ((actual - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max().item()
        yield error <= STATE_TOLERANCE, f"aux states differ from transformers' by {error:.2g}"
