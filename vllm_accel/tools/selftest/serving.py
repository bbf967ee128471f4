"""Runs one case's engine, and holds what it gave against transformers on the CPU."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, logging

from vllm_accel import methods, settings
from vllm_accel.plan.apply import plan_of
from vllm_accel.plan.plan import Plan
from vllm_accel.tools import engines
from vllm_accel.tools.selftest import checkpoints
from vllm_accel.tools.selftest.cases import Case
from vllm_accel.tools.selftest.report import CaseResult

NEW_TOKENS = 24
STATE_TOLERANCE = 0.03
# In nats: over twice what rounding moves a logit by, in float16 and in the MLA target's bfloat16.
NEAR_TIE = {"dense": 0.75, "mla": 1.5}


class Served(NamedTuple):
    answers: list[engines.Answer]
    aux_states: list[list[list[float]]] | None
    plan: Plan | None


def serve(case: Case, root: Path, flags: Sequence[str]) -> Served:
    engine, prompts = engines.start(case.arguments(root, flags)), checkpoints.prompts()
    states = None
    if case.eager and methods.named(case.method) in methods.WITH_AUX_STATES:
        seen = []

        def keep(_model: object, _inputs: object, output: object) -> None:
            aux = output[1] if isinstance(output, tuple) else ()
            seen.append([state[: len(prompts[0])].float().cpu().tolist() for state in aux])

        [hook] = engine.apply_model(lambda model: model.register_forward_hook(keep))
        engines.complete(engine, prompts[:1], 1)
        hook.remove()
        states = seen[0] if seen else []
    answers = engines.complete(engine, prompts, NEW_TOKENS, ignore_eos=True)
    return Served(answers, states, plan_of(engine.vllm_config))


@torch.no_grad()
def judge(case: Case, served: Served, root: Path) -> CaseResult:
    """Check that each token is plain decoding's for the text before it, or all but tied with it."""
    if served.plan is None:
        return CaseResult(case.name, "skipped", f"there is no plan: is {settings.MODE.name} off?")
    for finding in served.plan.findings:
        if finding.id in ("lookup-unavailable", "window-unavailable"):
            return CaseResult(case.name, "skipped", finding.message)
    logging.set_verbosity_error()  # It would list the MTP head's tensors.
    logging.disable_progress_bar()
    reference = AutoModelForCausalLM.from_pretrained(root / case.target).float()
    wrong, states = 0, []
    for prompt, answer in zip(checkpoints.prompts(), served.answers, strict=True):
        output = reference(torch.tensor([prompt + answer.tokens]), output_hidden_states=True)
        logits = output.logits[0, len(prompt) - 1 : -1]
        shortfall = logits.max(dim=1).values - logits[range(len(logits)), answer.tokens]
        wrong += NEW_TOKENS - int((shortfall <= NEAR_TIE[case.target]).sum())
        states.append(torch.cat(output.hidden_states)[:, : len(prompt)])

    tokens, steps = NEW_TOKENS * len(served.answers), sum(a.steps for a in served.answers)
    length = (tokens - len(served.answers)) / max(steps, 1)
    faults = [f"{wrong} of {tokens} tokens are not plain decoding's"] * bool(wrong)
    faults += ["no draft token was accepted"] * bool(case.method and length <= 1)
    facts = [f"{length:.2f} tokens a step"] * bool(case.method)
    facts += [f"{role} on {choice.backend}" for role, choice in served.plan.backends.items()]
    if served.aux_states is not None:
        wanted, actual = states[0][checkpoints.AUX_LAYERS], torch.tensor(served.aux_states)
        error = torch.inf
        if actual.shape == wanted.shape:
            error = ((actual - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max().item()
        remark = f"aux states differ from transformers' by {error:.2g}"
        (facts if error <= STATE_TOLERANCE else faults).append(remark)
    return CaseResult(case.name, "failed" if faults else "passed", "; ".join(faults + facts))
