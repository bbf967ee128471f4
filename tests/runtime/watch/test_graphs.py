"""The count of decode steps outside the graphs, against what a simulated card replayed."""

import pytest

from tests.methods.pairs import LENGTH, pair
from tests.patches.configs import patch_states
from tests.platforms.ascend import serving as ascend_serving
from tests.platforms.rocm.deployments import AITER, Deployment
from tests.runtime.watch.exported import total
from tests.simulated import ascend
from tests.simulated.rocm_card import engine as rocm
from tests.support import engines


def with_a_graph_for_one_request(start, flags, target, config):
    from prometheus_client import generate_latest

    from tests.simulated.any_card.graphs import COUNTS

    compilation = flags["compilation_config"] | {"cudagraph_capture_sizes": [1 + LENGTH]}
    flags = flags | {"compilation_config": compilation, "disable_log_stats": False}
    llm = start(target, config, **flags)
    for requests in (1, 2):
        engines.greedy(llm, [[5, 6, 7, 8, 9, 10]] * requests, 6)
    decodes = [step for step in COUNTS.steps if set(step.tokens) == {1 + LENGTH}]
    replayed = sum(bool(step.target_replays) for step in decodes)
    logger = llm.llm_engine.logger_manager.stat_loggers[0].per_engine_stat_loggers[0]
    assert not logger.cudagraph_logging.stats, "vLLM would log a table that nobody asked for."
    return generate_latest().decode(), [replayed, len(decodes) - replayed], patch_states()


def on_rocm():
    target, draft = Deployment("dense").checkpoints
    given = rocm.SMALL | rocm.FULL_GRAPHS, target, draft.speculative_config(LENGTH)
    return rocm.on_card(with_a_graph_for_one_request, engines.start, *given, env=AITER)


def on_ascend():
    def start(*args, **engine_args):
        return ascend_serving.start(*args, **engine_args)[0]

    tiny = pair("mtp")
    given = ascend_serving.FULL_GRAPHS, tiny, tiny.speculative_config("mtp")
    return ascend.on_card(with_a_graph_for_one_request, start, *given)


@pytest.mark.slow
@pytest.mark.every_line
@pytest.mark.survey
@pytest.mark.parametrize("card", [on_rocm, on_ascend])
def test_steps_are_counted_as_the_card_ran_them(card):
    metrics, ran, patches = card()
    counted = [total(metrics, "accel_decode_steps_total", graph=g) for g in ("inside", "outside")]
    assert counted == ran
    assert min(ran) > 0
    assert (patches["acceptance-watch"], patches["watch-metrics"]) == ("applied", "applied")
