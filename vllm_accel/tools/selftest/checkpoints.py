"""Tiny targets and drafts with seeded random weights, at head sizes that every backend takes.

Each head can say only three tokens, and the context decides which. So an untrained draft is right
by chance, steps both accept and reject, and text repeats enough for lookup.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModel, logging

from vllm_accel.compat.configs import Fields

WIDTH, VOCABULARY, DEPTH, MLA_DEPTH, HEAD = 256, 512, 4, 2, 128
SPOKEN, MASK = [3, 77, 150], 511
AUX_LAYERS = [1, 2, 3]
DRAFT_TOKENS = 3
_LOGIT_SPREAD = 4

Shapes = Mapping[str, tuple[int, ...]]
_COMMON: Fields = {
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "vocab_size": VOCABULARY,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 4.0,  # Every pair turns fast, so each step attends to other keys.
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
}
_LLAMA = _COMMON | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": HEAD,
    "num_hidden_layers": 1,
    "torch_dtype": "float16",  # A 310P has no bfloat16.
}
_DEEPSEEK = _COMMON | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": WIDTH,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": HEAD,
    "qk_rope_head_dim": 64,
    "v_head_dim": HEAD,
    "num_hidden_layers": MLA_DEPTH,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": MLA_DEPTH + 1,
    "torch_dtype": "bfloat16",  # AITER's MLA has no float16.
}
# Each token goes to every expert, or rounding could change a route, and with it the logits.
_EXPERTS: Fields = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 4,
    "n_shared_experts": 1,
    "moe_intermediate_size": HEAD,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}
_GLM = _LLAMA | {
    "architectures": ["Glm4MoeForCausalLM"],
    "model_type": "glm4_moe",
    "partial_rotary_factor": 1.0,  # vllm-ascend misses any other under the newest transformers.
    "num_hidden_layers": DEPTH,
    "num_nextn_predict_layers": 1,
}
_TARGETS: dict[str, Fields] = {
    "dense": _LLAMA | {"num_hidden_layers": DEPTH},
    "moe": _GLM | _EXPERTS | {"first_k_dense_replace": DEPTH - 1},
    "mla": _DEEPSEEK,
    "mla-moe": _DEEPSEEK | _EXPERTS | {"first_k_dense_replace": MLA_DEPTH - 1},
}
_TABLES = {"embed_tokens": (VOCABULARY, WIDTH), "norm": (WIDTH,)}


def write_all(root: Path) -> None:
    """Write each target to a folder of its name, and each draft to one named after its method."""
    head, llama = {"lm_head": (VOCABULARY, WIDTH)}, _layer(_LLAMA)
    for name, config in (_TARGETS | {"draft_model": _LLAMA}).items():
        _save(root / name, config, {**_under("model", _decoder(config)), **head})

    eagle = {**_under("layers.0", llama), "fc": (WIDTH, 2 * WIDTH)}
    del eagle["layers.0.input_layernorm"]
    _save(root / "eagle", _LLAMA, eagle)

    combining = {"fc": (WIDTH, len(AUX_LAYERS) * WIDTH), "norm": (WIDTH,)}
    wide = {f"self_attn.{x}_proj": (llama[f"self_attn.{x}_proj"][0], 2 * WIDTH) for x in "qkv"}
    layer = _under("midlayer", {**llama, **wide, "hidden_norm": (WIDTH,)})
    eagle3 = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": VOCABULARY}
    ids = {"eagle_aux_hidden_state_layer_ids": AUX_LAYERS}
    _save(root / "eagle3", _LLAMA | eagle3 | ids, {**layer, **combining, **head})

    qwen3 = _LLAMA | {"model_type": "qwen3"}
    block = {**_under("layers.0", _layer(qwen3)), **combining, "hidden_norm": (WIDTH,)}
    own = {"target_layer_ids": [layer - 1 for layer in AUX_LAYERS], "mask_token_id": MASK}
    config = qwen3 | {"block_size": DRAFT_TOKENS + 1, "dflash_config": own}
    _save(root / "dflash", config | {"architectures": ["DFlashDraftModel"]}, block)
    config |= {"architectures": ["DSparkDraftModel"], "dflash_config": own | {"markov_rank": 16}}
    markov = {f"markov_head.markov_w{n}": (VOCABULARY, 16) for n in (1, 2)}
    _save(root / "dspark", config, {**block, **markov})


def prompts(lengths: Sequence[int]) -> list[list[int]]:
    seeded = torch.Generator().manual_seed(0)
    return [torch.randint(MASK, [length], generator=seeded).tolist() for length in lengths]


def cached_values(target: str) -> int:
    """Count the values that one token has in the KV cache, with a draft of one layer."""
    config = _TARGETS[target]
    latent = config.get("kv_lora_rank", 0) + config.get("qk_rope_head_dim", 0)
    return (config["num_hidden_layers"] + 1) * (latent or 2 * HEAD)


def _decoder(config: Fields) -> Shapes:
    depth: int = config["num_hidden_layers"]
    dense = _layer(config)
    sparse = {name: shape for name, shape in dense.items() if not name.startswith("mlp.")}
    count = config.get("n_routed_experts", 0)
    sparse |= {"mlp.gate": (count, WIDTH), "mlp.gate.e_score_correction_bias": (count,)}
    for expert in ("shared_experts", *(f"experts.{n}" for n in range(count))):
        mlp = {"gate_proj": (HEAD, WIDTH), "up_proj": (HEAD, WIDTH), "down_proj": (WIDTH, HEAD)}
        sparse |= _under(f"mlp.{expert}", mlp)
    shapes: dict[str, tuple[int, ...]] = {}
    for n in range(depth + config.get("num_nextn_predict_layers", 0)):
        is_dense = n < config.get("first_k_dense_replace", depth)
        shapes |= _under(f"layers.{n}", dense if is_dense else sparse)
    if "num_nextn_predict_layers" in config:
        mtp = {"enorm": (WIDTH,), "hnorm": (WIDTH,), "eh_proj": (WIDTH, 2 * WIDTH)}
        mtp |= {"shared_head.norm": (WIDTH,), "shared_head.head": (VOCABULARY, WIDTH)}
        shapes |= _under(f"layers.{depth}", mtp | {"embed_tokens": (VOCABULARY, WIDTH)})
    return {**shapes, **_TABLES}


def _layer(config: Fields) -> Shapes:
    """Ask transformers for the shapes of one decoder layer."""
    logging.set_verbosity_error()
    with torch.device("meta"):
        layer = AutoModel.from_config(AutoConfig.for_model(**config)).layers[0]
    return {name.removesuffix(".weight"): weight.shape for name, weight in layer.named_parameters()}


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _save(folder: Path, config: Fields, shapes: Shapes) -> None:
    seeded = torch.Generator().manual_seed(1)
    dtype = getattr(torch, config["torch_dtype"])
    weights = {
        name if name.endswith("bias") else f"{name}.weight": _weight(name, shape, seeded).to(dtype)
        for name, shape in shapes.items()
    }
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def _weight(name: str, shape: tuple[int, ...], seeded: torch.Generator) -> torch.Tensor:
    normal = torch.randn(shape, generator=seeded)
    if len(shape) == 1:
        return 1 + normal / 10
    if name.endswith("embed_tokens"):
        return normal / 4  # Faint, so that the context outweighs the last token.
    weight = normal * shape[1] ** -0.5
    if name.endswith("head"):
        spoken = weight[SPOKEN] * _LOGIT_SPREAD
        weight = torch.zeros(shape)
        weight[SPOKEN] = spoken - spoken.mean(dim=0)  # One of them is then above all the rest.
    if name.endswith("markov_w2"):
        weight[[token for token in range(VOCABULARY) if token not in SPOKEN]] = 0
    # Sharp attention, so that one wrong key shows.
    return weight * 2 if name.endswith(("q_proj", "q_b_proj")) else weight
