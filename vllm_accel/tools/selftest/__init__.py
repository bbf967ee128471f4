"""Proves on this machine's card that speculation is right, with checkpoints of its own."""
