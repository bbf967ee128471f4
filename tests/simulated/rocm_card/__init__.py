"""A simulated MI300X, on which vLLM's own worker, runners and attention backends serve."""
