"""calibrate's scores in the real engine, against transformers and a plain-torch draft."""

import pytest
import torch

from tests.support import drafts, targets
from tests.support.eagle3 import Eagle3
from tests.support.engines import inspect_models_in_process
from tests.support.isolated import isolated
from tests.tools.support import tiny_flags

pytestmark = pytest.mark.slow

CANDIDATES = [(1, 4, 6), (2, 4, 5), (6, 4, 1), (0, 3, targets.DEPTH), (3, 3, 7)]
PROMPT = 1


def in_the_engine(target, draft, flags):
    from vllm_accel.tools import engines
    from vllm_accel.tools.calibrate.session import for_measuring, score_answer

    inspect_models_in_process()
    arguments = engines.arguments(str(target.path), flags)
    speculative = engines.speculative(arguments, str(draft.path))
    engine = engines.start(for_measuring(arguments, speculative, room=128, requests=2))
    text = target.prompts[PROMPT], target.answers[PROMPT]
    # In two passes, since each asks the target for other layers.
    return score_answer(engine, CANDIDATES[:2], *text) + score_answer(engine, CANDIDATES[2:], *text)


def in_plain_torch(target, draft, ids):
    from safetensors.torch import load_file

    model, tokens = Eagle3.load(draft.path, target), target.tokens(PROMPT)
    weights = load_file(target.path / "model.safetensors")
    last = target.states(PROMPT, [targets.DEPTH])[:, 0]
    normed = torch.rms_norm(last, [targets.WIDTH], weights["model.norm.weight"], 1e-5)
    wanted, states = normed @ weights["lm_head.weight"].T, target.states(PROMPT, ids)
    known, entropy, right = model.target_ids(), 0.0, 0
    for end in range(len(target.prompts[PROMPT]) + 1, len(tokens) + 1):
        [guess] = model.propose(tokens[:end], states[: end - 1], 1)
        entropy -= wanted[end - 1, known].softmax(0) @ guess[known].log_softmax(0)
        right += guess.argmax() == wanted[end - 1].argmax()
    return float(entropy), int(right)


@pytest.mark.parametrize(
    ("name", "style"),
    [pytest.param("llama", "llama", marks=pytest.mark.every_line), ("deepseek-v3", "mla-v2")],
)
def test_scores_equal_the_reference(tmp_path, name, style):
    target = targets.tiny(name)
    draft = drafts.draft(tmp_path / "draft", target, style, ids=CANDIDATES[0])
    scores = isolated(in_the_engine, target, draft, tiny_flags(tmp_path / "tokenizer"))
    for ids, score in zip(CANDIDATES, scores, strict=True):
        entropy, right = in_plain_torch(target, draft, ids)
        assert (score.cross_entropy, score.right) == (pytest.approx(entropy, abs=2e-3), right), ids
    assert scores[0].right > scores[2].right
