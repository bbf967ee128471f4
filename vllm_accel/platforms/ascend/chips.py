"""Ascend's chips, the names that people know them by, and which of them is here."""

import runpy
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from vllm_accel.plan.device import Device, family

TUTORIALS = (
    "https://github.com/vllm-project/vllm-ascend/tree/v0.23.0.post1/docs/source/tutorials/models"
)
HARDWARE = (
    "https://github.com/vllm-project/vllm-ascend/blob/v0.35.0rc1/vllm_ascend/device/hardware.py"
)
DRIVER = Path("/dev/davinci_manager")

_310P = ("310p1", "310p3", "310p5", "310p7", *(f"310p3vir0{n}" for n in (1, 2, 4, 8)))
_910B = ("910b1", "910b2", "910b2c", "910b3")
_910C = tuple(f"910_93{n}" for n in (62, 63, 72, 81, 82, 91, 92))
DEVICES = (
    Device("ascend", "310P", "310P", None, (*_310P, "300i", "300iduo"), TUTORIALS),
    Device("ascend", "A2", "910B", 64, (*_910B, "800a2"), TUTORIALS),
    Device("ascend", "A2", "910B4", 32, (), TUTORIALS),
    Device("ascend", "A2", "910B4-1", None, (), HARDWARE),
    Device("ascend", "A3", "910C", 64, (*_910C, "800a3"), TUTORIALS),
    Device("ascend", "A5", "950", 96, ("950dt",), TUTORIALS),
    Device("ascend", "A6", "960", None, (), HARDWARE),
)


def with_arch(arch: str) -> Device:
    return family("ascend", "Ascend", arch, DEVICES)


def detect() -> Device | None:
    return built_for() if DRIVER.exists() else None


def built_for() -> Device:
    """Read which chip vllm-ascend was built for. It refuses to run on any other."""
    chip = ""
    package = find_spec("vllm_ascend")
    if package and package.origin:
        # Run as a file, because importing it would import vllm-ascend, and with it vLLM.
        with suppress(OSError):
            build = runpy.run_path(str(Path(package.origin).with_name("_build_info.py")))
            chip = build.get("__device_type__", "").lstrip("_")
    return with_arch(chip)
