"""Which platform the plugin claims, by vLLM's real resolver."""

import logging
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from tests.simulated.rocm import install, on_rocm
from vllm_accel.platforms.resolve import CLASSES

pytestmark = pytest.mark.slow

PLATFORM = "VLLM_ACCEL_PLATFORM"
NOTHING = "vllm.platforms.interface.UnspecifiedPlatform"
RIVAL = """
def register():
    return "rival.RivalPlatform"

def __getattr__(name):
    from vllm.platforms import interface
    members = {"_enum": interface.PlatformEnum.OOT, "__module__": "rival"}
    return type(name, (interface.Platform,), members)
"""


def start(present):
    """Resolve the platform and load the plugins on a machine that has those things."""
    import torch

    from vllm_accel.findings import Refused
    from vllm_accel.platforms.ascend import chips
    from vllm_accel.settings import SettingError

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if "rival" in present:
            points = "[vllm.platform_plugins]\nrival = rival:register\n"
            install(folder, "rival", "1", {"rival.py": RIVAL}, points)
        if "torch_npu" in present:
            install(folder, "torch-npu", "2", {"torch_npu.py": ""})
        if "NPU" in present:
            chips.DRIVER = folder
        if "ROCm's torch" in present:
            torch.version.hip = "7.2"
        from vllm import platforms, plugins

        if "CUDA" in present:
            platforms.builtin_platform_plugins["cuda"] = lambda: NOTHING
        active, error = type(platforms.current_platform), None
        logger = logging.getLogger("vllm.vllm_accel.platforms.resolve")
        with mock.patch.object(logger, "warning") as warning:
            try:
                plugins.load_general_plugins()
            except (SettingError, Refused) as raised:
                error = str(raised)
    return {
        "platform": f"{active.__module__}.{active.__name__}",
        "error": error,
        "warnings": [call.args[0] % call.args[1:] for call in warning.call_args_list],
        "patches": "vllm_accel.patching.registry" in sys.modules,
        "device initialised": torch.cuda.is_initialized(),
        "modules": [name for name in sys.modules if name.startswith("vllm_accel.")],
    }


def machine(*present, arch="", **env):
    return on_rocm(start, present, arch=arch, env=env)


@pytest.mark.every_line
def test_the_host_takes_over_a_bare_machine():
    found = machine()
    assert (found["platform"], found["error"]) == (CLASSES["host"], None)
    assert not found["device initialised"]


@pytest.mark.parametrize("present", ["torch_npu", "NPU"])
def test_an_npu_without_vllm_ascend_gets_the_install_command(present):
    found = machine(present)
    assert (found["platform"], found["error"]) == (NOTHING, None)
    (warning,) = found["warnings"]
    assert "pip install vllm-ascend==" in warning


def test_a_lost_amd_card_is_not_hidden():
    found = machine("ROCm's torch")
    assert (found["platform"], found["error"]) == (NOTHING, None)


def test_on_cuda_only_the_patches_load():
    found = machine("CUDA")
    assert (found["platform"], found["error"], found["warnings"]) == (NOTHING, None, [])
    assert found["patches"]
    assert not found["device initialised"]
    heavy = ("vllm_accel.selection", "vllm_accel.platforms.host", "vllm_accel.kernels")
    assert not [name for name in found["modules"] if name.startswith(heavy)]


@pytest.mark.every_line
@pytest.mark.parametrize("arch", ["", "gfx942"])
def test_another_vendors_plugin_keeps_its_place(arch):
    found = machine("rival", arch=arch)
    assert (found["platform"], found["error"]) == ("rival.RivalPlatform", None)
    assert found["patches"]


def test_a_plugin_that_vllm_plugins_leaves_out_is_no_rival():
    assert machine("rival", VLLM_PLUGINS="accel")["platform"] == CLASSES["host"]


def test_the_variable_overrides_the_choice():
    found = machine("torch_npu", **{PLATFORM: " HOST "})
    assert (found["platform"], found["error"]) == (CLASSES["host"], None)


@pytest.mark.parametrize(
    ("variable", "patches"), [(PLATFORM, True), ("VLLM_ACCEL_MODE", False)], ids=str
)
def test_off(variable, patches):
    found = machine(**{variable: "off"})
    assert (found["platform"], found["error"], found["patches"]) == (NOTHING, None, patches)


@pytest.mark.parametrize(
    ("value", "present", "way_out"),
    [
        ("cuda", (), "auto, ascend, rocm, host, off"),
        ("rocm", (), "finds no AMD GPU"),
        ("ascend", (), "pip install vllm-ascend=="),
        ("host", ("rival",), "VLLM_PLUGINS=accel"),
    ],
)
def test_a_choice_that_cannot_be_met_stops_start_up(value, present, way_out):
    assert way_out in machine(*present, **{PLATFORM: value})["error"]
