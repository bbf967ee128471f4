"""Targets at their published sizes, as configs."""

from tests.methods.eagle.sparse import draft_config

LLAMA_8B = {
    **draft_config(architectures=["LlamaForCausalLM"], num_hidden_layers=32),
    "max_position_embeddings": 8192,
}
# 169 GiB in bfloat16, with a default context of 262,144 tokens.
LARGE = LLAMA_8B | {
    "hidden_size": 8192,
    "intermediate_size": 38912,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "max_position_embeddings": 262144,
}
MINIMAX_M2 = {
    "architectures": ["MiniMaxM2ForCausalLM"],
    "model_type": "minimax_m2",
    "hidden_size": 3072,
    "intermediate_size": 1536,
    "num_hidden_layers": 62,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
    "vocab_size": 200064,
    "max_position_embeddings": 196608,
    "torch_dtype": "bfloat16",
}
KIMI_K2 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "kimi_k2",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 1,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 384,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "vocab_size": 163840,
    "max_position_embeddings": 262144,
    "torch_dtype": "bfloat16",
}
MLA_DRAFT = {
    **{key: value for key, value in KIMI_K2.items() if "lora" in key or "head" in key},
    "architectures": ["Eagle3DeepseekV2ForCausalLM"],
    "model_type": "kimi_k2",
}


def draft_for(target, **changes):
    sizes = {key: target[key] for key in ("hidden_size", "vocab_size")}
    return draft_config(**sizes | changes)
