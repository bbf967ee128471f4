"""Folders that are slow to build, kept in the user's cache between test runs."""

import hashlib
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock


def cache_folder():
    folder = Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vllm-accel", "simulated"
    )
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def built_once(name, recipe, build):
    """The folder that `build(folder)` creates. It is built again when `recipe` changes."""
    folder = cache_folder() / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with TemporaryDirectory(dir=folder.parent) as scratch:
                build(Path(scratch, name))
                Path(scratch, name).rename(folder)
    return folder


def installed(name, pins):
    """A folder that holds the packages in the file `pins`, which stay out of the environment."""

    def install(folder):
        flags = ["--quiet", "--no-deps", "--python", sys.executable, "--target", folder]
        subprocess.run(["uv", "pip", "install", *flags, "--requirements", pins], check=True)

    return built_once(name, [pins.read_text(), sysconfig.get_config_var("SOABI")], install)
