"""On ROCM_AITER_FA, a prompt whose start is cached gets the same logprobs as when read whole."""

import pytest
import torch

from tests.platforms.rocm import models
from tests.platforms.rocm.deployments import AITER, cases, without
from tests.simulated.rocm_card.engine import SMALL, on_card
from tests.support import engines

pytestmark = [pytest.mark.slow, pytest.mark.every_line]
LONG, SHORT = list(range(1, 31)), list(range(100, 108))
ROUNDING = 0.02


def give_sinks(model):
    for layer in model.modules():
        if hasattr(layer, "impl"):
            layer.impl.sinks = torch.full([layer.num_heads], 3.0)


def logprobs_moved_by(fault, before=None):
    from vllm import SamplingParams

    if before:
        before()
    args = {"max_num_batched_tokens": 32, "enable_prefix_caching": True, "block_size": 16}
    args |= {"attention_backend": "ROCM_AITER_FA"}
    llm = engines.start(models.target("dense"), None, **SMALL | args)
    if fault == "sinks":
        llm.apply_model(give_sinks)

    def first_logprobs(*prompts):
        settings = SamplingParams(temperature=0, max_tokens=1, logprobs=10, detokenize=False)
        output = llm.generate([{"prompt_token_ids": ids} for ids in prompts], settings)[0]
        ranked = sorted(entry.logprob for entry in output.outputs[0].logprobs[0].values())
        return torch.tensor(ranked), output.num_cached_tokens

    whole, none = first_logprobs(LONG)
    again, cached = first_logprobs(LONG, *[SHORT] * (fault == "order"))
    assert (none, cached) == (0, 16)
    return (whole - again).abs().max().item()


@pytest.mark.parametrize(
    ("fault", "is_upstreams"),
    [
        *cases("order", "order", True, lines=["0.18", "0.23"], in_ci=["0.23"]),
        *cases("sinks", "sinks", True, lines=["0.23"], in_ci=["0.23"]),
        *cases("order, mended", "order", False, lines=["0.35"]),
        *cases("sinks, mended", "sinks", False, lines=["0.35"]),
    ],
)
def test_a_cached_start_changes_no_logprob(fault, is_upstreams):
    env = AITER | {"VLLM_USE_V2_MODEL_RUNNER": "1"}
    assert on_card(logprobs_moved_by, fault, env=env) < ROUNDING
    unpatched = on_card(logprobs_moved_by, fault, without(f"aiter-fa-{fault}"), env=env)
    assert (unpatched > 5 * ROUNDING) == is_upstreams
