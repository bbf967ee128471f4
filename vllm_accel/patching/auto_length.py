"""What the patches behind VLLM_ACCEL_DRAFT_LENGTH=auto share."""

from types import ModuleType

from vllm_accel import settings
from vllm_accel.compat import lengths
from vllm_accel.compat.configs import Speculation
from vllm_accel.compat.version import vllm_release


class ForAutoLength:
    """Goes before `Feature`. With a fixed length, nothing of vLLM's is touched."""

    releases = lengths.RELEASES
    why_not_needed = f"{settings.DRAFT_LENGTH.name} is fixed, or this vLLM cannot vary the length"

    def needed(self, module: ModuleType) -> bool:
        return settings.DRAFT_LENGTH.value() == "auto" and vllm_release() in self.releases

    def required_by(self, speculation: Speculation) -> bool:
        return settings.DRAFT_LENGTH.value() == "auto"
