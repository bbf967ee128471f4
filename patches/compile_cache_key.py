import hashlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm_accel.compat.configs import Speculation
from vllm_accel.patching import Edits, Patch
from vllm_accel.patching.registry import registry
from vllm_accel.releases import LINES


class CompileCacheKey(Patch):
    """Puts the patches that a configuration needs into vLLM's compile-cache key, so that a graph
    traced without them is never reused with them.

    It goes through the speculative config: vllm-ascend rejects unknown keys in additional_config.
    """

    module = "vllm.config.speculative"
    touches = ("SpeculativeConfig.compile_factors", "SpeculativeConfig.compute_hash")
    tested_on = LINES
    upstream = "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/config/speculative.py"
    removable = "no other patch changes a traced graph"
    optional = True

    def apply(self, module: ModuleType, edits: Edits) -> None:
        if hasattr(module.SpeculativeConfig, "compile_factors"):
            edits.wrap(module.SpeculativeConfig, "compile_factors", _extend_factors)
        else:
            edits.wrap(module.SpeculativeConfig, "compute_hash", _extend_hash)

    def required_by(self, speculation: Speculation) -> bool:
        others = (patch for patch in registry().patches if not patch.optional)
        return any(patch.required_by(speculation) for patch in others)


def _in_effect(speculative: Any) -> list[str]:
    speculation = Speculation.from_config(speculative)
    return registry().in_effect(speculation) if speculation else []


def _extend_factors(factors: Callable[[Any], dict[str, Any]], speculative: Any) -> dict[str, Any]:
    names = _in_effect(speculative)
    return factors(speculative) | ({"vllm_accel_patches": names} if names else {})


def _extend_hash(compute_hash: Callable[[Any], str], speculative: Any) -> str:
    theirs, names = compute_hash(speculative), _in_effect(speculative)
    return hashlib.sha256(f"{theirs} {names}".encode()).hexdigest() if names else theirs
