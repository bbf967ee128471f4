"""vLLM's ROCm platform, with backends chosen for speculation."""

import os
from collections.abc import Collection
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from packaging.version import Version
from vllm import envs
from vllm.platforms import rocm
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_accel.platforms import describe, own_backends
from vllm_accel.platforms.catalog import Device, with_arch
from vllm_accel.platforms.describe import Query
from vllm_accel.platforms.detect import amd_device
from vllm_accel.platforms.selector import Selector
from vllm_accel.selection.facts import Aiter, Candidate

UNIFIED_SWITCH = "VLLM_ROCM_USE_AITER_UNIFIED_ATTENTION"
# It passes its own validation, and fails in the first step: vllm-project/recipes, pull 740.
CUDA_ONLY = {"FLASH_ATTN": "it is CUDA's FlashAttention, which vLLM does not build for ROCm"}
# In such a run the layers need different backends, and vLLM bends its flag to suit each.
PACKED_CACHES = ("turboquant", "ultraquant")


class RocmPlatform(rocm.RocmPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        super().check_and_update_config(vllm_config)
        selector.check(vllm_config)

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        if selected_backend is not None and _cache_is_packed():
            return super().get_attn_backend_cls(selected_backend, attn_selector_config, num_heads)
        return selector.backend_for(selected_backend, attn_selector_config, num_heads)


class RocmSelector(Selector):
    block_sizes_differ = True

    @cached_property
    def device(self) -> Device:
        # Under WSL there is no amdsmi, and vLLM has asked torch.
        return amd_device() or with_arch("rocm", getattr(rocm, "_GCN_ARCH", "").partition(":")[0])

    def paths(self) -> dict[str, str]:
        paths = own_backends.TRITON.copy()
        for backend in AttentionBackendEnum:
            if backend.value or backend.is_overridden():
                paths[backend.name] = backend.get_path()
        return paths

    def candidates(self, query: Query, named: Collection[str]) -> list[Candidate]:
        capability = rocm.RocmPlatform.get_device_capability()
        valid, invalid = rocm.RocmPlatform.get_valid_backends(capability, query.shape, query.heads)
        found = {
            backend.name: Candidate(backend.name, (), describe.block_sizes(backend.get_class()))
            for backend, _ in sorted(valid, key=lambda pair: pair[1])
        }
        found |= {each.name: Candidate(each.name, tuple(why)) for each, why in invalid.items()}
        for name in named:
            if name in CUDA_ONLY:
                found[name] = Candidate(name, (CUDA_ONLY[name],), automatic=False)
            elif name not in found and name in self.paths():
                found[name] = self.examine(name, query, capability)
        return list(found.values())

    def upstream(self, query: Query) -> str:
        return rocm.RocmPlatform.get_attn_backend_cls(query.flag, query.shape, query.heads)

    def enact(self, backend: str, query: Query) -> str:
        default = next((each for each in self.candidates(query, ()) if not each.rejections), None)
        if backend != getattr(query.flag or default, "name", None):
            # A backend shapes the traced graph, and vLLM's cache key knows only of its flag.
            key = f"VLLM_ACCEL_CHOSE_{backend}_FOR_{query.role.upper()}"
            envs.environment_variables[key] = lambda: True
        return super().enact(backend, query)

    def aiter(self) -> Aiter:
        return Aiter(
            installed=find_spec("aiter") is not None,
            version=self._aiter_version,
            enabled=envs.VLLM_ROCM_USE_AITER,
            unified_attention=getattr(envs, UNIFIED_SWITCH)
            if UNIFIED_SWITCH in os.environ
            else None,
            shuffled_cache=envs.VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT,
        )

    @cached_property
    def _aiter_version(self) -> Version | None:
        return describe.installed_version("amd-aiter", "aiter")


def _cache_is_packed() -> bool:
    from vllm.config import get_current_vllm_config_or_none

    cache = getattr(get_current_vllm_config_or_none(), "cache_config", None)
    return cache is not None and str(cache.cache_dtype).startswith(PACKED_CACHES)


selector = RocmSelector()
own_backends.offer_to_flag(own_backends.TRITON)
