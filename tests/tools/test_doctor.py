import json
import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

from tests.simulated.ascend import on_ascend
from tests.simulated.rocm import on_rocm
from tests.support.isolated import isolated
from vllm_accel import releases
from vllm_accel.cli.main import main
from vllm_accel.platforms.catalog import find
from vllm_accel.tools.doctor import examine, installed, trial

# What each release's Dockerfile installs, spelt as the packages report it.
OFFICIAL_IMAGES = {
    "ascend-0.18": "vllm=0.18.0+empty vllm-ascend=0.18.0 torch=2.9.0+cpu CANN=8.5.1 "
    "torch-npu=2.9.0.post1+gitee7ba04 triton-ascend=3.2.0.dev20260322",
    "ascend-0.23": "vllm=0.23.0+empty vllm-ascend=0.23.0.post1 torch=2.10.0+cpu CANN=9.1.0 "
    "torch-npu=2.10.0.post4",  # the 310P image, which has no Triton
    "ascend-0.35": "vllm=0.35.0+empty vllm-ascend=0.35.0rc1 torch=2.13.0+cpu CANN=9.3.0 "
    "torch-npu=2.13.0.post1+dev20261216 triton-ascend=3.6.0+dev20261215",
    "rocm-0.18": "vllm=0.18.0+rocm700 torch=2.9.1+git8907517 ROCm=7.0.51831-a3e329ad8 "
    "amd-aiter=0.1.10.post2",
    "rocm-0.23": "vllm=0.23.0+rocm723 torch=2.10.0+git8514f05 ROCm=7.2.53211 "
    "amd-aiter=0.1.13.post1",
    "rocm-0.35": "vllm=0.35.0+rocm101 torch=2.13.0+rocm10.1.0 ROCm=10.1.0 amd-aiter=0.1.30.post2",
    "rocm-0.36": "vllm=0.36.0+rocm101 torch=2.14.0+rocm10.1.0 ROCm=10.1.0 amd-aiter=0.1.31.post1",
}


@pytest.fixture
def machine(monkeypatch):
    """Pretends that these versions and this card are here, and that vLLM loads."""

    def install(versions, card=None):
        found = dict(pair.split("=") for pair in versions.split())
        monkeypatch.setattr(examine, "installed_version", found.get)
        monkeypatch.setattr(examine, "detect", lambda: card and find(card))
        monkeypatch.setattr(trial, "run_trial", lambda: trial.Trial(None, []))
        return examine.examine()

    return install


@pytest.mark.parametrize("name", OFFICIAL_IMAGES)
def test_official_images_pass_with_or_without_their_card(machine, name):
    for card in ("910b" if "ascend" in name else "mi300x", None):
        report = machine(OFFICIAL_IMAGES[name], card)
        assert (report.pinned_set, report.problems, report.repair) == (name, [], None)


@pytest.mark.parametrize(
    ("card", "versions", "problem"),
    [
        ("910b", OFFICIAL_IMAGES["ascend-0.18"] + " torch=2.10.0", "torch is 2.10.0, but"),
        ("910b", OFFICIAL_IMAGES["ascend-0.18"] + " CANN=8.5.10", "CANN is 8.5.10, but"),
        ("910b", OFFICIAL_IMAGES["ascend-0.23"] + " vllm-ascend=0.35.0rc1", "vllm-ascend is 0.35"),
        ("910b", "vllm=0.35.0 torch=2.14.0", "vllm-ascend is not installed"),
        ("910b", "vllm=0.19.1 torch=2.10.0", "vllm-ascend is not installed"),
        ("910b", OFFICIAL_IMAGES["ascend-0.35"] + " vllm=0.36.0", "vllm is 0.36.0, but"),
        ("mi300x", "vllm=0.18.0 torch=2.10.0", "No ROCm build of torch"),
        ("mi300x", "", "vllm is not installed"),
    ],
)
def test_a_card_is_repaired_from_the_vendor_and_never_from_pypi(machine, card, versions, problem):
    report = machine(versions, card)
    assert any(problem in each for each in report.problems)
    assert releases.pinned_set(*report.pinned_set.split("-")).image in report.repair
    assert "pip install" not in report.repair


def test_the_host_is_repaired_with_pip(machine):
    assert machine("vllm=0.23.0 torch=2.14.0").repair == "pip install vllm==0.23.0 torch==2.11.0"


def test_a_release_between_the_lines_is_no_problem_and_is_noted_only_if_untested(machine):
    tested, untested = (
        machine(f"{OFFICIAL_IMAGES['rocm-0.23']} vllm={release}+rocm721", "mi355x")
        for release in ("0.19.1", "0.19.9")
    )
    assert tested.problems == untested.problems == tested.notes == []
    assert "0.19.9+rocm721 is untested" in untested.notes[0]


@pytest.mark.parametrize(("changed", "status"), [("", 0), (" vllm=0.23.1", 1), (" vllm=0.30.0", 1)])
def test_strict_fails_a_set_that_is_not_a_tested_one(machine, changed, status):
    machine(OFFICIAL_IMAGES["rocm-0.23"] + changed)
    assert (main(["doctor"]), main(["doctor", "--strict"])) == (0, status)


def test_a_local_suffix_and_a_stale_plugin_version_are_no_problem(machine):
    versions = " vllm=0.25.9+empty vllm-ascend=0.19.1rc2.dev1265"
    report = machine(OFFICIAL_IMAGES["ascend-0.23"] + versions, "910b")
    assert not report.problems
    assert "0.25.9+empty is untested" in report.notes[0]


def test_other_peoples_text_is_printed_as_text(machine, capsys):
    machine("vllm=0.35.0 torch=[/bold]:smile:")
    assert main(["doctor"]) == 1
    assert capsys.readouterr().out.count("[/bold]:smile:") == 2


def test_a_wrong_setting_is_a_problem(machine, monkeypatch):
    monkeypatch.setenv("VLLM_ACCEL_MODE", "maybe")
    assert "VLLM_ACCEL_MODE is 'maybe'" in machine("vllm=0.35.0 torch=2.14.0").problems[0]


@pytest.mark.parametrize(
    "text", ["arch=x\nversion=8.5.1\n", "\ufeffVersion = 8.5.1 \r\narch=x\r\n"]
)
def test_the_cann_version_is_read_from_its_install_record(tmp_path, monkeypatch, text):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    assert installed.installed_version("CANN") is None
    (tmp_path / "aarch64-linux").mkdir()
    (tmp_path / "aarch64-linux/ascend_toolkit_install.info").write_bytes(text.encode())
    assert installed.installed_version("CANN") == "8.5.1"


def run_doctor(prelude="", **env):
    program = f"{prelude}\nfrom vllm_accel.cli.main import main\nexit(main(['doctor', '--json']))"
    ended = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | env, capture_output=True, text=True
    )
    assert "Traceback" not in ended.stderr
    return ended.returncode, json.loads(ended.stdout)


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        ("raise ImportError('libamdhip64.so.7: no such file')", "libamdhip64.so.7: no such file"),
        ("import os; os.kill(os.getpid(), 11)", "Segmentation fault"),
    ],
)
def test_it_says_why_vllm_does_not_load(tmp_path, fault, why):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").write_text(fault)
    status, report = run_doctor(PYTHONPATH=str(tmp_path))
    assert status == 1
    assert why in report["problems"][-1]
    assert {patch["state"] for patch in report["patches"]} == {"waiting"}


def test_it_works_where_vllm_is_missing(tmp_path):
    """In an interpreter that sees only our own dependencies."""
    import packaging
    import vllm_accel.patches
    import wrapt

    (tmp_path / "vllm_accel").mkdir()
    for part in Path(vllm_accel.__file__).parent.iterdir():
        (tmp_path / "vllm_accel" / part.name).symlink_to(part)
    if not (tmp_path / "vllm_accel/patches").exists():
        (tmp_path / "vllm_accel/patches").symlink_to(vllm_accel.patches.__path__[0])
    for package in (packaging, wrapt):
        (tmp_path / package.__name__).symlink_to(package.__path__[0])
    program = "from vllm_accel.tools.doctor.examine import examine; print(examine())"
    ended = subprocess.run(
        [sys.executable, "-S", "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert "vllm is not installed" in ended.stdout, ended.stderr
    assert "pip install vllm==0.36.0" in ended.stdout


@pytest.mark.slow
@pytest.mark.every_line
def test_each_patch_is_applied_or_retired_on_this_line():
    status, report = run_doctor(VLLM_ACCEL_DRAFT_LOOKUP="on")
    line = releases.line_of(version("vllm"))
    assert (report["problems"], report["notes"]) == ([], [])
    assert (status, report["pinned_set"]) == (0, f"host-{line}")
    for patch, found in zip(trial.registry().patches, report["patches"], strict=True):
        if patch.module.startswith("vllm_ascend"):
            assert (found["state"], found["reason"]) == ("waiting", "vllm_ascend is not installed")
        else:
            needed = Version(version("vllm")) in patch.releases
            assert found["state"] == ("applied" if needed else "not needed"), found


@pytest.mark.slow
@pytest.mark.every_line
def test_an_amd_machine_raises_no_false_alarm(tmp_path):
    found = on_rocm(trial._load, str(tmp_path))
    assert (found.failure, found.problems, found.notes) == (None, [], [])


def with_chips(folder, *soc_versions):
    import torch_npu

    from vllm_accel.platforms.ascend import chips

    def load(soc_version):
        torch_npu.npu.get_soc_version = lambda: soc_version
        return trial._load(str(folder))

    chips.DRIVER = folder
    return [load(each) for each in soc_versions]


@pytest.mark.slow
@pytest.mark.every_line
def test_an_ascend_machine_is_at_fault_only_with_a_build_for_another_chip(tmp_path):
    on_an_a2, on_an_a3 = on_ascend(with_chips, tmp_path, 223, 251, chip="A2")
    assert (on_an_a2.failure, on_an_a2.problems, on_an_a2.notes) == (None, [], [])
    [problem] = on_an_a3.problems
    assert all(words in problem for words in ("another chip", "A3", "A2", "SOC_VERSION"))


def problems_after(folder, plant):
    """Return what the trial reports in a process in which `plant` has broken something."""

    def planted():
        plant()
        return trial._load(str(folder))

    return isolated(planted).problems


def without(pattern):
    class Without:
        def find_spec(self, name, *_):
            if re.fullmatch(pattern, name):
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    for name in [name for name in sys.modules if re.fullmatch(pattern, name)]:
        package, _, module = name.rpartition(".")
        vars(sys.modules[package]).pop(module, None)
        del sys.modules[name]
    sys.meta_path.insert(0, Without())


@pytest.mark.slow
@pytest.mark.parametrize("module", [r"vllm\.entrypoints\..*\.cli_args", r".*\.host\.worker"])
def test_a_parser_or_a_worker_that_does_not_import_is_a_problem(tmp_path, module):
    [problem] = problems_after(tmp_path, lambda: without(module))
    assert problem.startswith("A server cannot start without speculation")
    assert module.rpartition(".")[2] in problem


@pytest.mark.slow
def test_a_start_that_fails_only_with_a_draft_is_a_problem(tmp_path):
    def plant():
        from vllm.config import SpeculativeConfig

        SpeculativeConfig.create_draft_parallel_config = lambda *_, **__: int("planted")

    [problem] = problems_after(tmp_path, plant)
    assert problem.startswith("A small model does not start with a draft. vLLM refuses this")


@pytest.mark.slow
def test_a_fault_that_a_server_would_survive_is_a_problem(tmp_path):
    def plant():
        from vllm_accel.plan import planner

        planner.attention_backends = lambda *_: 1 / 0

    [problem] = problems_after(tmp_path, plant)
    assert problem.startswith("A part of vllm-accel has failed")
    assert "ZeroDivisionError" in problem
