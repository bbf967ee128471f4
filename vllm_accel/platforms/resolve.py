"""Decides which platform, if any, the plugin claims. Every vLLM process runs this."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from importlib.metadata import entry_points
from importlib.util import find_spec

from vllm_accel import guard, settings
from vllm_accel.compat.version import vllm_version
from vllm_accel.log import get_logger
from vllm_accel.platforms.ascend import chips

logger = get_logger(__name__)

PART = "its platform class"
CLASSES = {
    "ascend": "vllm_accel.platforms.ascend.platform.AscendPlatform",
    "rocm": "vllm_accel.platforms.rocm.platform.RocmPlatform",
    "host": "vllm_accel.platforms.host.platform.HostPlatform",
}


@functools.cache  # vLLM asks twice
def platform_class_name() -> str | None:
    """vLLM swallows errors from here, so a wrong setting counts as unset until confirm_platform."""
    choice = settings.PLATFORM.value_or_default()
    if choice == "off":
        return None
    vendor = choice if choice != "auto" and not _obstacle(choice) else _detected()
    if vendor == "ascend" and _vendor_plugin_claims():
        _stand_in_for_vllm_ascend()
        return None
    if vendor == "host":
        from vllm_accel.compat.attention import offer_to_flag
        from vllm_accel.platforms import own_backends

        offer_to_flag(own_backends.HOST | own_backends.TRITON)
    if vendor == "rocm":  # vLLM imports it next, and would stop on a fault in it.
        importlib.import_module(CLASSES[vendor].rpartition(".")[0])
    return CLASSES[vendor] if vendor else None


def confirm_platform() -> None:
    """Raise or log what detection could not."""
    from vllm.platforms import current_platform

    if PART in guard.failures:
        return
    choice, active = settings.PLATFORM.value(), type(current_platform)
    name = f"{active.__module__}.{active.__name__}"
    if choice in CLASSES and name != CLASSES[choice]:
        from vllm_accel.findings import refusal
        from vllm_accel.plan import policy

        cause = _obstacle(choice) or f"vLLM chose {name}."
        message = f"{settings.PLATFORM.name} is {choice}, but {cause}"
        policy.enforce([refusal("platform-unavailable", message)])
    elif choice == "auto" and current_platform.is_unspecified() and _npu_is_here():
        logger.warning("This looks like an Ascend machine, but %s", _obstacle("ascend"))
    elif choice == "auto" and name == "vllm_ascend.platform.NPUPlatform":
        logger.warning("vllm-accel could not extend this vllm-ascend, which runs unchanged.")


def _detected() -> str | None:
    builtin = _builtin_claims()
    if find_spec("vllm_ascend") and (_vendor_plugin_claims() or not builtin):
        vendor = "ascend"
    elif builtin == ["rocm"]:
        vendor = "rocm"
    elif builtin or _npu_is_here() or _torch_is_for_rocm():
        return None  # A vendor's torch without its card is a fault to show, not to paper over.
    else:
        vendor = "host"
    return None if _obstacle(vendor) else vendor


def _obstacle(vendor: str) -> str | None:
    """Say why we cannot be that platform, and the way out."""
    if vendor == "ascend" and not find_spec("vllm_ascend"):
        return f"vllm-ascend is not installed. {_how_to_install_vllm_ascend()}"
    if vendor == "rocm" and "rocm" not in _builtin_claims():
        return "vLLM finds no AMD GPU. To see what is installed, run vllm-accel doctor."
    if rivals := [name for name in _plugin_claims() if (name, vendor) != ("ascend", "ascend")]:
        return (
            f"the platform plugin {rivals[0]} claims this machine, and vLLM allows only one. "
            "To leave it out, set VLLM_PLUGINS=accel, and add any others that you need."
        )
    return None


def _how_to_install_vllm_ascend() -> str:
    from vllm_accel import releases

    pinned = releases.pinned_set("ascend", vllm_version())
    return (
        f"Install it with pip install vllm-ascend=={pinned.pins['vllm-ascend'][0]}, "
        f"or use the image {pinned.image}. To check the rest, run vllm-accel doctor."
    )


def _stand_in_for_vllm_ascend() -> None:
    """vLLM allows one platform plugin, so ours goes under the name that vllm-ascend returns."""
    import vllm_ascend.platform

    from vllm_accel.platforms.ascend.platform import AscendPlatform

    vllm_ascend.platform.NPUPlatform = AscendPlatform


def _vendor_plugin_claims() -> bool:
    return find_spec("vllm_ascend") is not None and "ascend" in _plugin_claims()


def _npu_is_here() -> bool:
    return find_spec("torch_npu") is not None or chips.DRIVER.exists()


def _torch_is_for_rocm() -> bool:
    import torch

    return torch.version.hip is not None


@functools.cache
def _builtin_claims() -> list[str]:
    detectors = sys.modules["vllm.platforms"].builtin_platform_plugins
    return [name for name, detector in detectors.items() if _claims(detector)]


@functools.cache
def _plugin_claims() -> list[str]:
    allowed = os.environ.get("VLLM_PLUGINS")
    return [
        entry.name
        for entry in entry_points(group="vllm.platform_plugins")
        if not entry.module.startswith("vllm_accel.")
        and (allowed is None or entry.name in allowed.split(","))
        and _claims(lambda entry=entry: entry.load()())  # type: ignore[misc]
    ]


def _claims(detector: Callable[[], str | None]) -> bool:
    try:
        return detector() is not None
    except Exception:
        return False  # vLLM treats a failing detector as absent, and reports it itself.
