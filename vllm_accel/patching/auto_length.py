"""What the patches behind VLLM_ACCEL_DRAFT_LENGTH=auto share."""

from types import ModuleType

from vllm_accel import settings
from vllm_accel.compat.configs import Speculation
from vllm_accel.compat.version import Span


class ForAutoLength:
    """Goes before `Feature`. Its wrappers act only on a config that carries our lengths."""

    # They fit vLLM 0.34 too, but stay idle there, since the plan keeps its length fixed.
    releases = Span(began="0.34")
    why_not_needed = "this vLLM cannot vary the draft length"

    def needed(self, module: ModuleType) -> bool:
        from vllm.config.vllm import VllmConfig

        return hasattr(VllmConfig, "get_decode_cudagraph_query_lens")

    def required_by(self, speculation: Speculation) -> bool:
        return settings.DRAFT_LENGTH.value() == "auto"
