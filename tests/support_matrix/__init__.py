"""Runs Eagle3 on a tiny checkpoint of every architecture that vLLM registers."""
