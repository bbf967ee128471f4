"""The count of decode steps outside the graphs, against what a simulated MI300X replayed."""

import pytest

from tests.platforms.rocm.deployments import AITER, DRAFT_TOKENS, Deployment
from tests.runtime.watch.exported import total
from tests.simulated.any_card import graphs
from tests.simulated.rocm_card.engine import FULL_GRAPHS, SMALL, on_card
from tests.support import engines


def with_a_graph_for_one_request(target, config):
    from prometheus_client import generate_latest

    sizes = {"cudagraph_capture_sizes": [1 + DRAFT_TOKENS]}
    compilation = {"compilation_config": FULL_GRAPHS["compilation_config"] | sizes}
    llm = engines.start(
        target, config, disable_log_stats=False, **SMALL | FULL_GRAPHS | compilation
    )
    for requests in (1, 2):
        engines.greedy(llm, [[5, 6, 7, 8, 9, 10]] * requests, 6)
    decodes = [step for step in graphs.COUNTS.steps if set(step.tokens) == {1 + DRAFT_TOKENS}]
    replayed = sum(bool(step.target_replays) for step in decodes)
    logged = llm.llm_engine.logger_manager.stat_loggers[0].per_engine_stat_loggers[0]
    return (
        generate_latest().decode(),
        [replayed, len(decodes) - replayed],
        logged.cudagraph_logging.stats,
    )


@pytest.mark.slow
@pytest.mark.survey
def test_steps_are_counted_as_the_card_ran_them():
    target, draft = Deployment("dense").checkpoints
    config = draft.speculative_config(DRAFT_TOKENS)
    env = AITER | {"VLLM_LOGGING_LEVEL": "INFO"}
    metrics, ran, for_the_log = on_card(with_a_graph_for_one_request, target, config, env=env)
    counted = [total(metrics, "accel_decode_steps_total", graph=g) for g in ("inside", "outside")]
    assert counted == ran
    assert min(ran) > 0
    assert for_the_log == []
