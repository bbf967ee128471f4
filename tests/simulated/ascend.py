"""The real vllm-ascend and torch_npu, laid over this environment, on stub CANN libraries."""

import os
import subprocess
import sys
import sysconfig
from functools import cache
from importlib.metadata import distribution, distributions, version
from importlib.util import find_spec
from pathlib import Path

from tests.simulated import cann
from tests.simulated.machine import SimulatedMachine
from tests.support.cache import built_once
from tests.support.forking import ForkServer
from tests.support.generated import ROOT
from tests.support.line import HAS_ASCEND, LINE

PINS = Path(__file__).with_name("pins")
CHIPS = ("310P", "A2", "A3", "A5", *(["A6"] if LINE == "0.35" else []))

# A real install fixes its chip when it is built. Here each process may have another.
BUILD_INFO = (
    'import os\n__device_type__ = os.environ["SIMULATED_ASCEND_CHIP"].replace("310P", "_310P")\n'
)


def on_ascend(function, *args, chip="A2", env=None, **kwargs):
    """Return `function(*args, **kwargs)`, computed in a new process on an Ascend machine.

    That process has not imported vLLM yet. Tensors stay on the CPU.
    """
    return _machine().run(
        function, *args, env={"SIMULATED_ASCEND_CHIP": chip, **(env or {})}, **kwargs
    )


def on_card(function, *args, stock=False, chip="A2", env=None, **kwargs):
    """Like `on_ascend`, with a card made of the CPU, on which an engine can serve.

    vLLM has chosen its platform, but loaded no general plugin. With `stock`, ours is absent.
    """
    return _machine_with_card(stock, chip).run(function, *args, env=env, **kwargs)


@cache
def _machine():
    return _new_machine({})


@cache
def _machine_with_card(stock, chip):
    env = {"SIMULATED_ASCEND_CHIP": chip, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    if stock:
        (vendor,) = distributions(name="vllm_ascend", path=[str(_overlay())])
        plugins = [*vendor.entry_points, *distribution("vllm").entry_points]
        env["VLLM_PLUGINS"] = ",".join(each.name for each in plugins)
    return _new_machine(env, "tests.simulated.ascend_card.preload")


def _new_machine(env, *preload):
    overlay = _overlay()
    # vllm-ascend writes settings and logs under the home folder.
    at_start = {"LD_LIBRARY_PATH": str(overlay / "cann"), "HOME": str(overlay / "home")}
    at_start["TRITON_INTERPRET"] = "1"  # See tests.support.libraries, which removes it.
    libraries = ["torch", "torch_npu", "tests.support.libraries"]
    return SimulatedMachine([], env, preload, ForkServer(libraries, [overlay, ROOT], at_start))


def _overlay():
    assert HAS_ASCEND, "No vllm-ascend fits this vLLM. Give the test the marker `ascend`."
    pins = PINS / f"ascend-{LINE}.txt"
    recipe = [pins.read_text(), Path(cann.__file__).read_text(), BUILD_INFO, version("torch")]
    recipe = repr([*recipe, sysconfig.get_config_var("SOABI")]).encode()
    return built_once(f"ascend-{LINE}", recipe, lambda overlay: _build(pins, overlay))


def _build(pins, overlay):
    tools = overlay / "build-tools"
    # One release has no wheel. Its Python builds without CANN when its kernels are left out.
    _install(PINS / "build.txt", tools)
    _install(pins, overlay, PYTHONPATH=tools, SOC_VERSION="ascend910b1", COMPILE_CUSTOM_KERNELS="0")
    build_info = overlay / "vllm_ascend" / "_build_info.py"
    build_info.unlink()  # it may be a link into uv's cache
    build_info.write_text(BUILD_INFO)
    torch = Path(find_spec("torch").origin).parent
    cann.build_stubs(overlay / "torch_npu", torch, overlay / "cann")
    cann.write_bindings(overlay)


def _install(pins, target, **env):
    flags = ["--quiet", "--no-deps", "--no-build-isolation", "--python", sys.executable]
    command = ["uv", "pip", "install", *flags, "--target", target, "--requirements", pins]
    subprocess.run(command, check=True, env={**os.environ, **env})
