"""Every sampling parameter gives plain decoding's result, with lookup and the draft window on.

For each model runner, one plain engine and one that speculates serve the same requests.
"""

from collections import defaultdict
from copy import deepcopy
from dataclasses import dataclass, field

import pytest
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.runtime import few_tokens
from tests.runtime.few_tokens import LOOKUP, PROMPTS, RUNNERS
from tests.support.isolated import isolated
from tests.support.line import LINE

pytestmark = [pytest.mark.slow, pytest.mark.every_line]

# Before 0.35 the host runs vLLM's sampling kernels in Triton's interpreter, which is slow. From
# then on it has its own, which draw one random number for each seed and position.
SEEDS_ARE_EXACT = LINE >= "0.35"
PROMPT_COUNT, SEED_COUNT = (2, 8) if SEEDS_ARE_EXACT else (1, 3)
GREEDY = {"temperature": 0, "max_tokens": 16, "ignore_eos": True}
SAMPLED = {"temperature": 1.0, "max_tokens": 20}
# One step completes both, the second one first.
STOPS = {"stop": ["t5 t7", "t4 t2"], "min_tokens": 8}
SPECIAL = {"allowed_token_ids": [8, 9]}


@dataclass(frozen=True)
class Case:
    value: object
    context: dict = field(default_factory=dict)
    """Other parameters, which the control request has too."""
    inert: str = ""
    """Why the parameter cannot change an answer of this engine's."""
    shape: object = None
    """For a sampled request: what the parameter does to logits, by transformers."""


def warped(warper):
    return lambda logits: warper(None, logits)


CASES = {
    "n": Case(2, SAMPLED | {"top_k": 1, "max_tokens": 8}),
    "seed": Case(99, SAMPLED, shape=lambda logits: logits),
    "temperature": Case(0.4, SAMPLED, shape=lambda logits: logits / 0.4),
    "top_k": Case(3, SAMPLED, shape=warped(TopKLogitsWarper(3))),
    "top_p": Case(0.7, SAMPLED, shape=warped(TopPLogitsWarper(0.7))),
    "min_p": Case(0.3, SAMPLED, shape=warped(MinPLogitsWarper(0.3))),
    "presence_penalty": Case(1.5),
    "frequency_penalty": Case(0.3),
    "repetition_penalty": Case(2.0),
    "logit_bias": Case({4: 1.0, 2: -1.0}),
    "allowed_token_ids": Case([0, 2, 5]),
    # The first would end within a copy, after a token of that copy.
    "bad_words": Case(["t4 t2 t5 t7 t4 t2 t5", "t3 t6 t0 t3"]),
    "structured_outputs": Case({"regex": "(t1|t2t5|t4){12}"}, {"ignore_eos": False}),
    "extra_args": Case({"echo": 5}, inert="It takes no processor with a draft." * (LINE < "0.35")),
    "thinking_token_budget": Case(7, {"allowed_token_ids": [0, 1, 2, 3, 4, 5, 7]}),
    "trace_decode_token_ids": Case([1, 2, 3, 1, 2, 4, 0, 3, 3, 1, 2, 4], {"logprobs": 1}),
    "max_tokens": Case(13),
    "min_tokens": Case(13, {"stop_token_ids": [0, 1, 2, 3]}),
    "ignore_eos": Case(
        False, {"allowed_token_ids": [2, 8, 9], "frequency_penalty": 1, "min_tokens": 10}
    ),
    "stop": Case(STOPS["stop"], {"min_tokens": 8, "logprobs": 0}),
    "stop_token_ids": Case([0, 1, 2, 3], {"min_tokens": 10}),
    "include_stop_str_in_output": Case(True, STOPS),
    "repetition_detection": Case(
        {"max_pattern_size": 3, "min_count": 4}, {"allowed_token_ids": [2, 5]}
    ),
    "logprobs": Case(3),
    "flat_logprobs": Case(True, {"logprobs": 2}),
    "logprob_token_ids": Case([5, 0]),
    "prompt_logprobs": Case(2),
    "prompt_logprob_start": Case(4, {"prompt_logprobs": 1}),
    "prompt_logprob_token_ids": Case([[1, 2]] * (len(PROMPTS[0]) - 1)),
    "skip_reading_prefix_cache": Case(True, inert="It changes only the work that is done."),
    "detokenize": Case(False),
    "skip_special_tokens": Case(False, SPECIAL),
    "spaces_between_special_tokens": Case(False, SPECIAL | {"skip_special_tokens": False}),
    "output_kind": Case("DELTA"),
    "stream_interval": Case(100, {"output_kind": "DELTA"}),
    "skip_clone": Case(True, inert="It spares the API server a copy."),
    "output_text_buffer_length": Case(3, inert="It only delays text."),
    "routed_experts_prompt_start": Case(1, inert="The target has no experts."),
    "watermarking": Case(False, inert="Lookup is not available on an engine that watermarks."),
}


def refused(name, runner):
    """Whether vLLM itself refuses the request when it has a draft."""
    return LINE < "0.35" and (
        name in ("min_p", "logit_bias") or (name, runner) == ("thinking_token_budget", "V2")
    )


@dataclass
class Answer:
    """What a client receives for one request."""

    content: dict
    """What must be equal with and without a draft."""
    delivery: tuple
    """How the content was streamed, which depends on how many tokens each step gives."""
    accepted: int


def sampling_params(parameters):
    from vllm import sampling_params as upstream

    kinds = {
        "structured_outputs": lambda value: upstream.StructuredOutputsParams(**value),
        "repetition_detection": lambda value: upstream.RepetitionDetectionParams(**value),
        "output_kind": lambda value: upstream.RequestOutputKind[value],
    }
    return upstream.SamplingParams(
        **{name: kinds.get(name, lambda same: same)(value) for name, value in parameters.items()}
    )


def content_of(outputs, are_deltas):
    def listed(logprobs):
        return logprobs and [
            position and {token: (entry.logprob, entry.rank) for token, entry in position.items()}
            for position in logprobs
        ]

    parts = defaultdict(list)
    for completion in (completion for output in outputs for completion in output.outputs):
        parts[completion.index].append(completion)
    scores = getattr(outputs[-1], "prompt_token_id_logprobs", None)
    content = {"prompt": listed(outputs[-1].prompt_logprobs), "scores": scores}
    for index, stream in parts.items():
        last, pieces = stream[-1], stream if are_deltas else stream[-1:]
        content[index] = {
            "tokens": [token for piece in pieces for token in piece.token_ids],
            "text": "".join(piece.text for piece in pieces),
            "end": (last.finish_reason, last.stop_reason),
            "logprobs": (type(last.logprobs).__name__, listed(last.logprobs)),
            "sum": last.cumulative_logprob,
        }
    return content


def flat(value, path=()):
    """Return the leaves of nested containers by their paths, for `pytest.approx`."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, dict | list | tuple):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, item in items for key, leaf in flat(item, (*path, name)).items()}


def serve_cases(models, config):
    """Return each case's answers and, on a plain engine, its control's."""
    from vllm import SamplingParams

    names = [name for name in SamplingParams.__struct_fields__ if not name.startswith("_")]
    engine_args = {"max_num_seqs": 6}
    if "thinking_token_budget" in names:
        from vllm.config import ReasoningConfig

        marks = ReasoningConfig(reasoning_start_str="t6", reasoning_end_str="<s>")
        engine_args["reasoning_config"] = marks
    if LINE >= "0.35":
        engine_args["logits_processors"] = ["tests.runtime.logits_processor:BanEcho"]
        engine_args["enable_trace_replay"] = True
    engine = few_tokens.start(models, config, **engine_args).llm_engine

    accepted, process = defaultdict(int), engine.output_processor.process_outputs

    def count_accepted(steps, *args, **kwargs):
        for step in steps:
            accepted[step.request_id.split("|")[1]] += max(len(step.new_token_ids) - 1, 0)
        return process(steps, *args, **kwargs)

    engine.output_processor.process_outputs = count_accepted

    def serve(requests):
        """Serve them together, so that each shares a batch with other parameters."""
        answers, streams = {}, defaultdict(list)
        for label, (parameters, count) in requests.items():
            try:
                for n in range(count):
                    prompt = {"prompt_token_ids": PROMPTS[n % 2]}
                    seeded = parameters | {"seed": parameters.get("seed", 0) + n}
                    engine.add_request(f"|{label} {n}|", prompt, sampling_params(seeded))
            except ValueError as refusal:
                answers[label] = str(refusal)
        while engine.has_unfinished_requests():
            for output in engine.step():
                streams[output.request_id.split("|")[1]].append(deepcopy(output))
        for label in requests.keys() - answers.keys():
            parameters, count = requests[label]
            answers[label] = [
                Answer(
                    flat(content_of(streams[name], "output_kind" in parameters)),
                    (len(streams[name]), len(streams[name][-1].outputs[0].token_ids)),
                    accepted[name],
                )
                for name in (f"{label} {n}" for n in range(count))
            ]
        return answers

    requests, controls = {}, {}
    for name in filter(CASES.__contains__, names):
        case = CASES[name]
        count = PROMPT_COUNT if not (case.shape and (config or SEEDS_ARE_EXACT)) else SEED_COUNT
        requests[name] = GREEDY | case.context | {name: case.value}, count
        controls[name] = str(case.context)
        if not config:
            requests[controls[name]] = GREEDY | case.context, PROMPT_COUNT
    # In model runner V1 it changes what the batch's other requests get, even without a draft.
    alone = {name: requests.pop(name) for name in ["logprob_token_ids"] if name in requests}
    answers = serve(requests) | serve(alone)
    by_case = {name: (answers[name], answers.get(label)) for name, label in controls.items()}
    return by_case, few_tokens.accepted_tokens()


@pytest.fixture(scope="module", params=RUNNERS)
def runner(request):
    return request.param


@pytest.fixture(scope="module")
def plain(models, runner):
    return isolated(serve_cases, models, None, env=RUNNERS[runner])[0]


@pytest.fixture(scope="module")
def speculating(models, runner):
    features = LOOKUP | {"VLLM_ACCEL_DRAFT_WINDOW": "4"}
    answers, accepted = isolated(
        serve_cases, models, models.eagle3(), env=RUNNERS[runner] | features
    )
    assert accepted["copied"] > 20
    assert accepted["drafted"] > 5
    return answers


def tokens_of(answers):
    return [
        (
            PROMPTS[n % 2],
            [leaf for path, leaf in answer.content.items() if path[:2] == (0, "tokens")],
        )
        for n, answer in enumerate(answers)
    ]


def check(name, models, runner, plain, speculating):
    case, (expected, control), (answers, _) = CASES[name], plain[name], speculating[name]
    if refused(name, runner):
        assert isinstance(answers, str)
        return
    assert isinstance(answers, list), answers
    assert sum(answer.accepted for answer in answers), "No draft token was accepted."
    changed = any(
        answer.content != pytest.approx(other.content, abs=1e-3)
        or answer.delivery != other.delivery
        for answer, other in zip(expected, control, strict=False)
    )
    assert changed or case.inert, "The parameter changed nothing."
    if case.shape:
        assert models.departure(tokens_of(answers), case.shape) < 3.5
        assert name == "seed" or models.departure(tokens_of(answers)) > 3.5
    if SEEDS_ARE_EXACT or not case.shape:
        assert tokens_of(answers) == tokens_of(expected)
        for answer, plain_answer in zip(answers, expected, strict=True):
            assert answer.content == pytest.approx(plain_answer.content, abs=1e-3)


def test_every_parameter_gives_plain_decodings_result(models, runner, plain, speculating):
    failures = {}
    for name in plain:
        try:
            check(name, models, runner, plain, speculating)
        except AssertionError as failure:
            failures[name] = f"{name}: {failure}"
    assert not failures, "\n\n".join(failures.values())


def test_every_parameter_has_a_case():
    from vllm import SamplingParams

    assert {name for name in SamplingParams.__struct_fields__ if name[0] != "_"} <= set(CASES)
