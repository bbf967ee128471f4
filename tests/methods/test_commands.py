"""`calibrate` on block drafts, and `tune` on several methods, in the real engine."""

import json
import shutil
from contextlib import redirect_stdout
from io import StringIO

import pytest

from tests.methods.pairs import LENGTH, pair
from tests.support.engines import inspect_models_in_process
from tests.support.isolated import isolated
from tests.tools.support import tiny_flags
from tests.tools.tune.test_tune import forked
from vllm_accel.cli.main import main
from vllm_accel.methods.block import config as block
from vllm_accel.tools import processes

pytestmark = pytest.mark.slow


def prompts_of(tiny, folder):
    """Spelt in several ways, since a repeated line counts once."""
    lines = [(" " * n).join(map(str, p)) for n in (1, 2, 3) for p in tiny.reference["prompts"]]
    (folder / "prompts").write_text("\n".join(lines))
    return ["--prompts", str(folder / "prompts"), "--json", *tiny_flags(folder / "tokenizer")]


def calibrated(command):
    from vllm_accel.tools.calibrate import session

    inspect_models_in_process()
    processes.call = lambda function, *args, callback, **_: function(*args, callback)
    session.ANSWER_LEN = 12  # These drafts have learnt no more.
    with redirect_stdout(StringIO()) as out:
        status = main(command)
    return status, json.loads(out.getvalue()[out.getvalue().index('{\n  "aux_layers"') :])


@pytest.mark.parametrize(
    ("name", "declared", "ids", "layout"),
    [
        ("dspark", (0, 4), [0, 4], "anchor-first"),
        pytest.param(
            "dflash, distilled", (5, 1, 7), [6, 2, 8], "fill-in", marks=pytest.mark.survey
        ),
    ],
)
def test_calibrate_finds_a_block_drafts_layers_and_layout(tmp_path, name, declared, ids, layout):
    tiny, first = pair(name), layout == "anchor-first"
    draft = shutil.copytree(tiny.draft, tmp_path / "draft")
    saved = json.loads((draft / "config.json").read_text())
    (draft / "config.json").write_text(json.dumps(block.naming(saved, declared, not first)))
    command = ["calibrate", str(tiny.path), "--draft", str(draft), *prompts_of(tiny, tmp_path)]
    status, found = isolated(calibrated, [*command, "--output", str(tmp_path / "right")])
    assert (status, found["aux_layers"], found["layout"]) == (0, ids, layout), found["candidates"]
    # The share that the plain-torch draft gets right, on the same answers.
    texts = map(list.__add__, tiny.reference["prompts"], tiny.reference["answers"])
    proposals = tiny.reference["proposals"]["normed"]
    right = [
        proposals[str(text[:known])][:1] == [text[known]]
        for text in texts
        for known in range(1, len(text))
        if str(text[:known]) in proposals
    ]
    [true] = (each for each in found["candidates"] if each["aux_layers"] == ids)
    assert true["acceptance"] == pytest.approx(sum(right) / len(right))
    written = json.loads((tmp_path / "right/config.json").read_text())
    method = name.partition(",")[0]
    assert (list(block.layer_ids(written)), block.anchor_first(written, method)) == (ids, first)


@pytest.mark.survey
def test_tune_ranks_a_head_a_draft_and_ngram(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(processes, "call", forked)
    monkeypatch.setenv("VLLM_ACCEL_TUNING_DIR", str(tmp_path / "results"))
    monkeypatch.setenv("VLLM_ACCEL_ATTENTION_BACKEND", "HOST_MLA")
    monkeypatch.setenv("VLLM_ACCEL_DRAFT_ATTENTION_BACKEND", "")
    monkeypatch.setenv("VLLM_ACCEL_DRAFT_LOOKUP", "off")
    tiny, small, unfit = pair("mtp"), str(pair("draft_model").draft), str(pair("dflash").draft)
    sizes = "--concurrency", "1", "--input-len", "16", "--draft-lengths", str(LENGTH)
    command = ["tune", str(tiny.path), "--draft", small, "--draft", unfit, *sizes]
    assert main([*command, *prompts_of(tiny, tmp_path), "--max-model-len", "56"]) == 0
    out = capsys.readouterr().out
    found = json.loads(out[out.rindex('{\n  "best"') :])
    ranking = {each["method"]: each for each in found["ranking"]}
    assert ranking.keys() == {"mtp", "ngram", "draft_model"}
    assert ranking["draft_model"]["draft"] == small
    assert ranking["mtp"]["acceptance_length"] > ranking["ngram"]["acceptance_length"]
    assert [each["method"] for each in found["trials"]].count(None) == 1
    [left_out] = found["unfit"]
    assert "but the target has 3 layers" in left_out["why"]
    assert len(list((tmp_path / "results").glob("*.json"))) == 3
