"""Looks into a checkpoint, in a folder or on a hub, without loading or downloading its weights."""

from vllm_accel.checkpoint.errors import CheckpointError, NoWeights, Uninspectable, Unreachable

__all__ = ["CheckpointError", "NoWeights", "Uninspectable", "Unreachable"]
