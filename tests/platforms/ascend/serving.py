"""Serves a tiny target on the simulated card, and records each round of drafting."""

from dataclasses import dataclass, field

from tests.patches.configs import patch_states
from tests.support import engines
from tests.support.line import LINE

# vllm-ascend 0.18 ignores the cache's size in bytes.
ENGINE = {"enforce_eager": True, "num_gpu_blocks_override": 32}
# Before 0.35, vllm-ascend has graphs only in the compiling mode. The card leaves out the compiler.
COMPILATION_MODE = 0 if LINE == "0.35" else 3
FULL_GRAPHS = {
    "enforce_eager": False,
    "compilation_config": {"mode": COMPILATION_MODE, "cudagraph_mode": "FULL_DECODE_ONLY"},
}


@dataclass
class Round:
    """What the draft read and proposed for one request, after one step of the target."""

    prompt: int
    known: int
    """How many tokens the request had."""
    proposals: list
    logits: list
    rejected: list
    """The token, position and state of each row of the first pass after the last accepted one."""


@dataclass
class Served:
    classes: list
    """The platform's, the runner's and the proposer's."""
    answers: list = field(default_factory=list)
    patches: dict = field(default_factory=dict)
    rounds: list = field(default_factory=list)


def prepare_the_card(dtype="float32"):
    from tests.simulated.ascend_card import device, operators

    operators.install()
    device.NpuIsCpu.keeps_float32 = dtype == "float32"


def start(target, speculative_config=None, **engine_args):
    """The engine and its runner. Call this through `on_card`."""
    prepare_the_card(engine_args.get("dtype", "float32"))
    llm = engines.start(target, speculative_config, **ENGINE | engine_args)
    (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
    engines.route_in_float32(runner.get_model())
    return llm, runner


def serve(target, speculative_config, **engine_args):
    from vllm.platforms import current_platform

    llm, runner = start(target, speculative_config, **engine_args)
    proposer = getattr(runner, "speculator", None) or runner.drafter
    served = Served([class_path(type(each)) for each in (current_platform, runner, proposer)])
    _watch(runner, proposer, served.rounds)
    served.answers = engines.greedy(llm, target.prompts)
    served.patches = patch_states()
    return served


def class_path(cls):
    return f"{cls.__module__}.{cls.__name__}"


def _watch(runner, proposer, rounds):
    draft, passes, logits = proposer.model, [], []
    name = "_propose" if hasattr(proposer, "_propose") else "propose"
    propose, forward, compute_logits = getattr(proposer, name), draft.forward, draft.compute_logits

    def keep_pass(**inputs):
        passes.append([inputs[key].tolist() for key in ("input_ids", "positions", "hidden_states")])
        return forward(**inputs)

    def keep_logits(*args, **kwargs):
        result = compute_logits(*args, **kwargs)
        logits.append(result.tolist())
        return result

    def keep_rounds(*args, **kwargs):
        del passes[:], logits[:]
        if metadata := kwargs.get("common_attn_metadata"):  # the first runner's
            batch, starts = runner.input_batch, metadata.query_start_loc.tolist()
        proposals = propose(*args, **kwargs)
        if not metadata:
            batch, starts = proposer.input_batch, proposer.input_batch.query_start_loc_np
        if not logits:  # It drafts nothing in a step that no request outlives.
            return proposals
        (tokens, positions, states), (_, next_positions, _) = passes[:2]
        for row, request in enumerate(batch.req_ids):
            kept = next_positions[row] - positions[starts[row]]
            rejected = range(starts[row] + kept, starts[row + 1])
            rounds.append(
                Round(
                    prompt=int(request.split("-")[0]),
                    known=next_positions[row] + 1,
                    proposals=proposals[row].tolist(),
                    logits=[step[row] for step in logits],
                    rejected=[(tokens[at], positions[at], states[at]) for at in rejected],
                )
            )
        return proposals

    draft.forward, draft.compute_logits = keep_pass, keep_logits
    setattr(proposer, name, keep_rounds)
