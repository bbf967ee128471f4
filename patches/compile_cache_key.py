import hashlib
from types import ModuleType
from typing import Any

from vllm_accel.patching import Consequence, Edits, Fix, Original


class CompileCacheKey(Fix):
    """Puts the plan's fixes into vLLM's compile-cache key, so that a graph traced without them is
    never reused with them.

    It cannot go through additional_config, in which vllm-ascend rejects unknown keys.
    """

    module = "vllm.config.vllm"
    upstream = "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/config/vllm.py"
    without = Consequence.CRASH
    precautionary = True

    def apply(self, module: ModuleType, edits: Edits) -> None:
        newer = hasattr(module.VllmConfig, "compile_factors")
        edits.wrap(module.VllmConfig, "compile_factors" if newer else "compute_hash", _with_fixes)


def _with_fixes(compute: Original, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
    from vllm_accel.plan.apply import plan_of

    key, plan = compute(vllm_config, *args, **kwargs), plan_of(vllm_config)
    if not (plan and plan.patches):
        return key
    if isinstance(key, dict):
        return key | {"vllm_accel_patches": list(plan.patches)}
    return hashlib.sha256(f"{key} {plan.patches}".encode()).hexdigest()[: len(key)]
