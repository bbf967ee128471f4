"""Runs a function beside a Ray cluster of one node, in a network that has only loopback."""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import cloudpickle
import psutil
import pytest

from tests.support.cache import installed
from tests.support.isolated import TIME_LIMIT_SECONDS, forget_host_platform

PINS = Path(__file__).with_name("ray.txt")

# With process ids of their own, all of Ray's daemons end when the first process does.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system: use loopback, and seek no address.
    "RAY_worker_niceness": "0",  # Otherwise they would starve beside the other tests.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


def with_ray(function, *args, **kwargs):
    """Return `function(*args, **kwargs)`, computed in a new process that has started Ray."""
    try:
        subprocess.run([*UNSHARE, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("Ray runs only in a network namespace, and `unshare` cannot make one here.")
    paths = os.pathsep.join(map(str, [installed("ray", PINS), Path(__file__).parents[2]]))
    with TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(cloudpickle.dumps((function, args, kwargs)))
        subprocess.run(
            [*UNSHARE, sys.executable, "-m", __name__, folder],
            env=forget_host_platform({**os.environ, **QUIET, "PYTHONPATH": paths}),
            check=True,
            timeout=TIME_LIMIT_SECONDS,
        )
        return cloudpickle.loads(Path(folder, "result").read_bytes())


def _bring_up_loopback():
    set_flags, up = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", b"lo", up))
    assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]


def _start_ray(folder):
    import ray
    from ray._private.node import Node

    # Even with no dashboard and no usage stats, that process asks clouds for their metadata.
    Node.start_api_server = lambda *args, **kwargs: None
    ray.init(
        address="local",
        num_cpus=0,
        num_gpus=2,
        include_dashboard=False,
        object_store_memory=100 << 20,
        _temp_dir=str(folder),
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    _bring_up_loopback()
    _start_ray(folder)
    function, args, kwargs = cloudpickle.loads((folder / "call").read_bytes())
    (folder / "result").write_bytes(cloudpickle.dumps(function(*args, **kwargs)))
    os._exit(0)  # An engine's own shutdown is slow.
