import inspect
from types import ModuleType
from typing import Any

from vllm_accel.compat.configs import Setup
from vllm_accel.patching import Consequence, Fix, Original, Span, wraps


class AscendWindow(Fix):
    """Keeps Ascend's causal attention inside a sliding window, where it reads one token too many.

    vllm-ascend passes the window as `pre_tokens`, which torch-npu's documentation defines without
    the current token. Its non-causal and diffusion steps subtract that token themselves.
    """

    module = "vllm_ascend.attention.attention_v1"
    upstream = "https://github.com/vllm-project/vllm-ascend/pull/8508"
    releases = Span(began="0.19")
    without = Consequence.WRONG_OUTPUT

    def needed(self, module: ModuleType) -> bool:
        """0.18 has a mask of its own for the window, and the rule ascend-window-ignored."""
        source = inspect.getsource(module.AscendAttentionBackendImpl.forward_fused_infer_attention)
        return "pre_tokens=self.sliding_window if" in source and ".swa_mask" not in source

    def concerns(self, setup: Setup) -> bool:
        return bool(setup.target.window) and not setup.target.mla

    @wraps("AscendAttentionBackendImpl.forward_fused_infer_attention", "attn_metadata")
    def with_earlier_tokens_only(self, attend: Original, impl: Any, *args: Any) -> Any:
        _query, _key, _value, step, *_ = args
        window = impl.sliding_window
        if window and step.causal and getattr(step, "diffusion_causal", None) is None:
            impl.sliding_window = max(window - 1, 1)  # vllm-ascend takes 0 for no window.
        try:
            return attend(impl, *args)
        finally:
            impl.sliding_window = window
