"""Decides which platform, if any, the plugin claims."""

import os
import sys
from importlib.metadata import entry_points
from importlib.util import find_spec

from vllm_accel import settings

HOST = "vllm_accel.platforms.host.HostPlatform"


def platform_class_name() -> str | None:
    try:
        choice = settings.PLATFORM.value()
    except settings.SettingError:
        # vLLM swallows errors from detection, so confirm_platform raises this one. Until
        # then vLLM needs some platform, or it fails first with a message of its own.
        choice = "auto"
    if choice == "host" or (choice == "auto" and _nothing_else_is_here()):
        return HOST
    return None


def confirm_platform() -> None:
    """Raise what detection could not."""
    settings.PLATFORM.value()


def _nothing_else_is_here() -> bool:
    return not (_vendor_torch_installed() or _another_platform_claims())


def _vendor_torch_installed() -> bool:
    """A vendor's torch without its card is a fault to show, not to paper over."""
    import torch

    return torch.version.hip is not None or find_spec("torch_npu") is not None


def _another_platform_claims() -> bool:
    allowed = os.environ.get("VLLM_PLUGINS")
    detectors = list(sys.modules["vllm.platforms"].builtin_platform_plugins.values())
    detectors += [
        lambda entry=entry: entry.load()()
        for entry in entry_points(group="vllm.platform_plugins")
        if not entry.module.startswith("vllm_accel.")
        and (allowed is None or entry.name in allowed.split(","))
    ]
    for detect in detectors:
        try:
            if detect() is not None:
                return True
        except Exception:
            continue  # vLLM treats a failing detector as absent, and reports it itself.
    return False
