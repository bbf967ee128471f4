"""Finds the installed version of each component, without importing any of them."""

import os
import re
import runpy
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

DEFAULT_CANN_HOME = "/usr/local/Ascend/ascend-toolkit/latest"


def installed_version(name: str) -> str | None:
    if name == "CANN":
        return _cann_version()
    if name == "ROCm":
        return _rocm_version()
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _cann_version() -> str | None:
    home = Path(os.environ.get("ASCEND_HOME_PATH") or DEFAULT_CANN_HOME)
    for file in sorted(home.glob("*-linux/ascend_toolkit_install.info")):
        with suppress(OSError):
            record = file.read_text("utf-8-sig", errors="replace")
            if version := re.search(r"(?im)^\s*version\s*=\s*(\S+)", record):
                return version[1]
    return None


def _rocm_version() -> str | None:
    """Return the ROCm version that torch was built for. PyPI's torch has none."""
    torch = find_spec("torch")
    if torch is None or torch.origin is None:
        return None
    try:
        built = runpy.run_path(str(Path(torch.origin).with_name("version.py")))
    except OSError:
        return None
    return built.get("rocm") or built.get("hip")
