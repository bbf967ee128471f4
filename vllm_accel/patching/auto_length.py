"""What the patches behind VLLM_ACCEL_DRAFT_LENGTH=auto share."""

from types import ModuleType

from vllm_accel import settings
from vllm_accel.compat import lengths
from vllm_accel.compat.configs import Speculation


class ForAutoLength:
    """Goes before `Feature`. Its wrappers act only on a config that carries our lengths."""

    releases = lengths.RELEASES
    why_not_needed = "this vLLM cannot vary the draft length"

    def needed(self, module: ModuleType) -> bool:
        from vllm.config.vllm import VllmConfig

        return hasattr(VllmConfig, "get_decode_cudagraph_query_lens")

    def required_by(self, speculation: Speculation) -> bool:
        return settings.DRAFT_LENGTH.value() == "auto"
