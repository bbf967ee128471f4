from typing import Any

from vllm_accel.compat import lengths
from vllm_accel.patching import Feature, Original, wraps
from vllm_accel.patching.auto_length import ForAutoLength


class DraftLengthPasses(ForAutoLength, Feature):
    """Captures the draft's passes for each draft length, where one graph holds all of them."""

    module = "vllm.v1.worker.gpu.spec_decode.autoregressive.cudagraph_utils"
    upstream = "https://github.com/vllm-project/vllm/tree/v0.35.0/vllm/v1/worker/gpu/spec_decode"

    @wraps("build_dynamic_sd_schedule_lookup", "num_speculative_tokens_per_batch_size")
    def _each_length(self, by_batch: Original, table: Any, *args: Any, **kwargs: Any) -> Any:
        """This module asks only which lengths there are."""
        return [*by_batch(table, *args, **kwargs), *lengths.in_table(table)]
