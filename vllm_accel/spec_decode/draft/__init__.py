"""Eagle3 draft checkpoints: one description for every dialect, and whether it fits a target."""

from vllm_accel.spec_decode.draft.description import Draft
from vllm_accel.spec_decode.draft.reader import read

__all__ = ["Draft", "read"]
