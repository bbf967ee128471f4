"""Eagle3 speculative decoding for vLLM on Ascend NPUs and AMD ROCm."""
