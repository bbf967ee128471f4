import inspect
from types import ModuleType
from typing import Any

from vllm_accel.compat.configs import Setup
from vllm_accel.patching import Consequence, Fix, Original, Span, wraps


class RocmAttnWindow(Fix):
    """Makes ROCM_ATTN attend to a whole sliding window, where it would miss the oldest token.

    It passes its kernels the number of earlier tokens, and they count the current token too.
    """

    module = "vllm.v1.attention.backends.rocm_attn"
    upstream = (
        "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/attention/backends/rocm_attn.py"
    )
    releases = Span(fixed="0.32")
    without = Consequence.WRONG_OUTPUT
    backends = ("ROCM_ATTN",)

    def needed(self, module: ModuleType) -> bool:
        forward = inspect.getsource(module.RocmAttentionImpl.forward)
        return "sliding_window=self.sliding_window[0]," in forward

    def concerns(self, setup: Setup) -> bool:
        return bool(setup.target.window)

    @wraps("chunked_prefill_paged_decode", "sliding_window")
    def with_the_current_token(self, attend: Original, sliding_window: int, **kwargs: Any) -> Any:
        return attend(sliding_window=sliding_window + 1, **kwargs)  # -1 and 0 both mean no window.
