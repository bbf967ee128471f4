"""AMD's cards, the names that people know them by, and which of them is here."""

from contextlib import suppress
from pathlib import Path

from vllm_accel.plan.device import Device, family

SPECIFICATIONS = "https://rocm.docs.amd.com/en/7.13.0-preview/reference/gpu-specs.html"
VLLM_ROCM = "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/platforms/rocm.py"
TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")

DEVICES = (
    Device("rocm", "gfx90a", "MI210", 64, ("cdna2",), SPECIFICATIONS),
    Device("rocm", "gfx90a", "MI250", 64, ("mi250x",), SPECIFICATIONS),
    Device("rocm", "gfx942", "MI300X", 192, ("mi300", "cdna3"), SPECIFICATIONS),
    Device("rocm", "gfx942", "MI325X", 256, ("mi325",), SPECIFICATIONS),
    Device("rocm", "gfx950", "MI350X", 288, ("mi350", "cdna4"), SPECIFICATIONS),
    Device("rocm", "gfx950", "MI355X", 288, ("mi355",), SPECIFICATIONS),
    Device("rocm", "gfx1100", "RX 7900 XTX", 24, ("7900xtx", "rdna3"), SPECIFICATIONS),
    Device("rocm", "gfx1100", "W7900", 48, (), SPECIFICATIONS),
    Device("rocm", "gfx1151", "8060S", None, ("strixhalo", "rdna3.5"), VLLM_ROCM),
    Device("rocm", "gfx1201", "R9700", None, ("rdna4",), VLLM_ROCM),
    Device("rocm", "gfx1201", "RX 9070 XT", None, ("9070xt",), VLLM_ROCM),
)


def with_arch(arch: str) -> Device:
    return family("rocm", "AMD", arch, DEVICES)


def detect() -> Device | None:
    return listed_by_amdsmi() or _listed_by_the_driver()


def listed_by_amdsmi() -> Device | None:
    """Ask amdsmi for the first card, which is the one that vLLM goes by."""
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
    return with_arch(arch)


def _listed_by_the_driver() -> Device | None:
    """Find a card whose ROCm install is missing or broken. Built-in graphics do not count."""
    for node in sorted(TOPOLOGY.glob("*/properties")):
        with suppress(OSError, KeyError, ValueError):
            properties = dict(line.split() for line in node.read_text().splitlines())
            major, rest = divmod(int(properties["gfx_target_version"]), 10_000)
            device = with_arch(f"gfx{major}{rest // 100:x}{rest % 100:x}")
            if device.known:
                return device
    return None
