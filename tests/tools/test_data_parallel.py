"""`tune` and `calibrate` for a data-parallel server on one machine, in the real engine."""

import json
from contextlib import redirect_stdout
from io import StringIO

import pytest

from tests.support import drafts, targets
from tests.support.engines import inspect_models_in_process
from tests.support.isolated import isolated
from tests.tools.calibrate import test_probe
from tests.tools.support import tiny_flags
from tests.tools.tune.test_tune import forked, report
from vllm_accel.cli.main import main
from vllm_accel.tools import engines, processes
from vllm_accel.tools.serve_command import UsageError

pytestmark = pytest.mark.slow

DENSE = "llama", "llama", ["--data-parallel-size=2"]
EXPERTS = "deepseek-v3", "mla-v2", ["--data-parallel-size=2", "--enable-expert-parallel"]
FORKING = {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "OMP_NUM_THREADS": "1"}


def served_and_scored(target, draft, flags):
    from vllm_accel.tools.calibrate.session import for_measuring, score_answer

    inspect_models_in_process()
    arguments = engines.arguments(str(target.path), flags)
    speculative = engines.speculative(arguments, str(draft.path))
    engine = engines.start(for_measuring(arguments, speculative, room=128, requests=2))
    answers = engines.complete(engine, target.prompts, targets.NEW_TOKENS)
    text = target.prompts[test_probe.PROMPT], target.answers[test_probe.PROMPT]
    passes = test_probe.CANDIDATES[:2], test_probe.CANDIDATES[2:]
    scores = [score for choices in passes for score in score_answer(engine, choices, *text)]
    return engines.ranks(engine), [answer.tokens for answer in answers], scores


@pytest.mark.every_line
@pytest.mark.parametrize(
    ("name", "style", "flags", "ranks"), [(*DENSE, 1), (*EXPERTS, 2)], ids=["dense", "experts"]
)
def test_the_ranks_answer_and_score_layers_as_the_references_do(
    tmp_path, name, style, flags, ranks
):
    target = targets.tiny(name)
    draft = drafts.draft(tmp_path / "draft", target, style, ids=test_probe.CANDIDATES[0])
    flags = [*flags, *tiny_flags(tmp_path / "tokenizer")]
    started, answers, scores = isolated(served_and_scored, target, draft, flags, env=FORKING)
    assert (started, answers) == (ranks, target.answers)
    for ids, score in zip(test_probe.CANDIDATES, scores, strict=True):
        entropy, right = test_probe.in_plain_torch(target, draft, ids)
        assert (score.cross_entropy, score.right) == (pytest.approx(entropy, abs=2e-3), right), ids


def command_for(verb, folder, name, style, flags, **draft_fields):
    target = targets.tiny(name)
    lines = [(" " * n).join(map(str, prompt)) for n in (1, 2, 3) for prompt in target.prompts]
    (folder / "prompts").write_text("\n".join(lines))
    draft = drafts.draft(folder / "draft", target, style, **draft_fields)
    files = str(target.path), "--draft", str(draft.path), "--prompts", str(folder / "prompts")
    return [verb, *files, "--json", *flags, *tiny_flags(folder / "tokenizer")]


@pytest.mark.survey
def test_calibrate_finds_the_layers_across_ranks(tmp_path):
    def calibrated(command):
        from vllm_accel.tools.calibrate import session

        processes.call = lambda function, *args, callback, **_: function(*args, callback)
        session.ANSWER_LEN = targets.NEW_TOKENS  # The draft has learnt no more.
        with redirect_stdout(StringIO()) as out:
            status = main(command)
        return status, json.loads(out.getvalue()[out.getvalue().index('{\n  "aux_layers"') :])

    command = command_for("calibrate", tmp_path, *EXPERTS, ids=(1, 4, 6))
    status, found = isolated(calibrated, command, env=FORKING)
    assert (status, found["aux_layers"]) == (0, [1, 4, 6])


@pytest.mark.survey
@pytest.mark.parametrize(("name", "style", "flags"), [DENSE, EXPERTS], ids=["dense", "experts"])
def test_tune_counts_the_requests_of_one_rank(tmp_path, monkeypatch, capsys, name, style, flags):
    monkeypatch.setattr(processes, "call", forked)
    backend = "HOST_ATTN" if name == "llama" else "HOST_MLA"
    chosen = {"ATTENTION_BACKEND": backend, "DRAFT_ATTENTION_BACKEND": backend}
    chosen |= {"DRAFT_LOOKUP": "off", "TUNING_DIR": str(tmp_path / "results")}
    for variable, value in (FORKING | {f"VLLM_ACCEL_{k}": v for k, v in chosen.items()}).items():
        monkeypatch.setenv(variable, value)
    # With room for two requests on each rank, four would never advance together on one.
    sizes = "--draft-lengths=2", "--concurrency=2", "--max-num-seqs=2", "--input-len=8"
    command = command_for("tune", tmp_path, name, style, flags)
    found = report([*command, *sizes, "--max-model-len=48"], capsys)
    assert [trial["dropped"] for trial in found["trials"]] == [None] * 4
    one, two = (trial["acceptance_length"] for trial in found["trials"][2:])
    assert 1 < one < two
    assert list(found["trials"][-1]["break_even"]) == ["2"]
    assert "--data-parallel-size=2" in found["command"]
    assert "VLLM_ACCEL_DRAFT_LENGTH=auto" in found["command"]


def refusals():
    def refusal(flags):
        try:
            engines.arguments("model", flags.split())
        except UsageError as error:
            return str(error)
        return None

    parts = "--data-parallel-size-local 2", "--data-parallel-rank 0", "--nnodes 2"
    return [refusal(f"-dp 4 {flags}") for flags in (*parts, "--data-parallel-size-local 4")]


def test_a_part_of_a_server_is_refused_with_the_way_out():
    *parts, whole = isolated(refusals)
    assert all("the number of ranks that fit on this machine" in message for message in parts)
    assert whole is None
