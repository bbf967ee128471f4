"""Loads vLLM's attention kernels from its source, unchanged, without the rest of vLLM.

So they run where vLLM cannot be installed, and pick their settings for a card of our choosing.
Use it in a process that has not imported vLLM.
"""

import ast
import enum
import importlib
import importlib.util
import logging
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import triton

from vllm_accel.kernels.verify.launch import Gpu

_PACKAGES = [
    "",
    "v1",
    "v1.attention",
    "v1.attention.ops",
    "model_executor",
    "model_executor.warmup",
]


class SourceError(Exception):
    """There is no source, or it is not of a release that has all the peers."""


def load_kernels(folder: Path | None, card: Gpu) -> SimpleNamespace:
    """Three modules of `vllm.v1.attention.ops`, from that `vllm` folder or the installed one."""
    folder = _find(folder)
    for package in _PACKAGES:
        parts = package.split(".") if package else []
        _provide(".".join(["vllm", *parts]), __path__=[str(folder.joinpath(*parts))])
    _provide("vllm.envs", VLLM_BATCH_INVARIANT=False)
    _provide("vllm.logger", init_logger=_Logger)
    _provide(
        "vllm.triton_utils",
        HAS_TRITON=True,
        triton=triton,
        tl=triton.language,
        use_tensor_descriptor=lambda *_: False,  # Both are asked only on Intel's cards.
        tensor_descriptor_compatible=lambda *_: False,
    )
    _provide("vllm.v1.kv_cache_interface", KVQuantMode=_quant_modes(folder))
    _provide_platform(card)
    return SimpleNamespace(
        prefill=importlib.import_module("vllm.v1.attention.ops.prefix_prefill"),
        unified=importlib.import_module("vllm.v1.attention.ops.triton_unified_attention"),
        decode=importlib.import_module("vllm.v1.attention.ops.triton_decode_attention"),
    )


def _find(folder: Path | None) -> Path:
    way_out = "Unzip the wheel of vLLM 0.35, and pass its vllm folder with --vllm."
    if folder is None:
        installed = importlib.util.find_spec("vllm")
        if installed is None or installed.origin is None:
            raise SourceError(f"vLLM is not installed. {way_out}")
        folder = Path(installed.origin).parent
    decode = folder / "v1/attention/ops/triton_decode_attention.py"
    if not decode.is_file() or "def decode_attention_fwd_verify" not in decode.read_text("utf-8"):
        raise SourceError(f"{folder} does not hold the kernels of vLLM 0.35. {way_out}")
    return folder


def _provide(name: str, **members: Any) -> None:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


def _provide_platform(card: Gpu) -> None:
    arch, amd = card.arch, card.arch.startswith("gfx")
    # As vLLM numbers them: gfx942 is 9.4, gfx1100 is 11.0, and sm90 is 9.0.
    capability = int(arch[3:-1] if amd else arch[2:])
    platform = SimpleNamespace(
        is_rocm=lambda: amd,
        is_cuda=lambda: not amd,
        is_xpu=lambda: False,
        fp8_dtype=lambda: torch.float8_e4m3fnuz if arch == "gfx942" else torch.float8_e4m3fn,
        get_device_capability=lambda: divmod(capability, 10),
        has_device_capability=lambda least: capability >= least,
        is_device_capability_family=lambda family: capability // 10 == family // 10,
    )
    _provide("vllm.platforms", current_platform=platform)
    _provide(
        "vllm.platforms.rocm",
        on_gfx1100=lambda: arch == "gfx1100",
        on_gfx1201=lambda: arch == "gfx1201",
        on_rdna=lambda: arch.startswith(("gfx11", "gfx120")),
        get_cdna_version=lambda: {"gfx90a": 2, "gfx942": 3, "gfx950": 4}.get(arch, 0),
    )


def _quant_modes(folder: Path) -> Any:
    """The members of vLLM's KVQuantMode, whose own module imports much of vLLM."""
    tree = ast.parse((folder / "v1/kv_cache_interface.py").read_text("utf-8"))
    (modes,) = (node for node in tree.body if getattr(node, "name", "") == "KVQuantMode")
    members = [line for line in ast.iter_child_nodes(modes) if isinstance(line, ast.Assign)]
    return enum.IntEnum(
        "KVQuantMode",
        {ast.unparse(line.targets[0]): ast.literal_eval(line.value) for line in members},
    )


class _Logger(logging.Logger):
    debug_once = logging.Logger.debug
    info_once = logging.Logger.info
    warning_once = logging.Logger.warning
