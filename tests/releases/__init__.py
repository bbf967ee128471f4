"""Tries this clone on one vLLM release. `./dev releases` runs it on each."""
