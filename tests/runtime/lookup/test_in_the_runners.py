"""Lookup and the window in each real runner: on the host, and on the simulated cards."""

import json
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest

from tests.methods.pairs import FEW_TOKENS, LENGTH, pair
from tests.methods.serving import serve
from tests.methods.test_in_the_engine import proposals_of
from tests.platforms.ascend import serving as ascend_serving
from tests.runtime.lookup.reference import Windowed, copied
from tests.simulated import ascend
from tests.simulated.rocm_card import engine as rocm
from tests.support import drafts, engines
from tests.support.isolated import isolated
from tests.support.line import LINE
from tests.support.targets import tiny

pytestmark = [pytest.mark.slow, pytest.mark.every_line]
LOOKUP, WINDOW = {"VLLM_ACCEL_DRAFT_LOOKUP": "on"}, 6
survey = pytest.mark.survey


def start_on_ascend(*args, **engine_args):
    return ascend_serving.start(*args, **engine_args)[0]


def on_host(function, *args, env, **engine_args):
    return isolated(function, *args, engines.start, env=env, **engine_args)


def in_runner_v1(function, *args, env, **engine_args):
    return on_host(function, *args, env=env | {"VLLM_USE_V2_MODEL_RUNNER": "0"}, **engine_args)


def on_rocm(function, *args, env, **engine_args):
    start = partial(engines.start, enforce_eager=True)
    return rocm.on_card(function, *args, start, env=env, **engine_args)


def on_ascend(function, *args, env, **engine_args):
    return ascend.on_card(function, *args, start_on_ascend, env=env, **engine_args)


def runners(*in_ci):
    every = [on_host, on_rocm, on_ascend, *[in_runner_v1] * (LINE == "0.23")]
    return [
        pytest.param(each, marks=[survey] * (each not in in_ci or LINE == "0.18")) for each in every
    ]


@pytest.fixture(scope="module")
def eagle3(tmp_path_factory):
    return drafts.draft(tmp_path_factory.mktemp("draft"), tiny("llama"))


def repeating(target, config, start, asynchronous=False):
    """Answers of few tokens, which repeat themselves. With each proposal, and the metrics."""
    from prometheus_client import REGISTRY
    from vllm import SamplingParams

    from tests.methods.serving import proposed

    whole = {"max_num_batched_tokens": 128, "disable_log_stats": False}
    llm = start(target, config, async_scheduling=asynchronous, **whole)
    llm.apply_model(engines.route_in_float32)
    engine, [runner] = llm.llm_engine, llm.collective_rpc(lambda worker: worker.model_runner)
    greedy = SamplingParams(
        temperature=0, max_tokens=24, detokenize=False, allowed_token_ids=FEW_TOKENS
    )
    for index, prompt in enumerate(target.reference["prompts"]):
        engine.add_request(str(index), {"prompt_token_ids": prompt}, greedy)
    answers, proposals = {}, []
    while engine.has_unfinished_requests():
        for output in engine.step():
            answers[output.request_id] = tokens = list(output.outputs[0].token_ids)
            if not (output.finished or asynchronous):
                known = output.prompt_token_ids + tokens
                proposals.append((known, proposed(engine, runner, output.request_id)))
    counts = Counter()
    for sample in (each for family in REGISTRY.collect() for each in family.samples):
        counts[sample.name.removeprefix("vllm:"), sample.labels.get("source")] += sample.value
    return [answers[each] for each in sorted(answers)], proposals, counts


@pytest.mark.parametrize("run", runners(on_host, in_runner_v1, on_ascend))
def test_lookup_copies_where_that_pays_and_changes_no_token(run, eagle3):
    target = pair("lookup")
    answers, proposals, counts = run(repeating, target, eagle3.speculative_config(), env=LOOKUP)
    assert answers == target.reference["answers"]
    # This draft is for another target, so only copies are right.
    copies = [known for known, draft in proposals if draft == copied(known, LENGTH, shortest=1)]
    matches = [known for known, _ in proposals if copied(known, LENGTH)]
    assert 5 < len(copies) < len(proposals)
    assert sum(known in copies for known in matches) > 0.8 * len(matches)
    assert counts["accel_proposals_total", "copied"] == len(copies)
    assert counts["accel_proposals_total", "drafted"] == len(proposals) - len(copies)
    accepted = counts["accel_accepted_tokens_total", "copied"]
    assert accepted == counts["spec_decode_num_accepted_tokens_total", None] > 5


@pytest.mark.parametrize("run", runners(on_ascend)[1:3])
def test_lookup_under_async_scheduling(run, eagle3):
    target, config = pair("lookup"), eagle3.speculative_config()
    answers, _, counts = run(repeating, target, config, env=LOOKUP, asynchronous=True)
    assert answers == target.reference["answers"]
    assert counts["accel_accepted_tokens_total", "copied"] > 5


@pytest.mark.parametrize("run", runners(*[on_host] * (LINE >= "0.35")))
def test_an_mtp_head_takes_both(run):
    head, env = pair("mtp on GLM"), LOOKUP | {"VLLM_ACCEL_DRAFT_WINDOW": "1"}
    served = run(serve, head, head.speculative_config("mtp"), env=env)
    assert served.answers == head.reference["answers"]
    wanted = proposals_of(head.reference)
    assert any(
        draft[: len(wanted[str(known)])] != wanted[str(known)] for known, draft in served.proposals
    )
    counts = run(repeating, head, head.speculative_config("mtp"), env=env)[2]
    assert counts["accel_accepted_tokens_total", "copied"] > 0


def windowed(target, config, start):
    def keep_groups(*args, **engine_args):
        llm = start(*args, **engine_args)
        [cache] = llm.collective_rpc(lambda worker: worker.model_runner.kv_cache_config)
        [group] = cache.kv_cache_groups
        assert f"sliding_window={WINDOW}" not in repr(group)
        return llm

    reference = {"prompts": target.prompts, "answers": target.answers, "proposals": True}
    as_a_pair = SimpleNamespace(path=target.path, engine_args={}, reference=reference)
    return serve(as_a_pair, config, keep_groups)


@pytest.mark.parametrize("run", runners(on_host, on_ascend))
def test_a_windowed_draft_proposes_as_plain_torch_and_keeps_the_caches_one_group(
    run, eagle3, capsys
):
    target, env = tiny("llama"), {"VLLM_ACCEL_DRAFT_WINDOW": str(WINDOW)}
    served = run(windowed, target, eagle3.speculative_config(), env=env)
    assert served.answers == target.answers
    count = 1 if run is on_ascend else LENGTH  # See platforms/ascend for its later steps.

    def by_torch(window):
        model = Windowed.load(eagle3.path, target)
        model.window = window
        for known, _ in served.proposals:
            [at] = (n for n, each in enumerate(target.prompts) if known[: len(each)] == each)
            states = target.states(at, eagle3.ids)[: len(known) - 1]
            yield model.propose(known, states, count).argmax(1).tolist()

    found = [draft[:count] for _, draft in served.proposals]
    ignored = (run, LINE) == (on_ascend, "0.18")
    assert ("VLLM_ACCEL_DRAFT_WINDOW is ignored" in capsys.readouterr().out) == ignored
    assert found == list(by_torch(1000 if ignored else WINDOW))
    assert found != list(by_torch(WINDOW if ignored else 1000))


@pytest.mark.skipif(LINE < "0.35", reason="One line shows it.")
def test_structured_output_preemption_and_prefix_caching_keep_working(eagle3):
    def answers(target, config, start):
        from vllm import SamplingParams
        from vllm.sampling_params import StructuredOutputsParams

        small = {"num_gpu_blocks_override": 10, "block_size": 16, "disable_log_stats": False}
        llm = start(target, config, skip_tokenizer_init=False, enable_prefix_caching=True, **small)
        prompts = [
            {"prompt_token_ids": (each * 9)[:18]} for each in target.reference["prompts"]
        ] * 2
        free = SamplingParams(temperature=0, max_tokens=45, allowed_token_ids=FEW_TOKENS)
        bound = StructuredOutputsParams(regex="(t3|t77){12}")
        structured = SamplingParams(temperature=0, max_tokens=20, structured_outputs=bound)
        outputs = llm.generate(prompts, [free] * 5 + [structured], use_tqdm=False)
        counts = {each.name: getattr(each, "value", 0) for each in llm.get_metrics()}
        return json.dumps([list(each.outputs[0].token_ids) for each in outputs]), counts

    plain, _ = on_host(answers, pair("lookup"), None, env={})
    ours, counts = on_host(answers, pair("lookup"), eagle3.speculative_config(), env=LOOKUP)
    assert ours == plain
    for name in ("num_preemptions", "prefix_cache_hits", "spec_decode_num_accepted_tokens"):
        assert counts[f"vllm:{name}"] > 0, name
