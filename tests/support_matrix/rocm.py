"""The architectures for which ROCm runs another class than the host, and so than the matrix."""

DEEPSEEK = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")
QWEN = ("Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM")
IN_STAGES = (*DEEPSEEK, *QWEN, "MiniMaxM3SparseForCausalLM")
VERIFIED = (*IN_STAGES, "BeamForCausalLM")
"""tests/platforms/rocm holds ROCm's class to transformers, on two simulated cards."""
UNVERIFIED = ("Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration")

# For each package in vllm/models with a class for ROCm that captures aux states: why they are
# whole under tensor parallelism, by its source.
READ = {
    "beam": "each layer reduces its own output",
    "deepseek_v32": "they are partial sums, so our hooks capture them in its place",
    "deepseek_v4": "each layer reduces its own output",
    "deepseek_v41": "each layer reduces its own output, and the loop gathers sharded tokens",
    "ergo": "the experts' output is reduced before its norm",
    "inkling2": "the loop reduces each output before it adds that to the stream",
    "kimi_k3": "each layer reduces its own output",
    "minimax_m3": "only attention's reduction is put off, and that ends within the layer",
    "muse_spark": "each layer reduces its own output, and the loop gathers sharded tokens",
    "qwen3_5": "its capture reduces a partial sum",
}
