"""vLLM's real ROCm platform, with a stand-in for amdsmi and, if wanted, an empty AITER."""

import sys
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import wrapt

from tests.simulated.machine import SimulatedMachine
from tests.support.line import LINE
from vllm_accel.releases import pinned_set

ARCHS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201")
AMD = Path(__file__).with_name("amd")
# An empty list of devices keeps vLLM from turning Triton off for want of a driver.
NO_DEVICES = {"HIP_VISIBLE_DEVICES": "", "CUDA_VISIBLE_DEVICES": ""}
PINNED_AITER = LINE and pinned_set("rocm", LINE).pins["amd-aiter"][0]


def on_rocm(function, *args, arch="gfx942", aiter=None, env=None, **kwargs):
    """Return `function(*args, **kwargs)`, computed in a new process on a machine with that card.

    `aiter` is the version that seems to be installed. That process has not imported vLLM yet.
    """
    env = {"SIMULATED_ROCM_ARCH": arch, **(env or {})}
    return _machine().run(_with_aiter, aiter, function, args, kwargs, env=env)


@cache
def _machine():
    return SimulatedMachine([AMD], NO_DEVICES, preload=[])


def _with_aiter(version, function, args, kwargs):
    # vLLM's fusion passes import its compiled kernels, which only a machine with a card can load.
    sys.modules["vllm.compilation.passes.pass_manager"] = SimpleNamespace(PostGradPassManager=None)
    # So does the allocator that sleep mode needs.
    wrapt.register_post_import_hook(
        lambda cumem: setattr(cumem, "cumem_available", True), "vllm.device_allocator.cumem"
    )
    with tempfile.TemporaryDirectory() as folder:
        if version:
            # vLLM asks this signature whether AITER has non-causal MLA.
            files = {"aiter/__init__.py": "", "aiter/mla.py": "def mla_decode_fwd(causal): ..."}
            install(Path(folder), "amd-aiter", version, files)
        return function(*args, **kwargs)


def install(folder, name, version, files, entry_points=""):
    """Make a distribution appear, ahead of all others, in this process."""
    info = f"{name.replace('-', '_')}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {**files, f"{info}/METADATA": metadata, f"{info}/entry_points.txt": entry_points}
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    sys.path.insert(0, str(folder))
