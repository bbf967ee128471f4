"""Tiny targets and drafts with seeded random weights, at head sizes that every backend takes.

Each head can say only three tokens, and the context decides which. So an untrained draft is right
by chance, steps both accept and reject, and text repeats enough for lookup.
"""

import json
from collections.abc import Mapping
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
    # No experts: their kernels are not ours, and refuse sizes as small as these.
    "first_k_dense_replace": MLA_DEPTH + 1,
    "torch_dtype": "bfloat16",  # AITER's MLA has no float16.
}
_TABLES = {"embed_tokens": (VOCABULARY, WIDTH), "norm": (WIDTH,)}


def write_all(root: Path) -> None:
    """Write each draft to a folder named after its method, and the targets to `dense` and `mla`."""
    head, llama = {"lm_head": (VOCABULARY, WIDTH)}, _layer(_LLAMA)
    for name, depth in (("dense", DEPTH), ("draft_model", 1)):
        body = _under("model", {**_layers(llama, depth), **_TABLES})
        _save(root / name, _LLAMA | {"num_hidden_layers": depth}, {**body, **head})

    mtp = {"enorm": (WIDTH,), "hnorm": (WIDTH,), "eh_proj": (WIDTH, 2 * WIDTH)}
    mtp |= {"shared_head.norm": (WIDTH,), "shared_head.head": (VOCABULARY, WIDTH)}
    mtp |= {"embed_tokens": (VOCABULARY, WIDTH)}
    layers = _layers(_layer(_DEEPSEEK), MLA_DEPTH + 1)
    latent = {**layers, **_under(f"layers.{MLA_DEPTH}", mtp), **_TABLES}
    _save(root / "mla", _DEEPSEEK, {**_under("model", latent), **head})

    eagle = {**_layers(llama, 1), "fc": (WIDTH, 2 * WIDTH)}
    del eagle["layers.0.input_layernorm"]
    _save(root / "eagle", _LLAMA, eagle)

    combining = {"fc": (WIDTH, len(AUX_LAYERS) * WIDTH), "norm": (WIDTH,)}
    wide = {f"self_attn.{x}_proj": (llama[f"self_attn.{x}_proj"][0], 2 * WIDTH) for x in "qkv"}
    layer = _under("midlayer", {**llama, **wide, "hidden_norm": (WIDTH,)})
    eagle3 = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": VOCABULARY}
    ids = {"eagle_aux_hidden_state_layer_ids": AUX_LAYERS}
    _save(root / "eagle3", _LLAMA | eagle3 | ids, {**layer, **combining, **head})

    qwen3 = _LLAMA | {"model_type": "qwen3"}
    block = {**_layers(_layer(qwen3), 1), **combining, "hidden_norm": (WIDTH,)}
    own = {"target_layer_ids": [layer - 1 for layer in AUX_LAYERS], "mask_token_id": MASK}
    config = qwen3 | {"block_size": DRAFT_TOKENS + 1, "dflash_config": own}
    _save(root / "dflash", config | {"architectures": ["DFlashDraftModel"]}, block)
    config |= {"architectures": ["DSparkDraftModel"], "dflash_config": own | {"markov_rank": 16}}
    markov = {f"markov_head.markov_w{n}": (VOCABULARY, 16) for n in (1, 2)}
    _save(root / "dspark", config, {**block, **markov})


def prompts() -> list[list[int]]:
    """Make prompts, of which the longest spans the blocks of any backend, and is read in chunks."""
    seeded = torch.Generator().manual_seed(0)
    return [torch.randint(MASK, [length], generator=seeded).tolist() for length in (43, 17, 131)]


def _layer(config: Fields) -> Shapes:
    """Ask transformers for the shapes of one decoder layer."""
    logging.set_verbosity_error()
    with torch.device("meta"):
        layer = AutoModel.from_config(AutoConfig.for_model(**config)).layers[0]
    return {name.removesuffix(".weight"): weight.shape for name, weight in layer.named_parameters()}


def _layers(layer: Shapes, depth: int) -> Shapes:
    return {f"layers.{n}.{name}": shape for n in range(depth) for name, shape in layer.items()}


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
        weight[[token for token in range(VOCABULARY) if token not in SPOKEN]] = 0
    # Sharp attention, so that one wrong key shows.
    return weight * 2 if name.endswith(("q_proj", "q_b_proj")) else weight
