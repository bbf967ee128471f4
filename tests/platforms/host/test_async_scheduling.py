"""The host schedules asynchronously when it is asked to, and gives the same tokens."""

import math

import pytest

from tests.methods.pairs import pair
from tests.runtime import few_tokens
from tests.runtime.few_tokens import LOOKUP, PROMPTS, RUNNERS
from tests.runtime.test_sampling_parameters import serve_cases
from tests.support import engines
from tests.support.isolated import isolated
from tests.support.line import LINE

pytestmark = [pytest.mark.slow, pytest.mark.every_line]
in_each_runner = pytest.mark.parametrize("env", RUNNERS.values(), ids=RUNNERS)
STOPS, MIN_TOKENS = [0, 3, 7, few_tokens.SIZE - 1], 7


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return few_tokens.build(tmp_path_factory.mktemp("few-tokens"))


def is_async(llm):
    return type(llm.llm_engine.engine_core.engine_core.scheduler).__name__ == "AsyncScheduler"


def crowded(models, config):
    """Serve more than the cache holds, so that requests join, leave and are preempted."""
    small = {"num_gpu_blocks_override": 8, "block_size": 16, "max_num_batched_tokens": 32}
    llm = few_tokens.start(
        models, config, async_scheduling=True, max_num_seqs=4, max_model_len=64, **small
    )
    assert is_async(llm)
    prompts = [(PROMPTS[n % 2] * 3)[n : 12 + 4 * n] for n in range(6)]
    texts = few_tokens.generate(llm, len(prompts), prompts, temperature=0)
    [preemptions] = (each for each in llm.get_metrics() if each.name == "vllm:num_preemptions")
    stopping = {"temperature": 0, "stop_token_ids": STOPS, "min_tokens": MIN_TOKENS}
    stopped = few_tokens.generate(llm, len(prompts), prompts, **stopping)
    return texts, stopped, preemptions.value, few_tokens.accepted_tokens()


@in_each_runner
def test_a_draft_and_lookup_give_transformers_tokens(models, env):
    served = isolated(crowded, models, models.eagle3(), env=env | LOOKUP)
    texts, stopped, preemptions, accepted = served
    for prompt, answer in texts:
        assert answer == models.logits(prompt, answer).argmax(1).tolist()
    assert min(preemptions, accepted["copied"], accepted["drafted"]) > 0
    for prompt, answer in stopped:  # Rejected draft tokens must not count towards min_tokens.
        logits = models.logits(prompt, answer)
        logits[:MIN_TOKENS, STOPS] = -math.inf
        assert answer == logits.argmax(1).tolist()


@pytest.mark.survey
@in_each_runner
@pytest.mark.parametrize("name", ["mtp", "mtp on GLM", *["mtp on Qwen3.5"] * (LINE >= "0.35")])
def test_an_mtp_head_gives_transformers_tokens(name, env):
    def answers(head):
        llm = engines.start(head, head.speculative_config("mtp"), async_scheduling=True)
        llm.apply_model(engines.route_in_float32)
        assert is_async(llm)
        return engines.greedy(llm, head.reference["prompts"], len(head.reference["answers"][0]))

    assert isolated(answers, pair(name), env=env) == pair(name).reference["answers"]


@pytest.mark.survey
@in_each_runner
def test_every_sampling_parameter_gives_the_same_result(models, env):
    def answers(asynchronous):
        engines.SMALL["async_scheduling"] = asynchronous
        return serve_cases(models, models.eagle3())[0]

    expected, found = (isolated(answers, each, env=env | LOOKUP) for each in (False, True))
    differing = [
        name
        for name in expected
        if not isinstance(expected[name][0], str)  # vLLM refuses it.
        and [each.content for each in found[name][0]]
        != [pytest.approx(each.content, abs=1e-3) for each in expected[name][0]]
    ]
    assert not differing


def test_it_is_off_unless_it_is_asked_for_or_a_pipeline_needs_it(models):
    def defaults():
        from vllm import EngineArgs

        from vllm_accel.plan import policy
        from vllm_accel.platforms import catalog

        piped = {"speculative_config": models.eagle3(), "pipeline_parallel_size": 2}
        for arguments in [{}, {"speculative_config": models.eagle3()}, *[piped] * (LINE >= "0.35")]:
            config = EngineArgs(str(models.path), **arguments).create_engine_config()
            yield config.scheduler_config.async_scheduling
        with policy.dry_running(catalog.absent_card(catalog.find("mi300x"))):
            config = EngineArgs(str(models.path)).create_engine_config()
        assert config.scheduler_config.async_scheduling, "`check` keeps another card's default."

    assert isolated(lambda: list(defaults())) == [False, False, *[True] * (LINE >= "0.35")]
