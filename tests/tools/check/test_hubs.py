"""Checkpoints that go by a hub's name."""

import os
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from tests.methods.eagle import published, sparse
from tests.support.isolated import isolated
from tests.support.line import LINE
from tests.tools.check.hub import COMMIT, Hub
from tests.tools.check.models import LLAMA_8B, draft_for
from tests.tools.check.running import check
from vllm_accel.checkpoint.hubs import Access
from vllm_accel.methods.reader import read

pytestmark = [
    pytest.mark.slow,
    pytest.mark.every_line,
    pytest.mark.skipif(LINE == "0.23", reason="it has 0.18's hub client"),
]
MI300X = ("--device", "mi300x")


def on_modelscope(root):
    """Only its download function is stood in for."""

    def snapshot_download(model_id, allow_patterns, **_):
        cache = root.with_name("modelscope")
        left_out = shutil.ignore_patterns("*.bin") if allow_patterns == ["*.json"] else None
        return str(shutil.copytree(root / model_id, cache, ignore=left_out, dirs_exist_ok=True))

    sys.modules["modelscope.hub.snapshot_download"] = SimpleNamespace(
        snapshot_download=snapshot_download
    )
    os.environ["VLLM_USE_MODELSCOPE"] = "true"
    return [read("org/pickled", Access(may_download=allowed)) for allowed in (False, True)]


def cases(root):
    hub = Hub(root)
    os.environ.update(HF_ENDPOINT=hub.url, HF_HOME=str(root.with_name("home")))
    for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN"):
        os.environ.pop(name, None)
    found = {"fits": check("org/target", "org/draft", *MI300X), "bytes": hub.bytes_sent}
    for draft in ("org/pickled", "org/absent", "gated/draft", "whole/draft"):
        found[draft] = check("org/target", draft, *MI300X)
    hub.stop()
    found["no network"] = check("org/other", "org/another", *MI300X)

    # As vLLM leaves them with --download-dir: the weights apart from the config.
    snapshot = root.with_name("downloads") / "models--org--draft" / "snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    (snapshot / "model.safetensors").symlink_to(root / "org/draft/model.safetensors")
    cached = [read("org/draft", Access(download_dir=d)) for d in (None, str(snapshot.parents[2]))]
    return found | {"cached": cached, "modelscope": on_modelscope(root)}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    root = tmp_path_factory.mktemp("hubs") / "hub"
    sparse.target(root / "org/target", LLAMA_8B)
    for name in ("org/draft", "gated/draft", "whole/draft"):
        sparse.draft(root / name, draft_for(LLAMA_8B))
    published.plain(pickled := root / "org/pickled", tensors={"d2t": torch.full([192], 1 << 20)})
    torch.save(load_file(pickled / "model.safetensors"), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    return isolated(cases, root, fresh=True)  # The hub's client reads its address as it loads.


def test_sixteen_gib_are_checked_from_their_headers(found):
    report = found["fits"]
    assert {finding["id"] for finding in report.findings} <= {"graphs-end", "sampling-suggested"}
    assert (report.memory["basis"], round(report.memory["weights_gib"])) == ("tensor headers", 16)
    assert found["bytes"] < 1 << 20


def test_the_map_is_read_from_a_pickle_on_the_hub(found):
    assert any("d2t points to token 1048767" in each for each in found["org/pickled"].problems)


@pytest.mark.parametrize(
    ("case", "causes"),
    [
        ("org/absent", ["org/absent is neither a folder nor a repository"]),
        ("gated/draft", ["gated/draft is gated"]),
        ("no network", ["org/other is not in the cache", "does not answer"]),
    ],
)
def test_what_cannot_be_reached_gets_one_line(found, case, causes):
    report = found[case]
    assert (report.status, "Traceback" in report.err) == (1, False)
    for problem, cause in zip(report.problems, causes, strict=True):
        assert cause in problem
        assert "\n" not in problem


def test_a_hub_that_sends_only_whole_files_is_not_made_to(found):
    report = found["whole/draft"]
    assert (report.problems, report.dialect) == ([], "SpecForge")
    assert "does not send a part of whole/draft/model.safetensors" in report.notes[0]


def test_without_a_network_the_cache_answers(found):
    config_alone, with_weights = found["cached"]
    assert "not been downloaded yet" in str(config_alone.uninspected)
    assert with_weights.vocabulary_map.highest == sparse.PRUNED


def test_modelscope_gives_weights_only_to_start_up(found):
    for_check, for_start_up = found["modelscope"]
    assert (for_check.dialect, for_check.tensors) == ("SpecForge", None)
    assert for_start_up.shape("d2t") == (192,)
