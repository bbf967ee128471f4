"""A small config of each family of models that the vendors' recipes serve, and drafts for them.

They have heads and experts enough for any recipe's parallel sizes, and no weights.
"""

import json
import re
import zlib

from tests.support.line import LINE

SMALL = {
    "hidden_size": 1024,
    "intermediate_size": 1024,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 4096,
    "max_position_embeddings": 1 << 21,
    "torch_dtype": "bfloat16",
}
MOE = dict.fromkeys(("num_experts", "n_routed_experts", "num_local_experts"), 256)
MOE |= {"num_experts_per_tok": 8, "moe_intermediate_size": 128}
PRO = {name: 384 for name in MOE if name.endswith("experts")}
MLA = {"q_lora_rank": 256, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
MLA |= {"v_head_dim": 128, "num_key_value_heads": 64, "head_dim": 64} | MOE
SPARSE = MLA | {"index_topk": 2048, "index_n_heads": 32, "index_head_dim": 128}
NOPE = {"qk_rope_head_dim": 0}
MTP = {"num_nextn_predict_layers": 1}
GDN = {"mtp_num_hidden_layers": 1, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
DSPARK = {"dspark_target_layer_ids": [1, 3, 5], "dspark_block_size": 5, "dspark_markov_rank": 64}
DSPARK |= {"dspark_noise_token_id": 1, "dspark_n_routed_experts": 128}
V4 = MOE | MTP | DSPARK | {"num_key_value_heads": 1, "head_dim": 512, "index_topk": 512}
ENGRAM = {"engram_layer_ids": [1]}
QWEN3_MOE = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
# vllm-ascend 0.23 comes with transformers 5, and the tests have 4 there, which lacks this type.
GLM5 = "glm_moe_dsa" if LINE >= "0.35" else "deepseek_v32"
PLE = {"ple_layer_ids": [2], "eos_token_id": 1}
DFLY = {"dfly_num_hidden_layers": 1, "dfly_mask_token_id": 1, "dfly_target_index_layer": 3}
DFLY |= {"dfly_target_kv_layers": [3], "engram_layer_head_vocab_sizes": {"1": [[97] * 8] * 2}}
ASR = {"transf_decoder": {"config_dict": {"num_attention_heads": 8, "hidden_size": 1024}}}
ASR |= {"encoder": {"n_heads": 8}, "max_position_embeddings": 1024}


def _v4(depth):
    return V4 | {"compress_ratios": [(4, 128)[n % 2] for n in range(depth)] + [0]}


def _kimi_k3(depth):
    full = list(range(4, depth + 1, 4))
    linear = {"full_attn_layers": full, "kda_layers": sorted({*range(1, depth + 1)} - {*full})}
    linear |= {"head_dim": 128, "num_heads": 64, "short_conv_kernel_size": 4}
    return MLA | {"linear_attn_config": linear, "num_experts_per_token": 8}


# By the first pattern in a page's or model's name: the architecture, the model type, and the
# decoder's fields. A last word tells the part of the config that has those.
FAMILIES = {
    "DeepSeek-V4.1": ("DeepseekV41ForCausalLM", "deepseek_v41", V4 | ENGRAM, "text"),
    "DeepSeek-V4-Pro": ("DeepseekV4ForCausalLM", "deepseek_v4", lambda d: _v4(d) | PRO),
    "DeepSeek-V4": ("DeepseekV4ForCausalLM", "deepseek_v4", _v4),
    "DeepSeek-V3.2": ("DeepseekV32ForCausalLM", "deepseek_v32", SPARSE | MTP),
    "DeepSeek-(V3|R1)": ("DeepseekV3ForCausalLM", "deepseek_v3", MLA | MTP),
    "DeepSeekOCR": ("DeepseekOCR2ForCausalLM", "deepseek_vl_v2", MOE, "language"),
    "GLM5.3-Flash": ("Glm5NextForConditionalGeneration", "glm5_next", SPARSE | MTP | NOPE, "text"),
    "GLM-?5": ("GlmMoeDsaForCausalLM", GLM5, SPARSE | MTP),
    "GLM4": ("Glm4MoeForCausalLM", "glm4_moe", MOE | MTP),
    "HY4-Flash": ("HYV4FlashForCausalLM", "hy_v4_flash", SPARSE | ENGRAM | DFLY),
    "Hy4": ("HYV4ForCausalLM", "hy_v4", SPARSE | MTP),
    "Hy3": ("HYV3ForCausalLM", "hy_v3", MOE | MTP),
    "Hunyuan": ("HunYuanMoEV1ForCausalLM", "hunyuan_v1_moe", MOE),
    "Kimi-K3.1": ("KimiK31ForConditionalGeneration", "kimi_k31", _kimi_k3, "text"),
    "Kimi-K3": ("KimiK3ForConditionalGeneration", "kimi_k3", _kimi_k3, "text"),
    r"Kimi-K2\.": ("KimiK25ForConditionalGeneration", "kimi_k25", MLA, "text"),
    "Kimi-K2": ("DeepseekV3ForCausalLM", "kimi_k2", MLA),
    "MiniMax-M3": ("MiniMaxM3SparseForConditionalGeneration", "minimax_m3_vl", MOE, "text"),
    "MiniMax-M2": ("MiniMaxM2ForCausalLM", "minimax_m2", MOE),
    "Qwen4": ("Qwen4MoeForConditionalGeneration", "qwen4_moe", MOE | GDN, "text"),
    "Flash-Next": ("Qwen4ExpForConditionalGeneration", "qwen4_exp", MOE | GDN | PLE, "text"),
    r"Qwen3\.\d.*-A\d": ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", MOE | GDN, "text"),
    r"Qwen3\.\d": ("Qwen3_5ForConditionalGeneration", "qwen3_5", GDN, "text"),
    "Qwen3-Next": ("Qwen3NextForCausalLM", "qwen3_next", MOE | MTP),
    "Qwen3-Omni": ("Qwen3OmniMoeForConditionalGeneration", "qwen3_omni_moe", MOE, "thinker"),
    "Qwen3-ASR": ("Qwen3ASRForConditionalGeneration", "qwen3_asr", {}, "thinker"),
    r"Qwen3-VL.*-A\d": ("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", MOE, "text"),
    "Qwen3?-VL": ("Qwen3VLForConditionalGeneration", "qwen3_vl", {}, "text"),
    r"Qwen3.*-A\d": ("Qwen3MoeForCausalLM", "qwen3_moe", MOE),
    "Qwen3": ("Qwen3ForCausalLM", "qwen3", {}),
    "Qwen2.5-VL": ("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl", {}),
    "Qwen2.5-Math-RM": ("Qwen2ForRewardModel", "qwen2", {}),
    "LLaVA": ("LlavaOnevisionForConditionalGeneration", "llava_onevision", {}, "text"),
    "Qwen2.5": ("Qwen2ForCausalLM", "qwen2", {}),
    "Step-5": ("Step5ForCausalLM", "step5", MOE | MTP | {"max_seq_len": 1 << 21}),
    "Dots3": ("Dots3NoteForCausalLM", "dots3_note", MLA | MTP),
    "Gemma4": (
        "Gemma4ForConditionalGeneration",
        "gemma4",
        MOE | {"enable_moe_block": True},
        "text",
    ),
    "Muse-Glimmer": ("MuseGlimmerForConditionalGeneration", "muse_glimmer", {}, "text"),
    "Cohere": ("CohereAsrForConditionalGeneration", "cohere_asr", ASR),
    "SigLIP": ("SiglipModel", "siglip", {}, "text"),
    r"InternVL.*-A\d": ("InternVLForConditionalGeneration", "internvl", MOE | QWEN3_MOE, "text"),
    "InternVL": ("InternVLForConditionalGeneration", "internvl", {}, "text"),
    "PaddleOCR": ("PaddleOCRVLForConditionalGeneration", "paddleocr_vl", {}),
    "Minitron": ("NemotronForCausalLM", "nemotron", {}),
    "Mixtral": ("MixtralForCausalLM", "mixtral", MOE),
    "gpt-oss": ("GptOssForCausalLM", "gpt_oss", MOE),
}
BLOCK = {"model_type": "qwen3", "num_hidden_layers": 2, "block_size": 16}
BLOCK_IDS = {"target_layer_ids": [1, 3, 5], "mask_token_id": 1}
DRAFTS = {
    "eagle3": {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"},
    "dflash": {"architectures": ["DFlashDraftModel"], **BLOCK, "dflash_config": BLOCK_IDS},
    "dspark": {"architectures": ["Qwen3DSparkModel"], **BLOCK, **BLOCK_IDS, "markov_rank": 64},
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# By --quantization, where vLLM reads the rest from the checkpoint.
QUANTIZED = {
    "deepseek_v4_fp8": FP8,
    "mxfp8": {"quant_method": "mxfp8"},
    "compressed-tensors": {"quant_method": "compressed-tensors", "format": "dense", "ignore": []},
}
# The class that a checkpoint brings along, where neither vLLM nor transformers has one.
REMOTE_CODE = """from transformers import PretrainedConfig

class Config(PretrainedConfig):
    model_type = "{}"
"""
WITH_REMOTE_CODE = ("minimax_m2", "paddleocr_vl")


def target(root, name, depth, quantization=None):
    """Write the config of the family that `name` is of."""
    family = next(family for pattern, family in FAMILIES.items() if re.search(pattern, name, re.I))
    architecture, model_type, fields, *nesting = family
    config = SMALL | {"num_hidden_layers": depth} | (fields(depth) if callable(fields) else fields)
    if nesting:
        config = {"language_config" if nesting == ["language"] else "text_config": config}
    if nesting == ["thinker"]:
        config = {"thinker_config": config}
    config |= {"architectures": [architecture], "model_type": model_type, "torch_dtype": "bfloat16"}
    if quantization in QUANTIZED:
        config["quantization_config"] = QUANTIZED[quantization]
    folder = root / f"{architecture}-{zlib.crc32(json.dumps(config).encode())}"
    if model_type in WITH_REMOTE_CODE:
        config["auto_map"] = {"AutoConfig": "configuration.Config"}
        _write(folder, "configuration.py", REMOTE_CODE.format(model_type))
    if model_type == "minimax_m3_vl":
        draft(folder / "dspark", "dspark")
    return _write(folder, "config.json", json.dumps(config))


def draft(folder, method):
    config = SMALL | {"num_hidden_layers": 1} | DRAFTS[method]
    return _write(folder, "config.json", json.dumps(config))


def _write(folder, name, text):
    folder.mkdir(exist_ok=True, parents=True)
    (folder / name).write_text(text)
    return folder
