"""How much of the machine a host worker takes."""

import os
from pathlib import Path

import psutil

_GIB = 1 << 30
DEFAULT_KV_CACHE_BYTES = _GIB


def kv_cache_bytes(requested: int | None, one_full_request: int) -> int:
    """Choose a modest cache size that fits the longest request, unless the user chose one."""
    available = psutil.virtual_memory().available
    if requested is None:
        return min(max(DEFAULT_KV_CACHE_BYTES, one_full_request), available // 2)
    if requested > available:
        raise ValueError(
            f"The KV cache would take {requested / _GIB:.1f} GiB, but {available / _GIB:.1f} GiB "
            "of memory is free. Lower --kv-cache-memory-bytes."
        )
    return requested


def thread_count(workers: int = 1) -> int:
    """Return the user's OMP_NUM_THREADS, or an equal share of the usable physical cores."""
    chosen = os.environ.get("OMP_NUM_THREADS", "").strip()
    if chosen.isdecimal() and int(chosen) and "VLLM_OMP_NUM_THREADS_SET_BY_VLLM" not in os.environ:
        return int(chosen)
    cores = min(psutil.cpu_count(logical=False) or 1, len(os.sched_getaffinity(0)), _cpu_quota())
    return max(1, cores // workers)


def _cpu_quota() -> int:
    """Read a container's CPU limit. Threads beyond it are throttled, and stall the others."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, int(quota) // int(period))
    except (OSError, ValueError):  # no cgroup, or the quota is "max"
        return os.cpu_count() or 1
