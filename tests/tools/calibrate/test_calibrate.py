"""`vllm-accel calibrate`, from the command line to the corrected draft."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.plan import made_up
from tests.support import drafts, engines, targets
from tests.support.isolated import isolated
from tests.tools.support import IDS, SMOL, TRUE_LAYERS, relabelled
from vllm_accel.checkpoint.sources import Folder
from vllm_accel.cli.main import main
from vllm_accel.tools import processes
from vllm_accel.tools.calibrate import corrected
from vllm_accel.tools.calibrate.search import ScoredLayers
from vllm_accel.tools.calibrate.session import Calibration
from vllm_accel.tools.workload import BUILT_IN


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.slow
def test_smollm2s_draft_comes_back_from_no_ids_to_its_true_layers(tmp_path):
    """On a third of the built-in prompts. benchmarks/tuning has the full run, and shifted ids."""
    draft, output = relabelled(tmp_path / "draft", None), tmp_path / "new" / "draft"
    before = contents(draft)
    (tmp_path / "prompts.txt").write_text("\n".join(each.text for each in BUILT_IN[:8]))
    command = [Path(sys.executable).with_name("vllm-accel"), "calibrate", SMOL, "--draft", draft]
    command += ["--prompts", tmp_path / "prompts.txt", "--output", output, "--json"]
    found = json.loads(subprocess.check_output(command))
    assert found["aux_layers"] == TRUE_LAYERS
    [default] = [each for each in found["candidates"] if each["origin"] == "default"]
    assert (default["aux_layers"], default["tied_with_best"]) == ([2, 15, 27], False)
    assert contents(draft) == before
    assert json.loads((output / "config.json").read_text())[IDS] == TRUE_LAYERS
    assert contents(output)["model.safetensors"] == before["model.safetensors"]


def correct(draft, ids, output):
    from vllm_accel.methods.reader import read

    target = made_up.model(hidden_size=targets.WIDTH, vocab_size=targets.VOCABULARY)
    config = corrected.config(read(str(draft)), ids, target)
    corrected.write(Folder.at(str(draft), draft), config, output)


def first_steps_on_stock(target, draft):
    """The tokens that the first few steps give, with none of our patches."""
    from vllm_accel.tools.engines import complete

    llm = engines.start(target, draft.speculative_config(), enforce_eager=True)
    [answer] = complete(llm.llm_engine, target.prompts[:1], targets.NEW_TOKENS)
    return answer.tokens, answer.steps


@pytest.mark.slow
def test_stock_vllm_reads_the_corrected_draft(tmp_path):
    """Four nested ids that mean outputs, and a head that the config wrongly calls tied."""
    from tests.support.eagle3 import Eagle3

    target, ids = targets.tiny("llama"), (1, 3, 4, 7)
    nested = {IDS: None, "eagle_config": {IDS: [each - 1 for each in ids]}}
    original = drafts.draft(tmp_path / "a", target, ids=ids, tie_word_embeddings=True, **nested)
    isolated(correct, original.path, ids, tmp_path / "b")

    stock = {"VLLM_ACCEL_DISABLE_PATCHES": "all"}
    found = isolated(first_steps_on_stock, target, drafts.Draft(tmp_path / "b", ids), env=stock)
    reference = Eagle3.load(original.path, target)
    steps = reference.speculate(target.tokens(0), target.states(0, ids), len(target.prompts[0]), 3)
    assert found == (target.answers[0], len(list(steps)))
    assert found[1] < targets.NEW_TOKENS / 2


@pytest.fixture
def command(tmp_path, monkeypatch):
    """With a measurement in which the true layers tie with a neighbour, and no engine."""
    draft = relabelled(tmp_path / "draft", [4, 17, 27])

    def calibrate(*_, **__):
        ranked = [
            ScoredLayers((5, 18, 28), "declared + 1", 3.0, command.acceptance, 0.031, True),
            ScoredLayers((4, 18, 28), "search", 3.001, 0.49, 0.03, True),
            ScoredLayers((4, 17, 27), "declared", float("inf"), 0.0, 0.0, False),
        ]
        source = Folder.at(str(draft), draft)
        return Calibration(
            ranked[0], ranked, (4, 17, 27), False, 24, 1500, source, {IDS: [5, 18, 28]}
        )

    def command(*flags):
        return main(["calibrate", SMOL, "--draft", str(draft), *map(str, flags)])

    command.acceptance = 0.477
    monkeypatch.setattr(processes, "call", calibrate)
    return command


def test_it_prints_the_uncertainty_and_the_way_on(command, capfd):
    assert command() == 0
    out = capfd.readouterr().out
    assert "47.7% +/- 3.1%" in out
    assert "The data cannot tell 5,18,28 from 4,18,28." in out
    assert "but a server now gives it 4,17,27.\nServe it with VLLM_ACCEL_AUX_LAYERS=5,18,28" in out


def test_its_json_is_strict(command, capfd):
    assert command("--json") == 0
    found = json.loads(capfd.readouterr().out, parse_constant=pytest.fail)
    assert found["aux_layers"] == TRUE_LAYERS


def test_a_draft_that_no_layers_suit_is_a_problem_and_is_not_copied(command, capfd, tmp_path):
    command.acceptance = 0.01
    assert command("--output", tmp_path / "new") == 1
    assert "probably made for another model" in capfd.readouterr().err
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("draft", "never changed"),
        ("draft/inner", "never changed"),
        ("link", "never changed"),
        (".", "exists"),
        ("file", "exists"),
        ("file/below", "no folder that you can write to"),
    ],
)
def test_nothing_is_ever_written_over(command, capfd, tmp_path, output, cause):
    (tmp_path / "link").symlink_to(tmp_path / "draft")
    (tmp_path / "file").write_text("mine")
    assert command("--output", tmp_path / output) == 2
    assert cause in capfd.readouterr().err


def test_a_folder_that_exists_is_filled_and_not_replaced(command, tmp_path, monkeypatch):
    """It may be a mounted volume, which cannot be renamed over, or the shell's own."""
    (volume := tmp_path / "volume").mkdir()
    (volume / "lost+found").mkdir()
    monkeypatch.chdir(volume)
    before = volume.stat().st_ino
    assert command("--output", ".") == 0
    assert volume.stat().st_ino == before
    found = {each.name for each in Path().iterdir()}
    assert found == {"lost+found", *(each.name for each in (tmp_path / "draft").iterdir())}


def test_a_failed_copy_leaves_nothing(command, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(corrected.shutil, "copyfile", full_disk)
    assert command("--output", tmp_path / "new") == 1
    assert not list((tmp_path / "new").iterdir())


def test_a_missing_prompt_file_is_wrong_usage(command, capfd, tmp_path):
    assert command("--prompts", tmp_path / "none") == 2
    assert "No such file" in capfd.readouterr().err
