from types import ModuleType
from typing import Any

from vllm_accel.patching import Consequence, Edits, Fix, Original, Span


class DraftStopStrings(Fix):
    """Ends an answer at the token that completes a `stop` string. vLLM keeps the step's later
    tokens, in the usage and the log probabilities, and may cut the text at a later stop string.
    """

    module = "vllm.v1.engine.output_processor"
    upstream = "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/engine/detokenizer.py"
    releases = Span(fixed="0.32")
    without = Consequence.WRONG_OUTPUT
    precautionary = True

    def needed(self, module: ModuleType) -> bool:
        return not hasattr(module.OutputProcessor, "_trim_surplus_tokens")

    def apply(self, module: ModuleType, edits: Edits) -> None:
        from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer

        edits.wrap(BaseIncrementalDetokenizer, "update", _token_by_token)
        edits.wrap(module.LogprobsProcessor, "update_from_output", _without_surplus)


def _token_by_token(update: Original, detokenizer: Any, tokens: list[int], stopped: bool) -> Any:
    if len(tokens) < 2 or not detokenizer.stop:
        return update(detokenizer, tokens, stopped)
    for count, token in enumerate(tokens, 1):
        if stop := update(detokenizer, [token], stopped and count == len(tokens)):
            del tokens[count:]  # The step's output holds this list, and streams it.
            return stop
    return None


def _without_surplus(update: Original, processor: Any, output: Any) -> None:
    if output.new_logprobs is not None:
        output.new_logprobs = output.new_logprobs.slice_request(0, len(output.new_token_ids))
    update(processor, output)
