"""Runs one case's engine, and holds what it gave against transformers on the CPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from vllm_accel import methods, settings
from vllm_accel.tools import engines
from vllm_accel.tools.selftest import checkpoints
from vllm_accel.tools.selftest.cases import Case
from vllm_accel.tools.selftest.report import Row, Status

NEW_TOKENS = 24
STATE_TOLERANCE = 0.03
# In nats: over twice what rounding moves a logit by, in float16 and in the MLA target's bfloat16.
NEAR_TIE = {"dense": 0.75, "mla": 1.5}


@dataclass(frozen=True)
class Served:
    answers: list[list[int]]
    steps: int
    states: list[list[list[float]]] | None
    """The first prompt's aux states, where a hook can see them."""
    backends: str
    declined: str | None
    """Why the plan goes without what the case's variables ask for."""


def serve(case: Case, root: Path, flags: Sequence[str]) -> Served:
    from vllm_accel.plan.apply import plan_of

    engine, prompts = engines.start(case.arguments(root, flags)), checkpoints.prompts()
    states = None
    if case.eager and case.method and case.method in methods.WITH_AUX_STATES:
        states = _states(engine, prompts[0])
    answers = engines.complete(engine, prompts, NEW_TOKENS, ignore_eos=True)
    plan = plan_of(engine.vllm_config)
    choices, findings = (plan.backends.values(), plan.findings) if plan else ((), ())
    declined = (f.message for f in findings if f.id in ("lookup-unavailable", "window-unavailable"))
    return Served(
        [each.tokens for each in answers],
        sum(each.steps for each in answers),
        states,
        " + ".join(str(each.backend) for each in choices),
        next(declined, None if plan else f"there is no plan: is {settings.MODE.name} off?"),
    )


def _states(engine: Any, prompt: list[int]) -> list[list[list[float]]]:
    seen = []

    def keep(_model: object, _inputs: object, output: Any) -> None:
        states = output[1] if isinstance(output, tuple) else ()
        seen.append([each[: len(prompt)].float().cpu().tolist() for each in states])

    [hook] = engine.apply_model(lambda model: model.register_forward_hook(keep))
    engines.complete(engine, [prompt], 1)
    hook.remove()
    return seen[0] if seen else []


def judge(case: Case, served: Served, root: Path) -> Row:
    """Each token has to be plain decoding's for the text before it, or all but tied with it."""
    if served.declined:
        return Row(case.name, Status.SKIPPED, served.declined)
    wrong, states = 0, []
    for prompt, answer in zip(checkpoints.prompts(), served.answers, strict=True):
        with torch.no_grad():
            text = torch.tensor([prompt + answer])
            output = _reference(root / case.target)(text, output_hidden_states=True)
        logits = output.logits[0, len(prompt) - 1 : -1]
        shortfall = logits.max(dim=1).values - logits[range(len(answer)), answer]
        wrong += int((shortfall > NEAR_TIE[case.target]).sum()) + NEW_TOKENS - len(answer)
        states.append(torch.cat(output.hidden_states)[:, : len(prompt)])

    tokens = NEW_TOKENS * len(served.answers)
    length = (tokens - len(served.answers)) / max(served.steps, 1)
    faults = [f"{wrong} of {tokens} tokens are not plain decoding's"] * bool(wrong)
    faults += ["no draft token was accepted"] * bool(case.method and length <= 1)
    facts = [f"{length:.2f} tokens a step"] * bool(case.method) + [served.backends]
    if served.states is not None:
        wanted, found = states[0][checkpoints.AUX_LAYERS], torch.tensor(served.states)
        error = _error(found, wanted) if found.shape == wanted.shape else torch.inf
        said = f"aux states differ from transformers' by {error:.2g}"
        (facts if error <= STATE_TOLERANCE else faults).append(said)
    detail = "; ".join(filter(None, faults + facts))
    return Row(case.name, Status.FAILED if faults else Status.PASSED, detail)


def _error(found: torch.Tensor, wanted: torch.Tensor) -> float:
    return ((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max().item()


@cache
def _reference(folder: Path) -> Any:
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    logging.set_verbosity_error()  # It would list the MTP head's tensors.
    logging.disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(folder).float()
