"""The vendors' folders as one: the cards that we know, and the one that this process is on."""

import difflib
import importlib
import re
from typing import TYPE_CHECKING

from vllm_accel.plan.device import Device
from vllm_accel.platforms.ascend import chips as ascend
from vllm_accel.platforms.rocm import chips as rocm

if TYPE_CHECKING:
    from vllm_accel.plan.card import Card

# A name that several cards share, such as an architecture's, means the first of them.
DEVICES = (*rocm.DEVICES, *ascend.DEVICES)


class UnknownDevice(ValueError):
    """No card in the catalog has that name."""


def find(name: str) -> Device:
    """Find the card for a name such as `mi300x`, `gfx942`, `910B` or `AMD Instinct MI300X`."""
    by_name = {
        _plain(alias): device
        for device in reversed(DEVICES)
        for alias in (device.name, device.arch, *device.aliases)
    }
    if device := by_name.get(_plain(name)):
        return device
    nearest = difflib.get_close_matches(_plain(name), by_name, n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    names = dict.fromkeys(
        _plain(alias) for device in DEVICES for alias in (device.name, device.arch)
    )
    raise UnknownDevice(f"No known device is called {name!r}.{hint} Known: {', '.join(names)}.")


def detect() -> Device | None:
    """Find this machine's card without torch or vLLM, and without initialising it."""
    return ascend.detect() or rocm.detect()


def absent_card(device: Device) -> "Card":
    return importlib.import_module(f"{__package__}.{device.vendor}.card").absent(device)


def current_card() -> "Card":
    """Describe this process's card. Under another's platform it has no backends to choose from."""
    from vllm.platforms import current_platform

    from vllm_accel.plan import policy
    from vllm_accel.plan.card import Card
    from vllm_accel.platforms.ascend.card import AscendCard
    from vllm_accel.platforms.rocm.card import RocmCard

    if (run := policy.dry_run()) and run.absent:
        return run.absent
    if accel_card := getattr(type(current_platform), "accel_card", None):
        return accel_card()
    if current_platform.device_type == "npu":
        return AscendCard(ascend.built_for())
    if current_platform.is_rocm():
        return RocmCard(rocm.detect() or rocm.with_arch(""))
    return Card(Device("", "", current_platform.device_name, known=False))


def _plain(name: str) -> str:
    """Drop letter case, brand, separators, and ROCm's feature flags (`gfx942:sramecc+`)."""
    brands = r"amd|instinct|radeon|pro|huawei|ascend|atlas"
    return re.sub(rf"{brands}|[\s_-]|:.*", "", name.lower())
