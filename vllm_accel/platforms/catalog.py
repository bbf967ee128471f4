"""The cards that we know, and the names that people know them by."""

import difflib
import re
from dataclasses import dataclass

AMD_SPECIFICATIONS = "https://rocm.docs.amd.com/en/7.13.0-preview/reference/gpu-specs.html"
VLLM_ROCM = "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/platforms/rocm.py"
ASCEND_TUTORIALS = (
    "https://github.com/vllm-project/vllm-ascend/tree/v0.23.0.post1/docs/source/tutorials/models"
)


class UnknownDevice(ValueError):
    """No card in the catalog has that name."""


@dataclass(frozen=True)
class Device:
    vendor: str
    """`rocm`, `ascend` or `host`."""
    arch: str
    """AMD's LLVM target, or vllm-ascend's chip family. Empty if it could not be read."""
    name: str
    memory_gib: int | None = None
    """Of one device as vLLM sees it, which is half of an MI250 or an A3. None where it varies."""
    aliases: tuple[str, ...] = ()
    source: str = ""

    @property
    def known(self) -> bool:
        return self.vendor == "host" or any(self.arch == each.arch for each in DEVICES)


HOST = Device("host", "cpu", "the host's CPU")

# A name that several cards share, such as an architecture's, means the first of them.
DEVICES = (
    Device("rocm", "gfx90a", "MI210", 64, ("cdna2",), AMD_SPECIFICATIONS),
    Device("rocm", "gfx90a", "MI250", 64, ("mi250x",), AMD_SPECIFICATIONS),
    Device("rocm", "gfx942", "MI300X", 192, ("mi300", "cdna3"), AMD_SPECIFICATIONS),
    Device("rocm", "gfx942", "MI325X", 256, ("mi325",), AMD_SPECIFICATIONS),
    Device("rocm", "gfx950", "MI350X", 288, ("mi350", "cdna4"), AMD_SPECIFICATIONS),
    Device("rocm", "gfx950", "MI355X", 288, ("mi355",), AMD_SPECIFICATIONS),
    Device("rocm", "gfx1100", "RX 7900 XTX", 24, ("7900xtx", "rdna3"), AMD_SPECIFICATIONS),
    Device("rocm", "gfx1100", "W7900", 48, (), AMD_SPECIFICATIONS),
    Device("rocm", "gfx1151", "8060S", None, ("strixhalo", "rdna3.5"), VLLM_ROCM),
    Device("rocm", "gfx1201", "R9700", None, ("rdna4",), VLLM_ROCM),
    Device("rocm", "gfx1201", "RX 9070 XT", None, ("9070xt",), VLLM_ROCM),
    Device("ascend", "310P", "310P", None, ("310p3", "300i", "300iduo"), ASCEND_TUTORIALS),
    Device("ascend", "A2", "910B", 64, ("910b1", "910b2", "910b3", "800a2"), ASCEND_TUTORIALS),
    Device("ascend", "A3", "910C", 64, ("800a3",), ASCEND_TUTORIALS),
    Device("ascend", "A5", "950", 96, ("950dt",), ASCEND_TUTORIALS),
)


def find(name: str) -> Device:
    """The card for a name such as `mi300x`, `gfx942`, `910B` or `AMD Instinct MI300X`."""
    by_name = {
        _plain(each): device
        for device in reversed(DEVICES)
        for each in (device.name, device.arch, *device.aliases)
    }
    if device := by_name.get(_plain(name)):
        return device
    nearest = difflib.get_close_matches(_plain(name), by_name, n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    names = dict.fromkeys(_plain(each) for device in DEVICES for each in (device.name, device.arch))
    raise UnknownDevice(f"No known device is called {name!r}.{hint} Known: {', '.join(names)}.")


def with_arch(vendor: str, arch: str) -> Device:
    """A card of which only the architecture is known. It need not be in the catalog."""
    family = [device.name for device in DEVICES if (device.vendor, device.arch) == (vendor, arch)]
    name = f"{'AMD' if vendor == 'rocm' else 'Ascend'} {arch}".strip()
    return Device(
        vendor, arch, f"{name} ({', '.join(family)})" if family not in ([], [arch]) else name
    )


def _plain(name: str) -> str:
    """Without letter case, brand, separators, or ROCm's feature flags (`gfx942:sramecc+`)."""
    brands = r"amd|instinct|radeon|pro|huawei|ascend|atlas"
    return re.sub(rf"{brands}|[\s_-]|:.*", "", name.lower())
