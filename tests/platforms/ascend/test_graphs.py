"""Under graphs, vllm-ascend's engine accepts in each step exactly what it accepts eagerly.

Its draft also reads the slots of rejected tokens, so only engines that take the same steps can be
compared token by token. These run in one process. The traffic tests have the rest.
"""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from tests.platforms.ascend.serving import COMPILATION_MODE, prepare_the_card
from tests.platforms.ascend.test_drafting import only, survey
from tests.simulated.ascend import on_card
from tests.simulated.machine import once
from tests.support.line import LINE
from tests.support.traffic import root
from vllm_accel.tools import engines
from vllm_accel.tools.selftest import checkpoints
from vllm_accel.tools.selftest.cases import Case

pytestmark = [pytest.mark.slow, pytest.mark.every_line]

FLAGS = ("--dtype=float32", f"-cc.mode={COMPILATION_MODE}", "--num-gpu-blocks-override=16")
FULL, PIECEWISE, EAGER = "FULL_DECODE_ONLY", "PIECEWISE", "NONE"


def no_fault(runner):
    return nullcontext()


def stale_pointer(runner):
    """The draft's input moves to another address."""
    drafter = runner.speculator
    return mock.patch.object(drafter, "hidden_states", drafter.hidden_states.clone())


def frozen_length(runner):
    """Attention keeps the lengths with which it was captured."""
    from vllm_ascend.compilation.updatable_graph import GraphUpdateTask

    return mock.patch.object(GraphUpdateTask, "bind", lambda task, arguments: task)


def early_read(runner):
    """The host does not wait for the counts of accepted tokens."""
    return mock.patch.object(runner, "_sync_num_computed_tokens")


def answer_with_each(case, folder, faults):
    """Return the answers under each fault in turn, and the steps of the first."""
    from tests.simulated.any_card.graphs import COUNTS

    prepare_the_card()
    engine = engines.start(case.arguments(folder, FLAGS))
    [runner] = engine.collective_rpc(lambda worker: worker.model_runner)
    prompts, answers = checkpoints.prompts([43, 17, 121]), {}
    for fault in faults:
        with fault(runner):
            answers[fault.__name__] = engines.complete(engine, prompts, 16, ignore_eos=True)
        answers.setdefault("steps", list(COUNTS.steps))
    return answers


@once
def served(method, target, graphs):
    variables = {
        "VLLM_ACCEL_DRAFT_WINDOW": "32",
        "VLLM_USE_BREAKABLE_CUDAGRAPH": str(int(graphs == PIECEWISE)),
    }
    flags = (f"-cc.cudagraph_mode={graphs}",)
    case, faults = Case(method, method, graphs == EAGER, target=target, flags=flags), [no_fault]
    if (method, LINE) == ("eagle3", "0.35"):  # An eager engine's cache must have seen as much.
        faults += [stale_pointer, frozen_length, early_read] if graphs == FULL else [stale_pointer]
    return on_card(answer_with_each, case, root(), faults, env=variables)


def tokens(answers):
    return [answer.tokens for answer in answers]


def engine(method, target, graphs, lines=("0.35", "0.23"), in_ci=None):
    return pytest.param(method, target, graphs, marks=[only(*lines), *[survey] * (in_ci != LINE)])


@pytest.mark.parametrize(
    ("method", "target", "graphs"),
    [
        engine("eagle3", "dense", FULL, ["0.35", "0.23", "0.18"], in_ci="0.35"),
        engine("mtp", "mla", FULL, in_ci="0.23"),
        engine("mtp", "moe", FULL),
        engine("dflash", "dense", FULL),
        engine("eagle3", "dense", PIECEWISE, ["0.35"]),
        engine("mtp", "mla", PIECEWISE, ["0.35"]),
    ],
)
def test_each_step_gives_the_eager_engines_tokens(method, target, graphs):
    replayed, eager = served(method, target, graphs), served(method, target, EAGER)
    assert replayed["no_fault"] == eager["no_fault"]
    assert {1, 2} <= {gain for answer in eager["no_fault"] for gain in answer.gains}
    decoding = [step for step in replayed["steps"] if set(step.tokens) == {4}]
    assert len(decoding) > 5
    assert all(step.target_replays for step in decoding)
    # vLLM skips the draft in a step that no request outlives.
    assert sum(bool(step.draft_replays) for step in decoding) > len(decoding) / 2


@only("0.35")
def test_a_stale_pointer_shows_in_acceptance_alone_and_only_under_graphs():
    replayed, eager = (served("eagle3", "dense", each)["stale_pointer"] for each in (FULL, EAGER))
    assert tokens(replayed) == tokens(eager)
    assert replayed != eager


@only("0.35")
@pytest.mark.parametrize("fault", ["frozen_length", "early_read"])
def test_a_frozen_length_and_an_early_read_give_wrong_tokens(fault):
    answers = served("eagle3", "dense", FULL)
    assert tokens(answers[fault]) != tokens(answers["no_fault"])


def misuse_graphs():
    from tests.simulated.any_card.graphs import CaptureError

    counts, graph = torch.ones(1, device="npu"), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        torch.npu.ExternalEvent().wait()
        with pytest.raises(CaptureError):
            counts.item()
    graph.replay()
    with pytest.raises(AssertionError, match="still waits for an update"):
        graph.replay()


@only("0.35")
def test_a_wait_during_capture_fails_and_so_does_a_replay_that_is_never_updated():
    on_card(misuse_graphs)
