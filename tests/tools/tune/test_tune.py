"""`vllm-accel tune`, from the command line to the stored result."""

import json
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support import drafts, targets
from tests.support.engines import inspect_models_in_process
from tests.support.isolated import isolated
from tests.tools.support import tiny_flags
from tests.tools.tune.test_sweep import CANDIDATES, card
from vllm_accel.cli.main import main
from vllm_accel.spec_decode import tuned
from vllm_accel.tools import processes
from vllm_accel.tools.processes import ProcessFailure
from vllm_accel.tools.prompt_files import Prompt
from vllm_accel.tools.tune.candidates import list_candidates
from vllm_accel.tools.tune.records import Setting, Task
from vllm_accel.tools.tune.trial import trial

COMMAND = ["tune", "my model", "--draft", "draft", "--port", "9000"]


@pytest.fixture
def trials(tmp_path, monkeypatch):
    """A model of a card in place of the engines. Add an exception to `.raises` to end a trial."""

    class Trials(list):
        raises, run = {}, staticmethod(card())

    def call(function, task, *args, variables, log, timeout):
        if function is list_candidates:
            return [replace(CANDIDATES, folder=str(tmp_path))]
        started.append(args[1])
        if error := started.raises.pop(len(started), None):
            raise error
        return started.run(*args[1:])

    started = Trials()
    monkeypatch.setattr(processes, "call", call)
    return started


def test_it_ends_with_the_command(trials, capsys, tmp_path):
    trials.raises[2] = ProcessFailure("[bold]out of memory")
    assert main(COMMAND) == 0
    out, err = capsys.readouterr()
    assert "[12/14]" in err
    assert "Dropped FAST, draft length none: [bold]out of memory" in out
    assert "     8  #################|#######################  2.30x" in out
    assert "breaks even at an acceptance length of 1.10 at 1, 1.10 at 8" in out
    words = shlex.split(out.splitlines()[-1])
    assert "VLLM_ACCEL_ATTENTION_BACKEND=FAST" in words
    assert words[-7:-1] == ["vllm", "serve", "my model", "--port", "9000", "--speculative-config"]
    assert json.loads(words[-1]) == CANDIDATES.speculative | {"num_speculative_tokens": 3}
    assert tuned.load(tmp_path, CANDIDATES.key).nearest(3).backend == "FAST"


def test_it_says_when_not_to_speculate(trials, capsys):
    trials.run = card(rate=0.05)
    assert main(COMMAND) == 0
    *_, conclusion, command = capsys.readouterr().out.splitlines()
    assert conclusion == "Do not speculate: at best this draft gives 0.93x the speed."
    assert command.endswith("vllm serve 'my model' --port 9000")


def test_a_draft_that_never_ran_is_a_problem(trials, capsys):
    trials.raises |= {number: ProcessFailure("no fc") for number in range(4, 13)}
    assert main(COMMAND) == 1
    assert "No trial with the draft worked" in capsys.readouterr().out


def test_an_interrupted_run_resumes_and_a_finished_one_measures_anew(trials, capsys, tmp_path):
    trials.raises |= {2: ProcessFailure("it hung"), 6: KeyboardInterrupt()}
    assert main(COMMAND) == 130
    assert not list(tmp_path.glob("*.json"))
    assert main([*COMMAND, "--json"]) == 0
    assert len(trials) == len(set(trials)) + 1
    assert len(json.loads(capsys.readouterr().out)["trials"]) == len(set(trials))
    trials.clear()
    main(COMMAND)
    assert len(trials) == 14


def test_other_flags_do_not_resume(trials):
    trials.raises[6] = KeyboardInterrupt()
    main(COMMAND)
    main([*COMMAND, "--enforce-eager"])
    assert len(trials) == 6 + 14


@pytest.mark.parametrize("value", ["", "-1", "1.5", "two", "9" * 5000])
def test_a_wrong_number_is_wrong_usage(value, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*COMMAND, f"--draft-lengths={value}"])
    assert "is not a number from 1 to" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["calibrate", "tune"])
def test_help_imports_no_torch(command):
    program = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("vllm-accel")]
    ended = subprocess.run([*program, command, "--help"], capture_output=True, text=True)
    assert "--prompts" in ended.stdout
    assert " torch\n" not in ended.stderr


def forked(function, *args, variables, log, timeout):
    """As processes.call, which has its own tests, but spared the import of vLLM for each trial."""

    def run():
        inspect_models_in_process()
        return function(*args)

    return isolated(run, env=variables)


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """The command for a tiny target, whose draft guesses most of these prompts' answers."""
    monkeypatch.setattr(processes, "call", forked)
    monkeypatch.setenv("VLLM_ACCEL_TUNING_DIR", str(tmp_path / "results"))
    target = targets.tiny("llama")
    texts = [" ".join(map(str, prompt)) for prompt in target.prompts]
    (tmp_path / "prompts").write_text(
        "\n".join(f"{text}\n{text.replace(' ', '  ')}" for text in texts)
    )
    draft = drafts.draft(tmp_path / "draft", target)
    sizes = "--concurrency", "1,3", "--input-len", "16", "--prompts", str(tmp_path / "prompts")
    flags = *tiny_flags(tmp_path / "tokenizer"), "--max-model-len", "48"
    return ["tune", str(target.path), "--draft", str(draft.path), "--json", *sizes, *flags]


def report(command, capsys, status=0):
    assert main(command) == status
    out = capsys.readouterr().out
    return json.loads(out[out.rindex('{\n  "best"') :])


@pytest.mark.slow
def test_in_the_real_engine(tiny, capsys):
    found = report([*tiny, "--draft-lengths", "3"], capsys)
    trials = {(each["backend"], each["draft_length"]): each for each in found["trials"][::-1]}
    assert ("ACCEL_VERIFY", 0) in trials
    speculating = trials["HOST_ATTN", 3]
    assert speculating["dropped"] is None
    assert 1 < speculating["acceptance_length"] < 4
    assert set(speculating["break_even"]) == {"1", "3"}
    assert json.loads(Path(found["stored"]).read_text())["winners"][0]["backend"] == "HOST_ATTN"
    assert "vllm serve" in found["command"]


@pytest.mark.slow
def test_wrong_output_in_the_real_engine_is_dropped(tiny, capsys, monkeypatch):
    monkeypatch.setenv("VLLM_ACCEL_ATTENTION_BACKEND", "HOST_ATTN")
    saboteur = "--worker-extension-cls", "tests.tools.tune.saboteur.Saboteur"
    found = report([*tiny, "--draft-lengths", "2", *saboteur], capsys, status=1)
    assert [each["dropped"] for each in found["trials"]] == [
        None,
        "its output is wrong for 11 of 11 prompts",
    ]
    assert "speculative" not in found["command"]


@pytest.mark.slow
def test_the_real_engine_takes_a_table_of_lengths(tmp_path):
    target = targets.tiny("llama")
    draft = drafts.draft(tmp_path / "draft", target)
    prompts = tuple(Prompt(" ".join(map(str, prompt))) for prompt in target.prompts)
    flags = tuple(tiny_flags(tmp_path / "tokenizer"))
    task = Task(str(target.path), (str(draft.path),), flags, prompts, (3,), (1, 2, 3), input_len=16)

    def run():
        inspect_models_in_process()
        found = replace(list_candidates(task)[0], answer_len=targets.NEW_TOKENS)
        table = (1, 1, 3), (2, 2, 1), (3, found.max_num_seqs, 0)
        return found.takes_schedule, trial(task, found, Setting(None, 3, None, table), None)

    takes_schedule, outcome = isolated(run)
    assert takes_schedule
    assert outcome.answers[:3] == target.answers
    assert outcome.acceptance_length == 1  # Three requests at once get no draft.
    assert set(outcome.step_seconds) == {1, 2, 3}
