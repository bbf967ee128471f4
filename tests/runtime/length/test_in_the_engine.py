"""A varying draft length in the real engine, on the host."""

from collections import Counter
from types import SimpleNamespace

import pytest

from tests.methods.pairs import LENGTH, pair
from tests.runtime.length.serving import AUTO, restless, scheduler_of, serve
from tests.support import engines
from tests.support.isolated import isolated
from tests.support.line import LINE

pytestmark = [pytest.mark.slow, pytest.mark.skipif(LINE < "0.35", reason="its length is fixed")]
survey = pytest.mark.survey


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("mtp", "mtp"),
        ("dflash, distilled", "dflash"),
        ("draft_model", "draft_model"),
        ("lookup", "ngram"),
        pytest.param("eagle", "eagle", marks=survey),
        pytest.param("dspark", "dspark", marks=survey),
        pytest.param("mtp on Qwen3.5", "mtp", marks=survey),
        pytest.param("lookup on Qwen3-Next", "ngram", marks=survey),
        pytest.param("lookup", "suffix", marks=survey),
    ],
)
def test_no_change_of_length_changes_a_token(name, method):
    target = pair(name)
    sizes = {"prompt_lookup_min": 1, "prompt_lookup_max": 3} if method == "ngram" else {}
    config = target.speculative_config(method, **sizes)
    served = isolated(serve, target, config, env=AUTO, async_scheduling=method != "ngram")
    assert served.answers == target.reference["answers"]
    assert sorted(served.accepted) == list(range(LENGTH + 1))
    assert sum(served.accepted.values()) > 0
    assert not served.failures


def join_at_each_length(target, config):
    """Let a request whose prompt is cached but for one token join another. Return those steps."""
    from vllm import SamplingParams

    llm = engines.start(target, config, enable_prefix_caching=True, block_size=16)
    engine, scheduler = llm.llm_engine, scheduler_of(llm)
    prompt, steps, update = list(range(1, 34)), [], scheduler.update_from_output
    [alone] = engines.greedy(llm, [prompt], 4)

    def keep(output, result):
        steps.append(list(output.num_scheduled_tokens.values()))
        return update(output, result)

    scheduler.update_from_output = keep
    long = SamplingParams(temperature=0, max_tokens=100, detokenize=False)
    engine.add_request("long", {"prompt_token_ids": [5, 6, 7]}, long)
    joined = {}
    for length in range(LENGTH + 1):
        scheduler.accel_length.hold(length)
        engine.step(), engine.step()
        short = SamplingParams(temperature=0, max_tokens=4, detokenize=False)
        engine.add_request("short", {"prompt_token_ids": prompt}, short)
        steps.clear()
        while not (ended := [o for o in engine.step() if o.finished]):
            pass
        joined[length] = steps[0], list(ended[0].outputs[0].token_ids) == alone
    return joined


def test_a_request_that_joins_with_one_token_is_padded_to_the_length_in_use():
    target = pair("lookup")
    config = target.speculative_config("ngram", prompt_lookup_min=1, prompt_lookup_max=3)
    joined = isolated(join_at_each_length, target, config, env=AUTO)
    assert joined == {length: ([1 + length] * 2, True) for length in range(LENGTH + 1)}


def blocks_reserved_at_each_length(target, config):
    """Ask for a request's room from inside `schedule`, as vLLM does for one that awaits a cache."""
    from vllm import SamplingParams

    llm = engines.start(target, config, block_size=16)
    scheduler, reserved = scheduler_of(llm), {}
    allocate = scheduler.kv_cache_manager.allocate_slots

    def keep(request, *args, **kwargs):
        if not request.num_computed_tokens:
            reserved[scheduler.num_spec_tokens] = scheduler._request_remaining_blocks(request)
        return allocate(request, *args, **kwargs)

    scheduler.kv_cache_manager.allocate_slots = keep
    for length in (LENGTH, 0, 0):  # A length is verified one step after it was chosen.
        scheduler.accel_length.hold(length)
        prompt = {"prompt_token_ids": list(range(length, length + 15))}
        llm.generate(prompt, SamplingParams(max_tokens=2, detokenize=False), use_tqdm=False)
    return reserved


def test_room_is_reserved_for_the_ceiling_whatever_the_length_in_use():
    target = pair("lookup")
    config = target.speculative_config("ngram", prompt_lookup_min=1, prompt_lookup_max=3)
    assert isolated(blocks_reserved_at_each_length, target, config, env=AUTO) == {LENGTH: 2, 0: 2}


def slow_above_one_token(target, config, broken):
    """Serve under a clock by which long steps are dear, and keep the lengths that it drafts."""
    from vllm_accel import guard
    from vllm_accel.runtime.length import scheduling

    llm = engines.start(target, config)
    scheduler, lengths, clock = scheduler_of(llm), [], [1.0]
    update = scheduler.update_from_output

    def tick(output, result):
        lengths.extend([output.num_spec_tokens_to_schedule] * bool(output.num_scheduled_tokens))
        clock[0] += output.total_num_scheduled_tokens**2
        if broken and len(lengths) == 30:
            scheduler.accel_length.controller.count = None
        return update(output, result)

    scheduler.update_from_output = tick
    scheduling.time = SimpleNamespace(perf_counter=lambda: clock[0])
    prompts, count = target.reference["prompts"], len(target.reference["answers"][0])
    answers = [engines.greedy(llm, [prompt], count)[0] for prompt in prompts * 2]
    return answers, lengths, list(guard.failures)


@pytest.mark.parametrize("broken", [False, True])
def test_the_engine_learns_from_its_steps_and_keeps_the_ceiling_if_that_fails(broken):
    target = pair("draft_model")
    config = target.speculative_config("draft_model")
    answers, lengths, failures = isolated(slow_above_one_token, target, config, broken, env=AUTO)
    assert answers == target.reference["answers"] * 2
    assert Counter(lengths[32:]).most_common(1)[0][0] == (LENGTH if broken else 0)
    assert failures == ["draft-length"] * broken


def sample_with_a_seed(target, config):
    from vllm import SamplingParams

    llm = engines.start(target, config)
    length = scheduler_of(llm).accel_length
    length.controller.choose = restless(length.controller.lengths)
    prompt = {"prompt_token_ids": target.reference["prompts"][0]}
    seeded = SamplingParams(temperature=1, seed=7, max_tokens=24, detokenize=False)
    answers = [llm.generate(prompt, seeded, use_tqdm=False)[0].outputs[0] for _ in range(3)]
    engines.greedy(llm, [prompt["prompt_token_ids"]], 2)
    return {tuple(answer.token_ids) for answer in answers}, {length.best() for _ in range(20)}


def test_a_seed_gives_the_same_answer_again():
    target = pair("draft_model")
    config = target.speculative_config("draft_model")
    answers, lengths_afterwards = isolated(sample_with_a_seed, target, config, env=AUTO)
    assert (len(answers), lengths_afterwards) == (1, {0, 1, 2, 3})
