"""Ascend's chips, the names that people know them by, and which of them is here."""

import runpy
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from vllm_accel.startup.device import Device, family

TUTORIALS = (
    "https://github.com/vllm-project/vllm-ascend/tree/v0.23.0.post1/docs/source/tutorials/models"
)
DRIVER = Path("/dev/davinci_manager")

DEVICES = (
    Device("ascend", "310P", "310P", None, ("310p3", "300i", "300iduo"), TUTORIALS),
    Device("ascend", "A2", "910B", 64, ("910b1", "910b2", "910b3", "800a2"), TUTORIALS),
    Device("ascend", "A3", "910C", 64, ("800a3",), TUTORIALS),
    Device("ascend", "A5", "950", 96, ("950dt",), TUTORIALS),
)


def with_arch(arch: str) -> Device:
    return family("ascend", "Ascend", arch, DEVICES)


def detect() -> Device | None:
    return built_for() if DRIVER.exists() else None


def built_for() -> Device:
    """The chip that vllm-ascend was built for. It refuses to run on any other."""
    chip = ""
    package = find_spec("vllm_ascend")
    if package and package.origin:
        # Run as a file, because importing it would import vllm-ascend, and with it vLLM.
        with suppress(OSError):
            build = runpy.run_path(str(Path(package.origin).with_name("_build_info.py")))
            chip = build.get("__device_type__", "").lstrip("_")
    return with_arch(chip)
