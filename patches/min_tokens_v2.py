import inspect
from types import ModuleType
from typing import Any

from vllm_accel.compat.configs import Setup
from vllm_accel.patching import Consequence, Fix, Original, Span, wraps


class MinTokensV2(Fix):
    """Lets a request stop right after its `min_tokens` in model runner V2, whose kernel bans the
    stop tokens for one token more.
    """

    module = "vllm.v1.worker.gpu.sample.logit_bias"
    upstream = "https://github.com/vllm-project/vllm/pull/46243"
    releases = Span(fixed="0.24")
    without = Consequence.WRONG_OUTPUT
    precautionary = True

    def needed(self, module: ModuleType) -> bool:
        return "pos < min_len" in inspect.getsource(module)

    def concerns(self, setup: Setup) -> bool:
        return setup.runner_v2

    @wraps("LogitBiasState.add_request", "req_idx", "prompt_len")
    def _one_earlier(
        self, add: Original, state: Any, row: int, prompt_len: int, *args: Any
    ) -> None:
        """The kernel compares the last token's position with a length."""
        add(state, row, prompt_len - 1, *args)
