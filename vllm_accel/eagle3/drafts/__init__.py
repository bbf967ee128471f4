"""Eagle3 draft checkpoints: one description for every dialect, and whether it fits a target."""

from vllm_accel.eagle3.drafts.description import Draft
from vllm_accel.eagle3.drafts.reader import read

__all__ = ["Draft", "read"]
