from typing import Any

from vllm_accel.patching import Feature, Original, wraps
from vllm_accel.patching.auto_length import ForAutoLength


class DraftLengthRanks(ForAutoLength, Feature):
    """Makes the data-parallel ranks of an MoE target agree on one draft length, where vLLM would
    fix it.

    An engine's process loads plugins inside `EngineCore.__init__`, too late to wrap that.
    """

    module = "vllm.v1.engine.core"
    upstream = "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/engine/core.py"

    @wraps("EngineCore._initialize_kv_caches", "vllm_config")
    def _agree_first(self, initialize: Original, core: Any, vllm_config: Any) -> Any:
        from vllm_accel.compat import configs, lengths
        from vllm_accel.runtime.length.ranks import Ranks

        if candidates := lengths.in_config(vllm_config):
            # A client in another process can call only the engine's own methods.
            core.accel_hold = lambda length: core.scheduler.accel_length.hold(length)
            if configs.ranks_in_step(vllm_config):
                Ranks(core, candidates[-1]).attach()
        return initialize(core, vllm_config)
