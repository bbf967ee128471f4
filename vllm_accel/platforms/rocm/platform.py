"""vLLM's ROCm platform, with backends chosen for speculation."""

import functools
from collections.abc import Collection
from importlib.util import find_spec

from packaging.version import Version
from vllm import envs
from vllm.platforms import rocm
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_accel.compat.attention import Layer, block_sizes, offer_to_flag
from vllm_accel.compat.version import installed_version
from vllm_accel.plan.card import Backends
from vllm_accel.plan.device import Device
from vllm_accel.platforms import own_backends
from vllm_accel.platforms.base import AccelPlatform
from vllm_accel.platforms.rocm import chips
from vllm_accel.platforms.rocm.card import RocmCard, read_aiter
from vllm_accel.selection.options import BlockSizes, Candidate

# They pass their own validation, and fail in the first step: vllm-project/recipes, pull 740.
NOT_BUILT = {
    "FLASH_ATTN": "it is CUDA's FlashAttention, which vLLM does not build for ROCm",
    "CPU_ATTN": "it is the CPU's, whose kernels vLLM does not build for ROCm",
}


class RocmPlatform(AccelPlatform, rocm.RocmPlatform):
    @classmethod
    def accel_card(cls) -> RocmCard:
        device, has_aiter, aiter_version = _installation()
        return RocmCard(device, RocmBackends(), aiter=read_aiter(has_aiter, aiter_version))


@functools.cache
def _installation() -> tuple[Device, bool, Version | None]:
    # Under WSL there is no amdsmi, and vLLM has asked torch.
    arch = getattr(rocm, "_GCN_ARCH", "").partition(":")[0]
    device = chips.listed_by_amdsmi() or chips.with_arch(arch)
    return device, find_spec("aiter") is not None, installed_version("amd-aiter", "aiter")


class RocmBackends(Backends):
    def paths(self) -> dict[str, str]:
        named = (
            member for member in AttentionBackendEnum if member.value or member.is_overridden()
        )
        return own_backends.TRITON | {member.name: member.get_path() for member in named}

    def candidates(self, layer: Layer, named: Collection[str]) -> list[Candidate]:
        capability = rocm.RocmPlatform.get_device_capability()
        valid, invalid = rocm.RocmPlatform.get_valid_backends(capability, *layer.arguments()[1:])
        by_name = {
            member.name: Candidate(member.name, (), BlockSizes(*block_sizes(member.get_class())))
            for member, _ in sorted(valid, key=lambda pair: pair[1])
        }
        for member, reasons in invalid.items():
            by_name[member.name] = Candidate(member.name, tuple(reasons))
        for name in named:
            if name in NOT_BUILT:
                by_name[name] = Candidate(name, (NOT_BUILT[name],), automatic=False)
            elif name not in by_name and name in self.paths():
                by_name[name] = self.examine(name, layer, capability)
        return list(by_name.values())

    def default(self, layer: Layer) -> str:
        return rocm.RocmPlatform.get_attn_backend_cls(*layer.arguments())

    def use(self, name: str, layer: Layer) -> str:
        valid = (backend.name for backend in self.candidates(layer, ()) if not backend.rejections)
        if name != (layer.flag or next(valid, None)):
            # A backend shapes the traced graph, and vLLM's cache key knows only of its flag.
            key = f"VLLM_ACCEL_CHOSE_{name}_FOR_{layer.role.upper()}"
            envs.environment_variables[key] = lambda: True
        return super().use(name, layer)


offer_to_flag(own_backends.TRITON)
