"""What is known of a target architecture before any model is built.

A vendor may register a class of its own under the same name, and a wrapper takes any decoder. So
the last word is `capture.own_capture`'s, on the built model and before its weights load.
"""

from typing import Any

from vllm_accel import settings
from vllm_accel.log import get_logger
from vllm_accel.releases import LINES, working_release
from vllm_accel.spec_decode.aux_layers import AuxLayerError
from vllm_accel.spec_decode.capture import support_matrix
from vllm_accel.spec_decode.config import uses_aux_states

logger = get_logger(__name__)


def refusal(architecture: str) -> str | None:
    """Why this architecture cannot give aux states. None if it can, or only the model can tell."""
    record = _record(architecture)
    if record is None or record.status is not support_matrix.Status.REFUSED:
        return None
    serving = [
        line
        for line, release in support_matrix.releases().items()
        if (other := release.architectures.get(architecture))
        and other.status not in (support_matrix.Status.REFUSED, support_matrix.Status.UNTRIED)
    ]
    or_upgrade = f", or {working_release(serving)}" if serving else ""
    return (
        f"{architecture} cannot give aux hidden states: {record.reason}. "
        f"Use another speculative method{or_upgrade}."
    )


def is_hooked(architecture: str) -> bool:
    record = _record(architecture)
    return record is not None and record.hooked


def pipeline_refusal(architecture: str, ascend: bool) -> str | None:
    """Why this target's states cannot cross pipeline stages, where that is certain."""
    release, record = support_matrix.installed(), _record(architecture)
    if release is None:
        return None
    way_out = "Use --pipeline-parallel-size 1"
    if not release.pipelines:
        # vllm-ascend 0.23 adds a relay, for the models that capture their own states.
        if ascend and release.vllm.startswith("0.23.") and not is_hooked(architecture):
            return None
        return (
            f"vLLM {release.vllm} does not pass aux hidden states between pipeline stages. "
            f"{way_out}, or {working_release(LINES)}."
        )
    if record is not None and record.pipeline is False and not ascend:
        return f"{architecture} cannot pass aux hidden states between pipeline stages. {way_out}."
    return None


def check_pipeline(speculative: Any) -> None:
    """Raises AuxLayerError if this SpeculativeConfig has stages that its states cannot cross."""
    parallel = speculative.target_parallel_config
    if parallel is None or parallel.pipeline_parallel_size == 1 or not uses_aux_states(speculative):
        return
    from vllm.platforms import current_platform

    ascend = current_platform.device_type == "npu"
    if why := pipeline_refusal(speculative.target_model_config.architecture, ascend):
        if settings.MODE.value() != "report":
            raise AuxLayerError(why)
        logger.warning("Would refuse to start: %s", why)


def _record(architecture: str) -> support_matrix.Record | None:
    release = support_matrix.installed()
    return release.architectures.get(architecture) if release else None
