import hashlib
from types import ModuleType
from typing import Any

from vllm_accel.patching import Consequence, Edits, Fix, Original, Speculation
from vllm_accel.patching.registry import registry


class CompileCacheKey(Fix):
    """Puts the patches that a configuration needs into vLLM's compile-cache key, so that a graph
    traced without them is never reused with them.

    It goes through the speculative config: vllm-ascend rejects unknown keys in additional_config.
    """

    module = "vllm.config.speculative"
    upstream = "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/config/speculative.py"
    without = Consequence.CRASH
    precautionary = True

    def apply(self, module: ModuleType, edits: Edits) -> None:
        if hasattr(module.SpeculativeConfig, "compile_factors"):
            edits.wrap(module.SpeculativeConfig, "compile_factors", _extend_factors)
        else:
            edits.wrap(module.SpeculativeConfig, "compute_hash", _extend_hash)

    def required_by(self, speculation: Speculation) -> bool:
        others = (patch for patch in registry().patches if patch.is_listed)
        return any(patch.required_by(speculation) for patch in others)


def _in_effect(speculative: Any) -> list[str]:
    speculation = Speculation.from_config(speculative)
    return registry().in_effect(speculation) if speculation else []


def _extend_factors(factors: Original, speculative: Any) -> dict[str, Any]:
    names = _in_effect(speculative)
    return factors(speculative) | ({"vllm_accel_patches": names} if names else {})


def _extend_hash(compute_hash: Original, speculative: Any) -> str:
    theirs, names = compute_hash(speculative), _in_effect(speculative)
    return hashlib.sha256(f"{theirs} {names}".encode()).hexdigest() if names else theirs
