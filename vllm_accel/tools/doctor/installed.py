"""Finds the installed version of each component, without importing any of them."""

import os
import runpy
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
    try:
        for file in sorted(home.glob("*-linux/ascend_toolkit_install.info")):
            for line in file.read_text("utf-8-sig", errors="replace").splitlines():
                key, _, value = line.partition("=")
                if key.strip().lower() == "version":
                    return value.strip()
    except OSError:
        pass
    return None


def _rocm_version() -> str | None:
    """The ROCm that torch was built for. PyPI's torch has none."""
    torch = find_spec("torch")
    if torch is None or torch.origin is None:
        return None
    try:
        built = runpy.run_path(str(Path(torch.origin).with_name("version.py")))
    except OSError:
        return None
    return built.get("rocm") or built.get("hip")
