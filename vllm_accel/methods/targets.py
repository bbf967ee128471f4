"""What is known of a target architecture before any model is built.

A vendor may register a class of its own under the same name, and a wrapper takes any decoder. So
the last word is `states.own_capture`'s, on the built model and before its weights load.
"""

from vllm_accel.methods import support_matrix
from vllm_accel.releases import LINES, working_release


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


def pipeline_refusal(architecture: str) -> str | None:
    """Why this target's states cannot cross pipeline stages, where that is certain."""
    release, record = support_matrix.installed(), _record(architecture)
    if release is None:
        return None
    way_out = "Use --pipeline-parallel-size 1"
    if not release.pipelines:
        return (
            f"vLLM {release.vllm} does not pass aux hidden states between pipeline stages. "
            f"{way_out}, or {working_release(LINES)}."
        )
    if record is not None and record.pipeline is False:
        return f"{architecture} cannot pass aux hidden states between pipeline stages. {way_out}."
    return None


def _record(architecture: str) -> support_matrix.Record | None:
    release = support_matrix.installed()
    return release.architectures.get(architecture) if release else None
