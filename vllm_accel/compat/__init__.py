"""Typed views of vLLM's objects, and the one place that knows how its releases differ."""
