"""What is known of a target architecture before any model is built.

A vendor may register a class of its own under the same name, and a wrapper takes any decoder. So
the last word is `states.own_capture`'s, on the built model and before its weights load.
"""

from vllm_accel.compat.version import vllm_release
from vllm_accel.methods import support_matrix
from vllm_accel.methods.support_matrix import Status


def refusal(architecture: str, undeclared: bool = False) -> str | None:
    """Say why this architecture cannot give aux states, or None if it can or may.

    A later vLLM may have added support, so there the matrix counts only for a model that has been
    built and has no Eagle3 interface: one that is `undeclared`.
    """
    records = _records(architecture) if undeclared or _is_covered() else []
    if not records or any(record.status is not Status.REFUSED for record in records):
        return None
    serving = [
        release.vllm
        for release in support_matrix.releases().values()
        if (other := release.architectures.get(architecture))
        and other.status not in (Status.REFUSED, Status.UNTRIED)
    ]
    or_upgrade = f", or vLLM {' or '.join(serving)}" if serving else ""
    return (
        f"{architecture} cannot give aux hidden states: {records[0].reason}. "
        f"Use another speculative method{or_upgrade}."
    )


def is_hooked(architecture: str) -> bool:
    records = _records(architecture)
    return bool(records) and all(record.hooked for record in records)


def pipeline_refusal(architecture: str) -> str | None:
    """Say why this target's states cannot cross pipeline stages, where that is certain."""
    if not _is_covered():
        return None
    way_out, records = "Use --pipeline-parallel-size 1", _records(architecture)
    if not any(release.pipelines for release in support_matrix.neighbours()):
        # All are named, since a vendor may have no build of the newest.
        serving = [other.vllm for other in support_matrix.releases().values() if other.pipelines]
        return (
            f"vLLM {vllm_release()} does not pass aux hidden states between pipeline stages. "
            f"{way_out}, or vLLM {' or '.join(serving)}."
        )
    if records and all(record.pipeline is False for record in records):
        return f"{architecture} cannot pass aux hidden states between pipeline stages. {way_out}."
    return None


def _records(architecture: str) -> list[support_matrix.Record]:
    """Return its record in each neighbouring release, or none unless all have one."""
    known = [release.architectures for release in support_matrix.neighbours()]
    complete = all(architecture in records for records in known)
    return [records[architecture] for records in known if complete]


def _is_covered() -> bool:
    """Say whether the installed vLLM is a recorded release, or lies between two."""
    return support_matrix.installed() is not None or len(support_matrix.neighbours()) == 2
