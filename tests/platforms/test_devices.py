import sys
from pathlib import Path

import pytest

from vllm_accel.platforms import catalog
from vllm_accel.platforms.ascend import chips as ascend
from vllm_accel.platforms.ascend.card import AscendCard
from vllm_accel.platforms.rocm import chips as rocm


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        ("mi300x", "gfx942"),
        (" AMD Instinct MI325X ", "gfx942"),
        ("GFX942:sramecc+:xnack-", "gfx942"),
        ("MI250X", "gfx90a"),
        ("mi-355x", "gfx950"),
        ("Radeon RX 7900 XTX", "gfx1100"),
        ("Strix Halo", "gfx1151"),
        ("RDNA4", "gfx1201"),
        ("910b", "A2"),
        ("Ascend910B3", "A2"),
        ("a3", "A3"),
        ("A5", "A5"),
        ("Atlas 300I Duo", "310P"),
    ],
)
def test_a_card_is_found_as_people_name_it(name, arch):
    assert catalog.find(name).arch == arch


def test_every_card_has_a_source_and_answers_to_its_own_name():
    for device in catalog.DEVICES:
        assert device.source.startswith("https://")
        assert catalog.find(device.name) is device


def test_an_architecture_means_its_smallest_card():
    assert catalog.find("gfx942").memory_gib == 192


def test_an_unknown_name_gets_the_nearest_and_the_list():
    with pytest.raises(catalog.UnknownDevice, match=r"Did you mean mi300x\? Known: .*910b"):
        catalog.find("mi300xx")


@pytest.fixture
def bare_machine(monkeypatch, tmp_path):
    monkeypatch.setattr(ascend, "DRIVER", tmp_path / "davinci_manager")
    monkeypatch.setattr(rocm, "TOPOLOGY", tmp_path / "nodes")
    monkeypatch.setitem(sys.modules, "amdsmi", None)
    return tmp_path


@pytest.mark.parametrize(
    ("target", "arch"), [(90010, "gfx90a"), (90402, "gfx942"), (120001, "gfx1201"), (100306, None)]
)
def test_an_amd_card_is_seen_without_rocm(bare_machine, target, arch):
    for node, version in enumerate([0, target]):  # The first node is the CPU.
        folder = rocm.TOPOLOGY / str(node)
        folder.mkdir(parents=True)
        (folder / "properties").write_text(f"simd_count 4\ngfx_target_version {version}\n")
    assert getattr(catalog.detect(), "arch", None) == arch


def test_an_amd_card_is_read_from_amdsmi(bare_machine, monkeypatch):
    assert catalog.detect() is None
    monkeypatch.delitem(sys.modules, "amdsmi")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "simulated" / "amd")
    monkeypatch.setenv("SIMULATED_ROCM_ARCH", "gfx950")
    assert catalog.detect().name == "AMD gfx950 (MI350X, MI355X)"


def test_an_npu_is_read_from_vllm_ascend_without_importing_it(bare_machine, monkeypatch):
    ascend.DRIVER.touch()
    assert (catalog.detect().vendor, catalog.detect().arch) == ("ascend", "")
    package = bare_machine / "vllm_ascend"
    package.mkdir()
    (package / "__init__.py").write_text("raise ImportError")
    (package / "_build_info.py").write_text("__device_type__ = '_310P'")
    monkeypatch.syspath_prepend(bare_machine)
    assert catalog.detect().name == "Ascend 310P"


def test_a_910b4_has_half_the_memory_and_the_same_stored_results():
    assert [catalog.find(name).memory_gib for name in ("Ascend910B4", "910b")] == [32, 64]
    names = [AscendCard(ascend.with_arch(arch)).tuning_name() for arch in ("A2", "A3", "310P", "")]
    assert names == ["Ascend A2 (910B)", "Ascend A3 (910C)", "Ascend 310P", "Ascend"]
