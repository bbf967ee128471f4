"""Measures the demo's peak memory, and the time that loading the plugin adds to a process.

python -m benchmarks.host.footprint
"""

import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

# A process on a platform that is not ours: it asks both entry points, and configures nothing.
LOAD_PLUGIN = """
import time, vllm.platforms as platforms, vllm.envs, vllm.version
platforms.builtin_platform_plugins = {"cuda": lambda: "vllm.platforms.interface.Platform"}
platforms._current_platform = platforms.Platform()
platforms.Platform._enum = platforms.PlatformEnum.CUDA
start = time.perf_counter()
from vllm_accel import plugin
assert plugin.platform_plugin() is None
plugin.general_plugin()
print(time.perf_counter() - start)
"""


def demo_peak_bytes() -> int:
    """The most resident memory of all its processes together, counting shared pages for each."""
    demo = psutil.Popen([Path(sys.executable).with_name("vllm-accel"), "demo"], stdout=sys.stderr)
    peak = 0
    while demo.poll() is None:
        with suppress(psutil.NoSuchProcess):
            family = [demo, *demo.children(recursive=True)]
            peak = max(peak, sum(process.memory_info().rss for process in family))
        time.sleep(0.05)
    if demo.returncode:
        sys.exit("The demo failed.")
    return peak


def plugin_seconds() -> float:
    command = [sys.executable, "-c", LOAD_PLUGIN]
    return statistics.median(float(subprocess.check_output(command).split()[-1]) for _ in range(5))


if __name__ == "__main__":
    print(f"Loading the plugin: {plugin_seconds() * 1e3:.0f} ms")
    print(f"Peak memory of the demo: {demo_peak_bytes() / 1e9:.2f} GB")
