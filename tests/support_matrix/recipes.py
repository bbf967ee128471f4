"""How to make each architecture tiny. Most need nothing beyond `SMALL`."""

from importlib.metadata import version
from types import SimpleNamespace

from tests.support.targets import MLA

VOCABULARY, WIDTH, DEPTH = 256, 64, 4


def _each(names, value):
    return dict.fromkeys(names.split(), value)


# Applied wherever a config class has a field of that name.
SMALL = {
    **_each("vocab_size padded_vocab_size vocab_size_per_layer_input", VOCABULARY),
    **_each("hidden_size n_embd d_model word_embed_proj_dim", WIDTH),
    **_each("num_hidden_layers num_layers n_layer n_layers", DEPTH),
    **_each("num_attention_heads n_head n_heads", 4),
    **_each("intermediate_size ffn_dim ffn_hidden_size n_inner intermediate_size_mlp", 96),
    **_each("dense_intermediate_size prefix_dense_intermediate_size", 96),
    **_each("moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size", 32),
    **_each("expert_ffn_hidden_size moe_shared_expert_intermediate_size share_expert_dim", 32),
    **_each("num_experts num_local_experts n_routed_experts moe_num_experts", 4),
    **_each("num_experts_per_tok moe_k moe_topk moe_top_k top_k_experts", 2),
    **_each("n_group topk_group", 1),
    **_each("max_position_embeddings n_positions", 128),
    **_each("bos_token_id eos_token_id pad_token_id", 0),
    **_each("num_nextn_predict_layers num_mtp_layers", 0),
    **_each("head_dim global_head_dim hidden_size_per_layer_input", 16),
    "num_key_value_heads": 2,
    "first_k_dense_replace": 2,
    "rotary_dim": 8,
}
LATENT = {name: size for name, size in MLA.items() if name != "rope_scaling"}
# For the towers of a multimodal wrapper, which never run.
TOWER = {
    **_each("num_hidden_layers depth encoder_layers num_layers", 1),
    **_each("hidden_size d_model embed_dim intermediate_size encoder_ffn_dim", WIDTH),
    **_each("out_hidden_size projection_dim output_dim", WIDTH),
    **_each("num_attention_heads num_heads num_key_value_heads encoder_attention_heads", 2),
}
# For an architecture whose config class comes with its checkpoints.
PLAIN = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 96,
    "max_position_embeddings": 128,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    "tie_word_embeddings": False,
    "pad_token_id": 0,
}
EXPERTS = {
    **_each("num_experts num_local_experts n_routed_experts", 4),
    **_each("num_shared_experts n_shared_experts n_group topk_group moe_layer_freq", 1),
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}

# Where transformers has the same model under another name.
REFERENCES = {
    "ExaoneMoEForCausalLM": "ExaoneMoeForCausalLM",
    "PhiMoEForCausalLM": "PhimoeForCausalLM",
    "MPTForCausalLM": "MptForCausalLM",
    "RWForCausalLM": "FalconForCausalLM",
    "StableLMEpochForCausalLM": "StableLmForCausalLM",
    "LLaMAForCausalLM": "LlamaForCausalLM",
}
# Where it computes the same from the same weights, as another model.
EQUIVALENTS = {
    "DeciLMForCausalLM": "LlamaForCausalLM",
    "MiMoForCausalLM": "Qwen2ForCausalLM",
    "OrionForCausalLM": "StableLmForCausalLM",
    "PanguEmbeddedForCausalLM": "LlamaForCausalLM",
    "Rnj1ForCausalLM": "Gemma3ForCausalLM",
}
REFERENCES |= EQUIVALENTS

_OLD = version("transformers").startswith("4.")
_V3_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_BAILING = {**EXPERTS, "use_bias": False, "use_qkv_bias": False, "embedding_dropout": 0.0}
_BAILING_HYBRID = {
    **_BAILING,
    **LATENT,
    "layer_group_size": 2,
    "short_conv_kernel_size": 4,
    "no_kda_lora": True,
    "moe_shared_expert_intermediate_size": 32,
    "model_type": "bailing_hybrid",
}
_CHATGLM = {"model_type": "chatglm", "original_rope": True, "kv_channels": 16}
_CHATGLM |= {"tie_word_embeddings": False}
_DECI_BLOCK = SimpleNamespace(
    attention=SimpleNamespace(no_op=False, n_heads_in_group=2),
    ffn=SimpleNamespace(no_op=False, ffn_mult=1.0),
)
_LONGCAT = {
    "hidden_size": 256,  # vLLM's kernel for identity experts skips anything narrower.
    "mla_scale_q_lora": True,
    "mla_scale_kv_lora": True,
    "zero_expert_num": 2,
    "zero_expert_type": "identity",
    "head_dim": LATENT["qk_rope_head_dim"],
    "num_hidden_layers": 2 * DEPTH,
    "saved": {"num_hidden_layers": DEPTH} if _OLD else {},  # Older vLLMs take it for the depth.
}
NGRAMS = {"ngram_vocab_size_ratio": 2, "emb_split_num": 2, "emb_neighbor_num": 3}
_MIMO_V2 = {
    **EXPERTS,
    **_V3_ROUTING,
    **_each("hybrid_layer_pattern moe_layer_freq", [0, 1, 1, 1]),
    **_each("head_dim v_head_dim swa_head_dim swa_v_head_dim", 16),
    **_each("swa_num_attention_heads swa_num_key_value_heads", 4),
    **_each("sliding_window sliding_window_size", 8),
    "layernorm_epsilon": 1e-5,
    "attention_bias": False,
}
_PANGU = {**EXPERTS, "router_enable_expert_bias": True, "sandwich_norm": True}


def _mrope(*sections, **others):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **others}
    return {"text_config": {"rope_parameters": rope, "head_dim": 16}}


_GLM4V = _mrope(2, 1, 1, partial_rotary_factor=0.5)
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8}

# Fields beyond those: mostly what published configs have, and transformers' defaults lack.
# A `model_type` names the config class where transformers has no model of that name.
FIELDS = {
    "AfmoeForCausalLM": {
        **EXPERTS,
        **_WINDOWS,
        "score_func": "sigmoid",
        "route_norm": True,
        "route_scale": 1.0,
        "mup_enabled": True,
        "num_dense_layers": 1,
        "global_attn_every_n_layers": 2,
    },
    **_each("BailingMoeForCausalLM BailingMoeV2ForCausalLM", _BAILING),
    **_each("ChatGLMModel ChatGLMForConditionalGeneration", _CHATGLM),
    "DeciLMForCausalLM": {
        "intermediate_size": 256,
        "class_fields": {"block_configs": [_DECI_BLOCK] * DEPTH},
    },
    "DeepseekForCausalLM": {**EXPERTS, "model_type": "deepseek"},
    "DeepseekV3ForCausalLM": _V3_ROUTING,
    "DomynEdgeForCausalLM": {
        "position_layers": ["rope", "nope"] * 2,
        "window_sizes": [[8, 0], [-1, 0]] * 2,
    },
    "ExaoneForCausalLM": {
        "model_type": "exaone",
        "activation_function": "silu",
        "layer_norm_epsilon": 1e-5,
    },
    **_each("FalconForCausalLM RWForCausalLM", {"ffn_hidden_size": 4 * WIDTH}),
    "Gemma4ForCausalLM": {
        **_WINDOWS,
        "global_head_dim": 16,
        "enable_moe_block": True,
        "attention_bias": False,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
        "hidden_activation": "gelu_pytorch_tanh",
    },
    "Glm4MoeForCausalLM": {"head_dim": 16},
    "Glm4MoeLiteForCausalLM": {**EXPERTS, **LATENT, **_V3_ROUTING, "first_k_dense_replace": 1},
    "HYV3ForCausalLM": {
        **EXPERTS,
        "first_k_dense_replace": 1,
        "expert_hidden_dim": 32,
        "route_norm": True,
        "qk_norm": True,
    },
    "IQuestCoderForCausalLM": {"model_type": "iquestcoder"},
    "InternLM3ForCausalLM": {"model_type": "internlm3"},
    "K2HorizonForCausalLM": {
        **EXPERTS,
        **_each("attention_bias moe_gate_bias query_key_norm", False),
        **_each("decoder_sparse_step layernorm_num_groups", 1),
        **_each("mova_num_experts mova_num_experts_per_tok", 0),
        "attention_gate_func": None,
        "mlp_only_layers": [0, 1],
        "rope_head_dim": 16,
        "router_scaling_factor": 1.0,
        "router_score_func": "sigmoid",
    },
    "GPTBigCodeForCausalLM": {"num_key_value_heads": 1},
    "PhiMoEForCausalLM": {"attention_bias": True, "lm_head_bias": True},
    **_each(
        "DeepseekV32ForCausalLM GlmMoeDsaForCausalLM",
        {**EXPERTS, **LATENT, **_V3_ROUTING, "dense": True},
    ),
    "LongcatFlashForCausalLM": _LONGCAT,
    "LongcatFlashNgramForCausalLM": {
        **{name: value for name, value in _LONGCAT.items() if name != "saved"},
        **NGRAMS,
        "model_type": "longcat_flash",
        "weights": "random",
        "dtype": "float32",
    },
    "Cohere2MoeForCausalLM": {
        **EXPERTS,
        **_WINDOWS,
        "tie_word_embeddings": True,
        "layer_norm_eps": 1e-5,
        "logit_scale": 1.0,
        "expert_selection_fn": "softmax",
        "num_shared_experts": 0,
    },
    "ExaoneMoEForCausalLM": {**EXPERTS, **_WINDOWS, "is_moe_layer": [False, True, True, True]},
    "HunYuanDenseV1ForCausalLM": {"use_qk_norm": True, "head_dim": 16},
    "HunYuanMoEV1ForCausalLM": {
        **_each("use_qk_norm use_mixed_mlp_moe", True),
        "head_dim": 16,
        "moe_intermediate_size": [96] * DEPTH,
        "num_shared_expert": [1] * DEPTH,
    },
    "HyperCLOVAXForCausalLM": {
        **_each("attention_multiplier embedding_multiplier logits_scaling", 0.5),
        "residual_multiplier": 0.5,
        "use_post_norm": True,
    },
    "JAISLMHeadModel": {
        "model_type": "jais",
        "mup_embeddings_scale": 1.0,
        "activation_function": "swiglu",
    },
    "MellumForCausalLM": {
        **EXPERTS,
        "layer_types": ["full_attention"] * DEPTH,
        "rope_parameters": {"full_attention": PLAIN["rope_parameters"]},
        "mlp_layer_types": ["sparse"] * DEPTH,
    },
    "MiniCPM3ForCausalLM": {**LATENT, "dim_model_base": WIDTH, "scale_depth": 1.4, "scale_emb": 12},
    "OrionForCausalLM": {"partial_rotary_factor": 1.0, "rms_norm_eps": 1e-5},
    "OlmoForCausalLM": {"num_key_value_heads": 4},
    "PhiForCausalLM": {"n_inner": 96, "num_key_value_heads": 4},
    "AXK1ForCausalLM": {**EXPERTS, **LATENT, **_V3_ROUTING},
    "DbrxForCausalLM": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 96, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "Dots1ForCausalLM": {**EXPERTS, **_V3_ROUTING},
    **_each("Grok1ForCausalLM Grok1ModelForCausalLM", EXPERTS),
    "QWenLMHeadModel": {"layer_norm_epsilon": 1e-5},
    **_each(
        "TeleChatForCausalLM TeleChat2ForCausalLM",
        {"n_head": 4, "n_layer": DEPTH, "ffn_hidden_size": 96, "layer_norm_epsilon": 1e-5},
    ),
    "TeleFLMForCausalLM": {
        "use_mup": True,
        "input_mult": 2.0,
        "output_mult": 1.0,
        "mup_scale_factor": 1.0,
    },
    **_each("MiMoV2FlashForCausalLM MiMoV2ForCausalLM", _MIMO_V2),
    "MiniCPMForCausalLM": {"dim_model_base": WIDTH, "scale_depth": 1.4, "scale_emb": 12},
    "MiniCPM5MoEForCausalLM": {"model_type": "minicpm5_moe"},
    "MiniMaxM2ForCausalLM": {**EXPERTS, **_V3_ROUTING, "rotary_dim": 16, "use_routing_bias": True},
    "MiniMaxM3SparseForCausalLM": {
        "model_type": "minimax_m3_vl_text",
        "saved_like": "minimax_m3_vl",
        "mlp_layer_types": ["dense", "sparse"] * 2,
        "shared_intermediate_size": 96,
        "rope_parameters": PLAIN["rope_parameters"] | {"partial_rotary_factor": 0.5},
    },
    "MistralLarge4ForCausalLM": {
        **EXPERTS,
        **LATENT,
        **_each("q_lora_rank topk_method", None),
        "model_type": "mistral_large_4",
        "scoring_func": "softmax",
        "ssmax_scaling": True,
        "nope_layer_flags": [False, True] * 2,
    },
    "MistralLarge3ForCausalLM": {
        **EXPERTS,
        **LATENT,
        "model_type": "deepseek_v3",
        "weights": "random",
    },
    "MuseGlimmerForCausalLM": {"model_type": "muse_glimmer_text"},
    "PanguProMoEV2ForCausalLM": _PANGU,
    "PanguUltraMoEForCausalLM": {**_PANGU, **LATENT, "model_type": "pangu_ultra_moe"},
    "Param2MoEForCausalLM": {
        **EXPERTS,
        "model_type": "param2moe",
        "score_function": "sigmoid",
        "class_fields": {"rope_theta": 1e4, **({"rope_scaling": None} if _OLD else {})},
    },
    "Plamo3ForCausalLM": {
        **_WINDOWS,
        "interleaved_sliding_window": [8, None] * 2,
        "rope_local_theta": 1e4,
    },
    "RicursiveForCausalLM": {"model_type": "ricursive"},
    "Rnj1ForCausalLM": {"layer_types": ["full_attention"] * DEPTH},
    "SarvamMLAForCausalLM": {**EXPERTS, **LATENT, "model_type": "sarvam_mla"}
    | ({"head_dim": 320, "q_lora_rank": None} if _OLD else {}),
    "SarvamMoEForCausalLM": {**_BAILING, "model_type": "sarvam_moe"},
    "SolarForCausalLM": {
        "bskcn_1": [1],
        "bskcn_2": [],
        "bskcn_3": [2],
        "bskcn_4": [],
        "bskcn_tv": [0.9, 0.8],
    },
    **_each("Qwen2VLForConditionalGeneration Qwen2_5_VLForConditionalGeneration", _mrope(2, 3, 3)),
    **_each("Qwen3VLForConditionalGeneration Qwen3VLMoeForConditionalGeneration", _mrope(4, 2, 2)),
    **_each("Glm4vForConditionalGeneration GlmOcrForConditionalGeneration", _GLM4V),
    "Glm4vMoeForConditionalGeneration": {**_GLM4V, "class_fields": {"use_qk_norm": False}},
    "Step3TextForCausalLM": {
        "model_type": "step3_text",
        "num_attention_groups": 1,
        "moe_layers_enum": "2,3",
        "share_q_dim": 32,
    },
    "Step3p5ForCausalLM": {
        **EXPERTS,
        "model_type": "step3p5",
        "num_attention_groups": 2,
        "moe_layers_enum": "2,3",
        "use_moe_router_bias": True,
        "need_fp32_gate": True,
        "norm_expert_weight": True,
    },
}

_HALF = {"layer_types": ["linear_attention", "full_attention"] * 2}
_GDN = {
    **_HALF,
    **_each("linear_key_head_dim linear_value_head_dim", 16),
    **_each("linear_num_key_heads linear_num_value_heads", 2),
}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}
_CONV = {
    "layer_types": ["conv", "full_attention"] * 2,
    "block_auto_adjust_ff_dim": False,
    "saved": {**_each("conv_dim block_dim", WIDTH), "block_ff_dim": 96},
}
_NEMOTRON_H = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "ME*-",
    "mamba_num_heads": 4,
    "mamba_head_dim": 32,
    "n_groups": 1,
    **_each("ssm_state_size chunk_size", 16),
}
FIELDS |= {
    **_each("Qwen3_5ForCausalLM Qwen3_5MoeForCausalLM", _GDN),
    "Qwen3NextForCausalLM": _GDN | {"linear_num_value_heads": 4},
    "OlmoHybridForCausalLM": _GDN | {"saved_as_built": True},
    **_each(
        "Qwen3_5ForConditionalGeneration Qwen3_5MoeForConditionalGeneration", {"text_config": _GDN}
    ),
    **_each("NemotronHForCausalLM NemotronHPuzzleForCausalLM", _NEMOTRON_H),
    "FalconH1ForCausalLM": {**_MAMBA, "mamba_d_ssm": 128},
    "BambaForCausalLM": {**_MAMBA, "attn_layer_indices": [1, 3]},
    "GraniteMoeHybridForCausalLM": {**_MAMBA, "layer_types": ["mamba", "attention"] * 2},
    **_each("Lfm2ForCausalLM Lfm2MoeForCausalLM Lfm3ForCausalLM", _CONV),
    "Zamba2ForCausalLM": {
        "layers_block_type": ["mamba", "hybrid"] * 2,
        "n_mamba_heads": 4,
        "mamba_d_state": 16,
        "chunk_size": 16,
        "num_key_value_heads": 4,
    },
    **_each(
        "Lfm2VlForConditionalGeneration Lfm3VlForConditionalGeneration",
        {"text_config": {"layer_types": _CONV["layer_types"]}, "class_fields": _CONV["saved"]},
    ),
    "BailingMoeV2_5ForCausalLM": {**_BAILING_HYBRID, "weights": "random"},
    "BailingMoeV3ForCausalLM": {**_BAILING_HYBRID, "head_dim": LATENT["qk_rope_head_dim"]},
    "KimiLinearForCausalLM": {
        **_HALF,
        "linear_head_dim": 16,
        "linear_num_heads": 2,
        "saved": {"mla_use_nope": True},
    },
}

_LOOPS = "it runs its layers several times, so a layer id names no one state"
_STREAMS = "it keeps several residual streams"
_NEWER = "it needs transformers 5"
_SPARSE = "its sparse attention does not run on the host"
_KERNELS = "its own kernels do not run on the host"

# Architectures that are not started, and why.
NOT_RUN = {
    **_each(
        "DoryForCausalLM HrmTextForCausalLM IQuestLoopCoderForCausalLM OuroForCausalLM", _LOOPS
    ),
    **_each("Gemma3nForCausalLM Gemma3nForConditionalGeneration", _STREAMS),
    **_each("HYV4ForCausalLM HYV4FlashForCausalLM Qwen4ExpForCausalLM", _STREAMS),
    **_each("DeepseekV4ForCausalLM Glm5NextForCausalLM Step5ForCausalLM", _SPARSE),
    **_each("FlintForCausalLM InklingForCausalLM InklingForConditionalGeneration", _KERNELS),
    "ArcticForCausalLM": _KERNELS,
    "UnlimitedOCR2TextForCausalLM": "it runs only in its wrapper, where vLLM refuses speculation",
    **({"Jais2ForCausalLM": _NEWER, "SmolLM3ForCausalLM": _NEWER} if _OLD else {}),
    "AliceAIForCausalLM": "vLLM refuses aux states for it",
    "ZayaForCausalLM": "vLLM refuses speculation for it",
    "GritLM": "it pools by default",
    "NanbeigeForCausalLM": "its code comes with its checkpoints",
}
NOT_RUN_BY_KIND = {"recurrent": "it has no attention layers"}
RECURRENT_LAYERS = "its recurrent layers did not run under speculation on the host"

_NO_INDEXER = "run without its indexer, which selects every token of a short context"
# What a verdict leaves out.
NOTES = {
    **{name: f"compared with {other}" for name, other in EQUIVALENTS.items()},
    **_each("DeepseekV32ForCausalLM GlmMoeDsaForCausalLM", _NO_INDEXER),
    **_each("NemotronLabsDiffusionForCausalLM NemotronLabsDiffusionModel", "autoregressive mode"),
    "MiniMaxM3SparseForCausalLM": "run without its sparse layers, from vLLM's code for NVIDIA, "
    "with torch in place of its norm and RoPE kernels",
    "MistralLarge4ForCausalLM": "run without its indexer or shared KV, from vLLM's code for "
    "NVIDIA, which only its test loads on the host",
    "LongcatFlashNgramForCausalLM": "it needs the patch `longcat-ngram-history`",
}

# Packages that refuse to be imported without a card, and the variant that is run.
VARIANTS = {"MistralLarge4ForCausalLM": ("vllm.models.mistral.mistral_large4", "nvidia.model")}

ENGINE_ARGUMENTS = {
    # Its router's bias has two names, and the loader misses one.
    "LagunaForCausalLM": {"model_loader_extra_config": {"enable_weights_track": False}},
}
