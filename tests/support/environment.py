"""Importing this sets the variables that every test runs with."""

import os
from importlib.metadata import version
from pathlib import Path

# By default vLLM reports usage, looks up its outside address and listens on every interface.
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")

# Tests run side by side, and idle threads that spin would slow all of them.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# uv installs no bytecode, so with this set every process would compile torch and vLLM anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# vLLM keeps one record of each model class there, which the lines would keep replacing.
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
os.environ.setdefault("VLLM_CACHE_ROOT", str(_CACHE / "vllm-accel" / f"vllm-{version('vllm')}"))
