"""Finds this machine's card without torch or vLLM, and without initialising it."""

import runpy
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from vllm_accel.platforms.catalog import Device, with_arch

ASCEND_DRIVER = Path("/dev/davinci_manager")
AMD_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")


def detect() -> Device | None:
    if ASCEND_DRIVER.exists():
        return ascend_device()
    return amd_device() or _amd_device_from_driver()


def ascend_device() -> Device:
    """The chip that vllm-ascend was built for. It refuses to run on any other."""
    chip = ""
    package = find_spec("vllm_ascend")
    if package and package.origin:
        # Run as a file, because importing it would import vllm-ascend, and with it vLLM.
        with suppress(OSError):
            build = runpy.run_path(str(Path(package.origin).with_name("_build_info.py")))
            chip = build.get("__device_type__", "").lstrip("_")
    return with_arch("ascend", chip)


def amd_device() -> Device | None:
    """The first card that amdsmi lists, which is the one that vLLM goes by."""
    try:
        import amdsmi

        amdsmi.amdsmi_init()
        try:
            first = amdsmi.amdsmi_get_processor_handles()[0]
            arch = amdsmi.amdsmi_get_gpu_asic_info(first).get("target_graphics_version", "")
        finally:
            amdsmi.amdsmi_shut_down()
    except Exception:  # No package, no library, no driver or no card: each fails in its own way.
        return None
    return with_arch("rocm", arch)


def _amd_device_from_driver() -> Device | None:
    """Finds a card whose ROCm install is missing or broken. Built-in graphics do not count."""
    for node in sorted(AMD_TOPOLOGY.glob("*/properties")):
        with suppress(OSError, KeyError, ValueError):
            properties = dict(line.split() for line in node.read_text().splitlines())
            major, rest = divmod(int(properties["gfx_target_version"]), 10_000)
            device = with_arch("rocm", f"gfx{major}{rest // 100:x}{rest % 100:x}")
            if device.known:
                return device
    return None
