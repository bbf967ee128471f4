"""Eagle3 on two workers. Only a patched worker keeps unsorted layer ids in the draft's order."""

import pytest

from tests.proof import evidence
from tests.proof.local_ray import with_ray
from tests.support import drafts, targets
from tests.support.isolated import isolated

pytestmark = pytest.mark.slow

UNSORTED = (6, 0, 3)


def prove(run, name, style, folder, speculation, **engine_args):
    target = targets.tiny(name)
    draft = drafts.draft(folder, target, style, UNSORTED)
    speculative_config = draft.speculative_config(**speculation)

    found = run(evidence.gather, target, speculative_config, tensor_parallel_size=2, **engine_args)

    assert found.answers == target.answers
    assert len(found.workers) == 2
    for seen in found.workers:
        evidence.assert_states_match(seen, target, draft)
        evidence.assert_draft_logits_match(seen, target, draft, speculation["tokens"])


@pytest.mark.every_line
def test_hunyuan_with_an_unsharded_draft_under_mp(tmp_path):
    speculation = {"tokens": 2, "draft_tensor_parallel_size": 1}
    backend = {"distributed_executor_backend": "mp"}
    prove(isolated, "hunyuan-moe", "angelslim", tmp_path, speculation, **backend)


@pytest.mark.every_line
@pytest.mark.survey
def test_minimax_under_ray(tmp_path):
    backend = {"distributed_executor_backend": "ray"}
    prove(with_ray, "minimax-m2", "minimax", tmp_path, {"tokens": 3}, **backend)


def test_mla_with_experts_shared_out(tmp_path):
    prove(isolated, "deepseek-v3", "mla-v3", tmp_path, {"tokens": 3}, enable_expert_parallel=True)
