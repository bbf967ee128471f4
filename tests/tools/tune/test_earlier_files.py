"""Files that earlier versions of `vllm-accel tune` wrote must open for ever. Never edit them.

stored/first is from commit 509ceaa, second from 7ab481f and third from e757156. Each version's own
`tune` wrote them, for vLLM 0.35 on the simulated gfx942, with a model of a card for the timings.
"""

import json
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.simulated import cases
from tests.simulated.cases import Case
from tests.simulated.rocm import on_rocm
from tests.support.engines import inspect_models_in_process
from tests.support.isolated import isolated
from tests.support.line import LINE
from vllm_accel.plan import planner, tuned_results
from vllm_accel.plan.plan import Plan
from vllm_accel.plan.tuned_results import Key

STORED = Path(__file__).with_name("stored")
RESULTS = sorted(STORED.glob("*/*.json"))
ENGINES = {
    "bdbbcc21f38e84be.json": Case(),
    "52cabdcd5bd48efa.json": Case("mla", "mla", args={"kv_cache_dtype": "fp8"}),
    "3b277ddc197704ee.json": Case(
        draft=None, speculative={"method": "ngram", "prompt_lookup_max": 4}
    ),
}
# Each line has its own AITER variables, and so its own file names for the first two engines.
FILE_NAMES = {
    "0.35": list(ENGINES)[:2],
    "0.23": ["5868462c8b9fa047.json", "a2e2dffd13367ad9.json"],
    "0.18": ["171120ba42c38519.json", "0efd2928edc60b26.json"],
}


@pytest.mark.parametrize("file", RESULTS, ids=lambda file: f"{file.parent.name}/{file.name}")
def test_a_result_opens_whole(file):
    stored = json.loads(file.read_text())
    versions = {name: v for name, v in stored["key"]["versions"].items() if name != "vllm-accel"}
    result = tuned_results.load(file.parent, Key(stored["key"]["setup"], versions))
    assert json.loads(result.to_json()).items() >= stored.items()


def test_a_strictly_checked_result_gives_its_backends_too():
    result = tuned_results.read(RESULTS[-1])
    plan = planner.tuning(Plan(tokens=3), SimpleNamespace(measured=result, other_results=None))
    assert (plan.winner.backend, plan.findings, result.conclusion) == ("ROCM_AITER_FA", (), "")


@pytest.mark.parametrize("file", RESULTS[:-1], ids=lambda file: f"{file.parent.name}/{file.name}")
def test_it_gives_its_break_evens_but_not_the_backends_that_it_checked_leniently(file):
    result, [*_, winner] = tuned_results.read(file), json.loads(file.read_text())["winners"]
    assert winner["backend"]
    plan = planner.tuning(Plan(tokens=3), SimpleNamespace(measured=result, other_results=None))
    assert (plan.winner.backend, plan.winner.draft_backend) == (None, None)
    assert plan.winner.break_even_at(8) == dict(winner["break_even"])[8]
    assert [finding.id for finding in plan.findings] == ["tuning-unchecked"]


def keys_of_the_engines():
    from vllm_accel.compat.configs import Setup
    from vllm_accel.plan import tuned
    from vllm_accel.platforms.catalog import current_card

    inspect_models_in_process()
    with tempfile.TemporaryDirectory() as folder, cases.as_a_new_process({}):
        configs = {name: cases.engine_config(case, Path(folder)) for name, case in ENGINES.items()}
        return {
            name: tuned.key(Setup.from_config(c), current_card()) for name, c in configs.items()
        }


@pytest.mark.slow
@pytest.mark.every_line
def test_todays_key_finds_each_result():
    keys = on_rocm(keys_of_the_engines)
    if LINE in FILE_NAMES:
        assert [key.file_name for key in keys.values()][:2] == FILE_NAMES[LINE]
    assert len(RESULTS) == 5
    for file in RESULTS:
        stored, key = tuned_results.read(file), keys[file.name]
        on_that_line = replace(key, setup=key.setup | {"aiter": stored.key.setup["aiter"]})
        assert tuned_results.read(file.with_name(on_that_line.file_name)) == stored


def tiles_of_a_dense_layer():
    import triton

    from vllm_accel.kernels.verify.launch import Gpu
    from vllm_accel.kernels.verify.problems import Shape
    from vllm_accel.platforms.attention import stored_tiles

    triton.__version__ = "3.8.0"
    card = stored_tiles.load(STORED / "second", Gpu("gfx942", 304), Shape(64, 8, 128))
    return list(map(asdict, card.tuned))


def test_tiles_are_found_and_open_whole():
    [file] = STORED.glob("*/tiles/*.json")
    assert isolated(tiles_of_a_dense_layer) == json.loads(file.read_text())["tiles"]
