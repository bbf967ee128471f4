"""Tiny targets whose caches differ from a plain Llama's."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support import targets
from tests.support.cache import built_once
from tests.support.generated import ROOT
from tests.support.targets import COMMON, CONFIGS, DEPTH, WIDTH, Target, tiny

_WINDOWS = {
    "sliding_window": 8,
    "layer_types": (["sliding_attention"] * 3 + ["full_attention"]) * (DEPTH // 4),
}
WINDOWS = CONFIGS["llama"] | _WINDOWS
LFM2 = COMMON | {
    "architectures": ["Lfm2ForCausalLM"],
    "model_type": "lfm2",
    "num_key_value_heads": 2,
    "layer_types": ["conv", "conv", "full_attention", "conv"] * (DEPTH // 4),
    "conv_dim": WIDTH,
    "block_dim": WIDTH,
    "block_ff_dim": COMMON["intermediate_size"],
    "block_auto_adjust_ff_dim": False,
    "tie_word_embeddings": True,
}
_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128}
_INDEXER = {"index_topk": 2048, "index_n_heads": 4, "index_head_dim": 128}
# vLLM makes up the weights of these.
CONFIG_ONLY = {
    "qwen3-next": COMMON
    | {
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "num_key_value_heads": 2,
        "head_dim": 128,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
    "deepseek-v32": CONFIGS["deepseek-v3"]
    | _LATENT
    | _INDEXER
    | {"architectures": ["DeepseekV32ForCausalLM"]},
    "deepseek-v4": CONFIGS["deepseek-v3"]
    | _INDEXER
    | {
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "num_hidden_layers": 4,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "index_topk": 512,
        "o_groups": 2,
        "o_lora_rank": 32,
        "sliding_window": 128,
        "compress_ratios": [0, 4, 128, 4],
        "compress_rope_theta": 160000.0,
        "num_hash_layers": 1,
        "hc_mult": 4,
        "hc_eps": 1e-6,
        "hc_sinkhorn_iters": 20,
        "scoring_func": "sqrtsoftplus",
        "swiglu_limit": 10.0,
    },
    "minimax-m3": COMMON
    | {
        "architectures": ["MiniMaxM3SparseForCausalLM"],
        "model_type": "minimax_m3_vl_text",
        "num_key_value_heads": 1,
        "head_dim": 128,
        "index_n_heads": 1,
        "dense_intermediate_size": 96,
        "mlp_layer_types": ["dense"] * DEPTH,
        "layer_types": ["full_attention"] * (DEPTH - 1) + ["minimax_m3_sparse"],
    },
    "llama-c8": CONFIGS["llama"],
}


def target(name):
    if name in CONFIGS:
        return tiny(name)

    def build(folder):
        command = [targets._python_with_transformers_5(), "-m", __name__, folder]
        subprocess.run(command, check=True, cwd=ROOT)

    return Target(name, built_once("ascend-targets", Path(__file__).read_text(), build) / name)


def _describe_as_c8(folder):
    """ModelSlim's description of unquantised weights beside an int8 cache."""
    from safetensors.torch import load_file

    names = load_file(tiny("llama").path / "model.safetensors")
    description = dict.fromkeys(names, "FLOAT") | {"kv_cache_type": "C8"}
    for layer in range(DEPTH):
        for part in ("k_proj", "v_proj"):
            for kind in ("scale", "offset"):
                description[f"model.layers.{layer}.self_attn.{part}.kv_cache_{kind}"] = "C8"
    (folder / "quant_model_description.json").write_text(json.dumps(description))


def _build(folder):
    import torch
    from transformers import Lfm2Model

    from tests.support.build_targets import build

    torch.set_grad_enabled(False)
    Lfm2Model.norm = property(lambda model: model.embedding_norm)
    build(LFM2, folder / "lfm2")
    # transformers' Llama has no windows. Its Ministral is the same model with them.
    build(WINDOWS | {"model_type": "ministral"}, folder / "windows")
    for name, config in (CONFIG_ONLY | {"windows": WINDOWS}).items():
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "config.json").write_text(json.dumps(config))
    _describe_as_c8(folder / "llama-c8")


if __name__ == "__main__":
    _build(Path(sys.argv[1]))
