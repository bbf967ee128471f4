from types import ModuleType
from typing import Any

from vllm_accel import methods
from vllm_accel.patching import Consequence, Fix, Original, Span, Speculation, probes, wraps


class AscendMtpLookahead(Fix):
    """Lets an MTP head of several modules read ahead in a chunked prompt. vllm-ascend keeps only
    the next token, so the later modules take whatever lies past that buffer for a token."""

    module = "vllm_ascend.worker.v2.model_runner"
    upstream = (
        "https://github.com/vllm-project/vllm-ascend/blob/v0.35.0rc1/"
        "vllm_ascend/worker/v2/states.py#L37"
    )
    releases = Span(began="0.35")
    without = Consequence.CRASH
    precautionary = True

    def needed(self, module: ModuleType) -> bool:
        reads_ahead = hasattr(module.VllmConfig, "num_prefill_lookahead_tokens")
        names = probes.names_used(module.NPUModelRunner.__init__)
        return reads_ahead and "num_prefill_lookahead_tokens" not in names

    def required_by(self, speculation: Speculation) -> bool:
        return methods.used_by(speculation) is methods.MTP and speculation.tokens > 1

    @wraps("NPUModelRunner.__init__")
    def then_make_room(self, initialize: Original, runner: Any, *args: Any, **kwargs: Any) -> None:
        initialize(runner, *args, **kwargs)
        states, rows = runner.req_states, runner.vllm_config.num_prefill_lookahead_tokens
        if len(tokens := states.next_prefill_tokens) < rows:
            states.next_prefill_tokens = tokens.new_zeros(rows, tokens.shape[1])
