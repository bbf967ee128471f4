"""Benchmarks of the draft length that tunes itself."""
