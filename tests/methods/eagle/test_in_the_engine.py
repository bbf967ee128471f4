"""For each dialect, the draft's logits in the real engine equal plain torch's."""

import traceback

import pytest
import torch

from tests.methods.eagle import published
from tests.support import engines
from tests.support.isolated import isolated
from tests.support.line import LINE
from tests.support.targets import tiny

pytestmark = [pytest.mark.slow, pytest.mark.every_line]
PROMPT, TOKENS = 1, 3


def draft_logits(target, folder):
    from vllm_accel.compat.worker import draft_model

    rows = []

    def watch(worker):
        draft = draft_model(worker.model_runner)
        compute_logits = draft.compute_logits

        def keep(*args, **kwargs):
            logits = compute_logits(*args, **kwargs)
            rows.append(logits[0].clone())
            return logits

        draft.compute_logits = keep
        for module in worker.get_model().modules():  # 0.18 rounds DeepSeek's router logits.
            if getattr(module, "out_dtype", None) is torch.bfloat16:
                module.out_dtype = torch.float32

    speculative = {"method": "eagle3", "model": str(folder), "num_speculative_tokens": TOKENS}
    llm = engines.start(target, speculative, enforce_eager=True)
    assert llm.llm_engine.model_config.max_model_len == engines.SMALL["max_model_len"]
    llm.collective_rpc(watch)
    [answer] = engines.greedy(llm, [target.prompts[PROMPT]], new_tokens=2)
    return answer, torch.stack(rows[:TOKENS]).tolist()


def serve_each(cases):
    """One engine after another, since a process for each would cost several times as much."""
    found = {}
    for name, (target, folder) in cases.items():
        try:
            found[name] = draft_logits(target, folder)
        except Exception:
            found[name] = traceback.format_exc()
    return found


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folders = {write: tmp_path_factory.mktemp(write.__name__) for write in published.ALL}
    drafts = {write.__name__: write(folder) for write, folder in folders.items()}
    cases = {w.__name__: (tiny(drafts[w.__name__].target), folder) for w, folder in folders.items()}
    found = isolated(serve_each, cases)
    return {name: (drafts[name], found[name]) for name in drafts}


@pytest.mark.parametrize("name", [write.__name__ for write in published.ALL])
def test_draft_logits_equal_plain_torch(served, name):
    draft, found = served[name]
    if name == "speculators_qwen3" and LINE < "0.35":
        assert "The draft has QK norms" in found
        return
    assert not isinstance(found, str), found
    target, (answer, logits) = tiny(draft.target), found
    known = len(target.prompts[PROMPT]) + 1
    tokens, states = target.tokens(PROMPT)[:known], draft.states(PROMPT)[: known - 1]
    assert answer == target.answers[PROMPT][:2]
    expected = draft.reference().propose(tokens, states, TOKENS)
    torch.testing.assert_close(torch.tensor(logits), expected, rtol=0, atol=2e-4)
