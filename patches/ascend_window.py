import inspect
from types import ModuleType
from typing import Any

from vllm_accel.compat.configs import Setup
from vllm_accel.patching import Consequence, Edits, Fix, Original, Span

ATTEND = "forward_fused_infer_attention"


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
        source = inspect.getsource(getattr(module.AscendAttentionBackendImpl, ATTEND))
        return "pre_tokens=self.sliding_window if" in source and ".swa_mask" not in source

    def apply(self, module: ModuleType, edits: Edits) -> None:
        edits.wrap(module.AscendAttentionBackendImpl, ATTEND, _with_earlier_tokens_only)

    def concerns(self, setup: Setup) -> bool:
        return bool(setup.target.window) and not setup.target.mla


def _with_earlier_tokens_only(
    attend: Original,
    impl: Any,
    query: Any,
    key: Any,
    value: Any,
    step: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    window = impl.sliding_window
    if window and step.causal and getattr(step, "diffusion_causal", None) is None:
        impl.sliding_window = max(window - 1, 1)  # vllm-ascend takes 0 for no window.
    try:
        return attend(impl, query, key, value, step, *args, **kwargs)
    finally:
        impl.sliding_window = window
