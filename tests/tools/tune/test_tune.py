"""`vllm-accel tune`, from the command line to the stored result."""

import json
import random
import re
import shlex
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import drafts, targets
from tests.support.engines import inspect_models_in_process
from tests.support.isolated import isolated
from tests.tools.support import tiny_flags
from tests.tools.tune.test_sweep import AUTO, METHOD, ONE_WRONG, SPACE, card
from vllm_accel.cli import results
from vllm_accel.cli.main import main
from vllm_accel.plan import tuned_results as tuned
from vllm_accel.tools import processes
from vllm_accel.tools.processes import ProcessFailure
from vllm_accel.tools.prompts import Prompt, Turn
from vllm_accel.tools.tune import session
from vllm_accel.tools.tune.candidates import search_spaces
from vllm_accel.tools.tune.listing import Listed
from vllm_accel.tools.tune.records import Task

COMMAND = ["tune", "my model", "--draft", "draft", "--port", "9000"]


@pytest.fixture
def trials(tmp_path, monkeypatch):
    """A model of a card in place of the engines. Add an exception to `.raises` to end a trial."""

    class Trials(list):
        raises, run, slowness = {}, staticmethod(card()), staticmethod(lambda plain: 1.0)
        candidates, repeat_is_next = SPACE, False

    def call(function, task, *args, **options):
        if function is search_spaces:
            started.task = task
            return {METHOD: replace(started.candidates, folder=str(tmp_path))}, {}
        setting = args[1]
        outcomes = list(map(started.run, setting.parts))
        slowness = started.slowness(not setting.method)
        is_repeat, started.repeat_is_next = started.repeat_is_next, False
        if not is_repeat:
            started.append(setting)
            if error := started.raises.pop(len(started), None):
                raise error
        started.repeat_is_next = bool(setting.method)
        return [
            replace(each, step_seconds={n: t * slowness for n, t in each.step_seconds.items()})
            for each in outcomes
        ]

    started = Trials()
    monkeypatch.setattr(processes, "call", call)
    return started


def test_it_ends_with_the_command(trials, capsys, tmp_path):
    trials.raises[2] = ProcessFailure("[bold]out of memory")
    assert main(COMMAND) == 0
    out, err = capsys.readouterr()
    assert set(re.findall(r"^\[\d+/(\d+)", err, re.MULTILINE)) == {"14"}
    assert "Dropped FAST, draft length none: [bold]out of memory" in out
    assert "     8  2.30x" in out
    assert "pays from an acceptance length of 1.10 at concurrency 1, 1.10 at" in out
    words = shlex.split(out.splitlines()[-1])
    assert "VLLM_ACCEL_ATTENTION_BACKEND=FAST" in words
    assert words[-7:-1] == ["vllm", "serve", "my model", "--port", "9000", "--speculative-config"]
    assert json.loads(words[-1]) == SPACE.speculative | {"num_speculative_tokens": 3}
    assert tuned.load(tmp_path, SPACE.key).nearest(3).backend == "FAST"


def test_progress_has_one_total_and_a_time_left(trials, capsys, monkeypatch):
    monkeypatch.setattr(session, "time", SimpleNamespace(monotonic=count(step=60).__next__))
    trials.candidates = replace(AUTO, may_look_up=True)
    assert main(COMMAND) == 0
    out, err = capsys.readouterr()
    lines = [line for line in err.splitlines() if line.startswith("[") and "again" not in line]
    assert [line.split("]")[0] for line in (lines[0], lines[1], lines[-1])] == [
        *("[1/9", "[2/9, about 8 min left", "[9/9, about 2 min left")
    ]
    assert "VLLM_ACCEL_DRAFT_LENGTH=auto" in shlex.split(out.splitlines()[-1])


def test_it_says_when_not_to_speculate(trials, capsys, tmp_path):
    trials.run = card(rate=0.05)
    assert main(COMMAND) == 0
    *_, conclusion, command = capsys.readouterr().out.splitlines()
    assert conclusion == "Do not speculate: at best this draft gives 0.93x the speed."
    assert command.endswith("vllm serve 'my model' --port 9000")
    listed = Listed("file", True, "This server uses it.", "", tuned.load(tmp_path, SPACE.key))
    assert f"  Verdict:  {conclusion}" in results._lines(listed)


def test_an_earlier_result_goes_once_its_backend_is_seen_to_be_wrong(trials, capsys, tmp_path):
    assert main(COMMAND) == 0
    trials.raises |= {len(trials) + number: ProcessFailure("killed") for number in range(4, 13)}
    assert main(COMMAND) == 1
    assert tuned.load(tmp_path, SPACE.key).nearest(3).backend == "FAST"
    right = trials.run
    trials.run = lambda s, *_: replace(right(s), **(ONE_WRONG if s.draft_length else {}))
    assert main(COMMAND) == 1
    assert tuned.load(tmp_path, SPACE.key) is None


def target_and_flags_of(command):
    def call(function, *args, **options):
        received.extend(args or function.args)
        raise ProcessFailure("enough")

    received, processes.call = [], call
    assert main([command, "--tensor-parallel-size", "2", "model", "--draft", "draft"]) == 1
    return (received[0].target, received[0].flags) if command == "tune" else tuple(received[:3:2])


@pytest.mark.parametrize("command", ["tune", "calibrate"])
def test_the_model_may_follow_a_flag(command):
    assert isolated(target_and_flags_of, command) == ("model", ("--tensor-parallel-size", "2"))


def test_a_draft_that_never_ran_is_a_problem(trials, capsys):
    trials.raises |= {number: ProcessFailure("no fc") for number in range(4, 13)}
    assert main(COMMAND) == 1
    assert "No trial with speculation worked" in capsys.readouterr().out


def test_an_interrupted_run_resumes_and_a_finished_one_measures_anew(trials, capsys, tmp_path):
    trials.raises |= {2: ProcessFailure("it hung"), 6: KeyboardInterrupt()}
    assert main(COMMAND) == 130
    assert not list(tmp_path.glob("*.json"))
    assert main([*COMMAND, "--json"]) == 0
    again = {str(setting) for setting in trials if trials.count(setting) > 1}
    assert again == {"FAST, draft length none", f"{METHOD}, DEFAULT, draft length 5"}
    assert len(json.loads(capsys.readouterr().out)["trials"]) == len(set(trials))
    trials.clear()
    main(COMMAND)
    assert len(trials) == 14


def test_a_machine_that_speeds_up_does_not_make_a_useless_draft_pay(trials, capsys, tmp_path):
    clock = count()
    trials.run, trials.slowness = card(rate=0.02), lambda plain: 2.0 if next(clock) < 3 else 1.0
    assert main(COMMAND) == 0
    assert "Do not speculate" in capsys.readouterr().out
    found = tuned.load(tmp_path, SPACE.key)
    assert all(each.break_even_at(1) >= 1 for each in (found.winners if found else ()))


@pytest.mark.parametrize("space", [SPACE, AUTO], ids=["fixed", "auto"])
@pytest.mark.parametrize("seed", range(10))
def test_noise_recommends_no_useless_draft_and_is_not_stored(trials, capsys, tmp_path, seed, space):
    noise, trials.candidates = random.Random(seed), space
    trials.run, trials.slowness = card(rate=0.1), lambda plain: noise.uniform(1, 2)
    main([*COMMAND, "--json"])
    found = json.loads(capsys.readouterr().out)
    assert (found["best"]["draft_length"], found["stored"]) == (0, None)
    assert not list(tmp_path.glob("*.json"))


def test_a_real_gain_shows_through_noise_with_its_margin(trials, capsys):
    noise = random.Random(0)
    trials.slowness = lambda plain: noise.uniform(1, 1.1)
    assert main([*COMMAND, "--json"]) == 0
    best = json.loads(capsys.readouterr().out)["best"]
    assert 0.02 < best["margin"] < 0.15
    assert best["speed_up"]["8"] == pytest.approx(2.533 * 0.8 / 1.1, rel=best["margin"])


def test_a_draft_step_that_is_quicker_than_a_plain_one_is_not_believed(trials, capsys, tmp_path):
    trials.run, trials.slowness = card(rate=0.02), lambda plain: 3.0 if plain else 1.0
    assert main(COMMAND) == 1
    assert "something else loaded the machine" in capsys.readouterr().out
    assert not list(tmp_path.glob("*.json"))


def test_the_same_run_twice_at_once_is_refused_and_another_is_left_alone(trials, capsys):
    statuses, run = [], trials.run

    def with_two_more(*args):
        if len(trials) == 5 and trials.run is with_two_more:
            trials.run = run
            statuses.extend([main(COMMAND), main([*COMMAND, "--enforce-eager"])])
        return run(*args)

    trials.run = with_two_more
    assert (main(COMMAND), statuses) == (0, [1, 0])
    assert "already running" in capsys.readouterr().err


def test_a_config_file_cannot_make_the_plain_command_speculate(trials, capsys, monkeypatch):
    monkeypatch.setattr("vllm_accel.tools.serve_command.with_target", lambda command: command)
    from_file = "--speculative_config", '{"method": "eagle3"}', "--api-key", "from-the-file", "--a"
    monkeypatch.setattr("vllm_accel.cli.tune_report.from_config_file", lambda flags: from_file)
    trials.run = card(rate=0.05)
    assert main([*COMMAND, "--config", "serve.yaml"]) == 0
    assert capsys.readouterr().out.endswith(
        """vllm serve 'my model' --api-key "${API_KEY:?}" --a --port 9000\n"""
    )


def test_no_output_or_file_holds_a_secret(trials, capsys, tmp_path):
    assert main([*COMMAND, "--json", "--hf-token=hf_private", "--api-key", "sk-private"]) == 0
    files = [each.read_text() for each in tmp_path.rglob("*") if each.is_file()]
    assert files
    assert "private" not in "".join([*capsys.readouterr(), *files])


def test_flags_overrule_the_prompts_temperature_and_turns(trials, tmp_path):
    records = [{"turns": [str(n), "b", "c"], "temperature": 0.7} for n in range(8)]
    (file := tmp_path / "prompts.json").write_text(json.dumps(records))
    for flags, wanted in {(): (0.7, 2), ("--temperature", "1", "--turns", "2"): (1, 1)}.items():
        main([*COMMAND, "--prompts", str(file), *flags])
        assert {(each.temperature, len(each.later)) for each in trials.task.prompts} == {wanted}


def test_other_flags_do_not_resume(trials):
    trials.raises[6] = KeyboardInterrupt()
    main(COMMAND)
    main([*COMMAND, "--enforce-eager"])
    assert len(trials) == 6 + 14


@pytest.mark.parametrize("value", ["", "-1", "1.5", "two", "9" * 5000])
def test_a_wrong_number_is_wrong_usage(value, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*COMMAND, f"--draft-lengths={value}"])
    assert "takes a number from 1 to" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["calibrate", "tune"])
def test_help_imports_no_torch(command):
    program = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("vllm-accel")]
    ended = subprocess.run([*program, command, "--help"], capture_output=True, text=True)
    assert "--prompts" in ended.stdout
    assert " torch\n" not in ended.stderr


def forked(function, *args, variables=None, **options):
    """As processes.call, which has its own tests, but spared the import of vLLM for each trial."""

    variables = variables or {}

    def run():
        from vllm_accel.tools.tune import trial

        def steady(engine, *args, **kwargs):
            """Real steps on a steady clock, so that no test depends on the machine's load."""
            slowness = 1000 if {"ACCEL_VERIFY", "ACCEL_MLA"} & set(variables.values()) else 1
            drafting = 0.1 * bool(engine.vllm_config.speculative_config)
            return [slowness + drafting for _ in steps(engine, *args, **kwargs)]

        steps, trial.steps, trial.FEWEST_ROUNDS, trial.MOST_STEPS = trial.steps, steady, 2, 4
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
    fixed = [each for each in found["trials"] if not (each["auto"] or each["lookup"])]
    trials = {(each["backend"], each["draft_length"]): each for each in fixed[::-1]}
    assert ("ACCEL_VERIFY", 0) in trials
    speculating = trials["HOST_ATTN", 3]
    assert speculating["dropped"] is None
    one, two, three = (trials["HOST_ATTN", n]["acceptance_length"] for n in (1, 2, 3))
    assert 1 < one < two <= three < 4
    assert set(speculating["break_even"]) == {"1", "3"}
    assert json.loads(Path(found["stored"]).read_text())["winners"][0]["backend"] == "HOST_ATTN"
    assert "VLLM_ACCEL_DRAFT_LENGTH=auto" in found["command"]
    assert [each["lookup"] for each in found["trials"] if each["auto"]].count(True) == 1
    assert not any(each["sampled"] for each in found["trials"])

    def listed(*server):
        with redirect_stdout(StringIO()) as out:
            status = main(["results", "--json", *server])
        return status, json.loads(out.getvalue())["results"]

    def of_each_server():
        server = [*tiny[1:4], "--dtype", "float32"]
        found_here = listed(), listed(*server), listed(*server, "--dtype", "bfloat16")
        file = Path(found["stored"])
        file.write_text(file.read_text().replace('"torch": "', '"torch": "0'))
        file.with_name("z.json").write_text("{")
        return *found_here, listed()

    unnamed, same, other, stale = isolated(of_each_server, env={"VLLM_ACCEL_DRAFT_LENGTH": "auto"})
    assert same[1][0]["result"]["conclusion"] == found["conclusion"]
    assert [(status, each["used"]) for status, [each] in (unnamed, same, other)] == [
        *((0, True), (0, True), (1, False))
    ]
    assert "target dtype torch.float32, not torch.bfloat16" in other[1][0]["why"]
    assert ["stale (torch was 0" in stale[1][0]["why"], "damaged" in stale[1][1]["why"]] == [1, 1]


@pytest.mark.slow
def test_wrong_output_in_the_real_engine_is_dropped(tiny, capsys, monkeypatch):
    monkeypatch.setenv("VLLM_ACCEL_ATTENTION_BACKEND", "HOST_ATTN")
    monkeypatch.setenv("VLLM_ACCEL_DRAFT_LENGTH", "fixed")
    saboteur = "--worker-extension-cls", "tests.tools.tune.saboteur.Saboteur"
    found = report([*tiny, "--draft-lengths", "2", *saboteur], capsys, status=1)
    assert [each["dropped"] for each in found["trials"]] == [
        None,
        "its output is wrong for 11 of 11 prompts",
    ]
    assert "speculative" not in found["command"]


@pytest.mark.slow
@pytest.mark.survey
def test_sampled_traffic_gets_a_trial_of_the_lossless_switches(tiny, capsys, monkeypatch):
    for role in ("", "DRAFT_"):
        monkeypatch.setenv(f"VLLM_ACCEL_{role}ATTENTION_BACKEND", "HOST_ATTN")
    monkeypatch.setenv("VLLM_ACCEL_DRAFT_LOOKUP", "off")
    found = report([*tiny, "--draft-lengths", "2", "--temperature", "2"], capsys)
    fixed = [each for each in found["trials"] if each["draft_length"] == 2 and not each["auto"]]
    greedy, sampled = (each["acceptance_length"] for each in fixed)
    assert [each["sampled"] for each in fixed] == [False, True]
    assert sampled > 1.1 * greedy
    assert '"draft_sample_method": "probabilistic"' in found["command"]
    assert '"rejection_sample_method": "block"' in found["command"]


@pytest.mark.slow
def test_a_window_is_planned_only_if_a_conversation_can_outgrow_it(tmp_path):
    target = targets.tiny("llama")
    draft = drafts.draft(tmp_path / "draft", target)
    flags = *tiny_flags(tmp_path / "tokenizer"), "--max-model-len", "512"

    def windows():
        chats = Prompt("5 6"), Prompt("5 " * 200), Prompt("5", later=(Turn(None, "6"),) * 3)
        tasks = (Task(str(target.path), (str(draft.path),), flags, (c,), (3,)) for c in chats)
        return [space.windows for task in tasks for space in search_spaces(task)[0].values()]

    assert isolated(windows) == [(), (256,), (256,)]


@pytest.mark.slow
def test_acceptance_is_measured_over_every_turn_at_its_temperature(tmp_path):
    target = targets.tiny("llama")
    config = drafts.draft(tmp_path / "draft", target).speculative_config()
    texts = [" ".join(map(str, prompt)) for prompt in target.prompts]
    flags = [*tiny_flags(tmp_path / "tokenizer"), "--speculative-config", json.dumps(config)]

    def run():
        from vllm_accel.tools import engines
        from vllm_accel.tools.tune.trial import acceptance

        inspect_models_in_process()
        engine = engines.start(engines.arguments(str(target.path), flags))
        greedy = engines.complete(engine, target.prompts, targets.NEW_TOKENS)
        later = Turn(None, "5 6"), Turn("7 8 9", "10")
        changes = {}, {"temperature": 2.0}, {"later": later}
        return [
            acceptance(engine, [Prompt(text, **each) for text in texts], targets.NEW_TOKENS, greedy)
            for each in changes
        ]

    (cold, _), (hot, _), (whole, _) = isolated(run)
    assert hot < 1.3 < cold
    assert 1 < whole < cold  # The draft has learnt only the first answers.
