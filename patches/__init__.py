"""Every change that we make to vLLM or vllm-ascend, one file each."""
