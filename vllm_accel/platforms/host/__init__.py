"""What lets vLLM's own engine run on a CPU."""
