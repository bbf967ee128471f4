"""Chooses the draft length while the engine serves."""
