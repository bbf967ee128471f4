from types import ModuleType
from typing import Any

from vllm_accel import settings
from vllm_accel.compat import lengths
from vllm_accel.compat.version import Span
from vllm_accel.patching import Feature, Original, Speculation, wraps


class DraftLengthPasses(Feature):
    """Captures the draft's passes for each draft length, where one graph holds all of them."""

    module = "vllm.v1.worker.gpu.spec_decode.autoregressive.cudagraph_utils"
    upstream = "https://github.com/vllm-project/vllm/tree/v0.35.0/vllm/v1/worker/gpu/spec_decode"
    releases = Span(began="0.35")
    why_not_needed = f"{settings.DRAFT_LENGTH.name} is fixed, or this vLLM cannot vary it"

    def needed(self, module: ModuleType) -> bool:
        can_vary = hasattr(module, "build_dynamic_sd_schedule_lookup")
        return can_vary and settings.DRAFT_LENGTH.value() == "auto"

    def required_by(self, speculation: Speculation) -> bool:
        return settings.DRAFT_LENGTH.value() == "auto"

    @wraps("build_dynamic_sd_schedule_lookup", "num_speculative_tokens_per_batch_size")
    def _each_length(self, by_batch: Original, table: Any, *args: Any, **kwargs: Any) -> Any:
        """This module asks only which lengths there are."""
        return [*by_batch(table, *args, **kwargs), *lengths.in_table(table)]
