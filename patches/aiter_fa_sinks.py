import inspect
from types import ModuleType
from typing import Any

from vllm_accel.compat.configs import Setup
from vllm_accel.patching import Consequence, Fix, Original, Span, wraps


class AiterFaSinks(Fix):
    """Makes ROCM_AITER_FA count an attention sink once. After a prefix hit or a prompt's first
    chunk, it counts the sink for the new tokens and again for each part of the cached ones.
    """

    module = "vllm.v1.attention.backends.rocm_aiter_fa"
    upstream = "https://github.com/vllm-project/vllm/blob/v0.34.0/vllm/v1/attention/backends/rocm_aiter_fa.py"
    releases = Span("0.23", "0.34")
    without = Consequence.WRONG_OUTPUT
    backends = ("ROCM_AITER_FA",)

    def needed(self, module: ModuleType) -> bool:
        extend = inspect.getsource(module.AiterFlashAttentionImpl.extend_forward)
        return extend.count("sink_ptr=self.sinks") > 1

    def concerns(self, setup: Setup) -> bool:
        return setup.target.text_fields["model_type"] == "gpt_oss"

    @wraps("rocm_aiter_ops.flash_attn_varlen_func", "causal", "return_lse", "sink_ptr")
    def without_a_second_sink(self, attend: Original, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("return_lse") and not kwargs.get("causal"):  # a part of the cached tokens
            kwargs["sink_ptr"] = None
        return attend(*args, **kwargs)
