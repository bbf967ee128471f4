"""Tiny targets and drafts with seeded random weights, at head sizes that every backend takes.

Each head can say only three tokens, and the context decides which. So an untrained draft is right
by chance, steps both accept and reject, and text repeats enough for lookup.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file

from vllm_accel.compat.configs import Fields

WIDTH, VOCABULARY, DEPTH, MLA_DEPTH, HEAD = 256, 512, 4, 2, 128
SPOKEN, MASK = [3, 77, 150], 511
AUX_LAYERS = [1, 2, 3]
DRAFT_TOKENS = 3
_LOGIT_SPREAD = 4
_MLA_HEADS, _RANK, _ROPE = 16, 512, 64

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
    "num_attention_heads": _MLA_HEADS,
    "num_key_value_heads": _MLA_HEADS,
    "q_lora_rank": WIDTH,
    "kv_lora_rank": _RANK,
    "qk_nope_head_dim": HEAD,
    "qk_rope_head_dim": _ROPE,
    "v_head_dim": HEAD,
    "num_hidden_layers": MLA_DEPTH,
    "num_nextn_predict_layers": 1,
    # No experts: their kernels are not ours, and refuse sizes as small as these.
    "first_k_dense_replace": MLA_DEPTH + 1,
    "torch_dtype": "bfloat16",  # AITER's MLA has no float16.
}
_TABLES = {"embed_tokens": (VOCABULARY, WIDTH), "norm": (WIDTH,)}


def write_all(root: Path) -> None:
    """Each in a folder that has the name of its method, or `dense` or `mla` for the targets."""
    head = {"lm_head": (VOCABULARY, WIDTH)}
    for name, depth in (("dense", DEPTH), ("draft_model", 1)):
        body = _under("model", {**_layers(_attention(WIDTH), depth), **_TABLES})
        _save(root / name, _LLAMA | {"num_hidden_layers": depth}, {**body, **head})

    mtp = {"enorm": (WIDTH,), "hnorm": (WIDTH,), "eh_proj": (WIDTH, 2 * WIDTH)}
    mtp |= {"shared_head.norm": (WIDTH,), "shared_head.head": (VOCABULARY, WIDTH)}
    mtp |= {"embed_tokens": (VOCABULARY, WIDTH)}
    latent = {**_layers(_latent(), MLA_DEPTH + 1), **_under(f"layers.{MLA_DEPTH}", mtp), **_TABLES}
    _save(root / "mla", _DEEPSEEK, {**_under("model", latent), **head})

    eagle = {**_layers(_attention(WIDTH), 1), "fc": (WIDTH, 2 * WIDTH)}
    del eagle["layers.0.input_layernorm"]
    _save(root / "eagle", _LLAMA, eagle)

    combining = {"fc": (WIDTH, len(AUX_LAYERS) * WIDTH), "norm": (WIDTH,)}
    layer = _under("midlayer", {**_layer(_attention(2 * WIDTH)), "hidden_norm": (WIDTH,)})
    eagle3 = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": VOCABULARY}
    ids = {"eagle_aux_hidden_state_layer_ids": AUX_LAYERS}
    _save(root / "eagle3", _LLAMA | eagle3 | ids, {**layer, **combining, **head})

    normed = {**_attention(WIDTH), "q_norm": (HEAD,), "k_norm": (HEAD,)}
    block = {**_layers(normed, 1), **combining, "hidden_norm": (WIDTH,)}
    own = {"target_layer_ids": [each - 1 for each in AUX_LAYERS], "mask_token_id": MASK}
    config = _LLAMA | {"model_type": "qwen3", "block_size": DRAFT_TOKENS + 1, "dflash_config": own}
    _save(root / "dflash", config | {"architectures": ["DFlashDraftModel"]}, block)
    config |= {"architectures": ["DSparkDraftModel"], "dflash_config": own | {"markov_rank": 16}}
    markov = {f"markov_head.markov_w{each}": (VOCABULARY, 16) for each in (1, 2)}
    _save(root / "dspark", config, {**block, **markov})


def prompts() -> list[list[int]]:
    """The longest spans the blocks of any backend, and is read in chunks."""
    seeded = torch.Generator().manual_seed(0)
    return [torch.randint(MASK, [length], generator=seeded).tolist() for length in (43, 17, 131)]


def _attention(inputs: int) -> Shapes:
    sizes = {"q_proj": (2 * HEAD, inputs), "k_proj": (HEAD, inputs), "v_proj": (HEAD, inputs)}
    return sizes | {"o_proj": (WIDTH, 2 * HEAD)}


def _latent() -> Shapes:
    heads, rank, rope = _MLA_HEADS, _RANK, _ROPE
    return {
        "q_a_proj": (WIDTH, WIDTH),
        "q_a_layernorm": (WIDTH,),
        "q_b_proj": (heads * (HEAD + rope), WIDTH),
        "kv_a_proj_with_mqa": (rank + rope, WIDTH),
        "kv_a_layernorm": (rank,),
        "kv_b_proj": (heads * 2 * HEAD, rank),
        "o_proj": (WIDTH, heads * HEAD),
    }


def _layer(attention: Shapes) -> Shapes:
    mlp = {f"mlp.{part}_proj": (WIDTH, WIDTH) for part in ("gate", "up", "down")}
    norms = {f"{place}_layernorm": (WIDTH,) for place in ("input", "post_attention")}
    return {**_under("self_attn", attention), **mlp, **norms}


def _layers(attention: Shapes, depth: int) -> Shapes:
    return {f"layers.{n}.{k}": v for n in range(depth) for k, v in _layer(attention).items()}


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _save(folder: Path, config: Fields, shapes: Shapes) -> None:
    seeded = torch.Generator().manual_seed(1)
    dtype = getattr(torch, config["torch_dtype"])
    weights = {f"{n}.weight": _weight(n, shape, seeded).to(dtype) for n, shape in shapes.items()}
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
        weight[[each for each in range(VOCABULARY) if each not in SPOKEN]] = 0
    # Sharp attention, so that one wrong key shows.
    return weight * 2 if name.endswith(("q_proj", "q_b_proj")) else weight
