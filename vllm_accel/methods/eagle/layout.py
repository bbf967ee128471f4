"""The tensors that a draft's config implies, and the config that its tensors imply."""

import re
from collections.abc import Mapping

from vllm_accel import methods
from vllm_accel.compat.configs import Fields
from vllm_accel.methods.eagle import fields

Shape = tuple[int, ...]
FIRST_ATTENTION = "layers.0.self_attn"
# The defaults of transformers' config classes.
_DENSE_DEFAULTS = {"num_attention_heads": 32}
_MLA_DEFAULTS = {
    "num_attention_heads": 128,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}


def unwrapped(name: str) -> str:
    """Drop the names of the modules that held the draft while it was trained."""
    return re.sub(r"^((model|draft_model|module|_orig_mod)\.)+", "", name)


def canonical(name: str) -> str:
    return unwrapped(name).replace("midlayer.", "layers.0.")


def method(shapes: Mapping[str, Shape]) -> methods.Method | None:
    """Tell which method such tensors serve. Names decide, since they outlast packing."""
    if not is_known(shapes) or "hidden_norm.weight" in shapes:  # The second is DFlash's.
        return None
    query, output = (shapes.get(f"{FIRST_ATTENTION}.{part}_proj.weight", ()) for part in "qo")
    reads_two = len(query) == len(output) == 2 and query[1] == 2 * output[0]
    if reads_two or "layers.0.hidden_norm.weight" in shapes:
        return methods.EAGLE3
    if any(name.startswith("fc.") for name in shapes):
        return methods.EAGLE
    return methods.DRAFT_MODEL if any(name.startswith("embed_tokens.") for name in shapes) else None


def is_known(shapes: Mapping[str, Shape]) -> bool:
    return any(name.startswith(f"{FIRST_ATTENTION}.") for name in shapes)


def implied_fields(config: Fields, shapes: Mapping[str, Shape]) -> Fields:
    """Return the settings on which the tensors disagree with `config`."""

    def rows(name: str) -> int:
        return next(iter(shapes.get(f"{name}.weight", ())), 0)

    layers = {match[1] for name in shapes if (match := re.match(r"layers\.(\d+)\.", name))}
    whole_head = config.get("vocab_size") if "d2t" not in shapes else 0
    sizes = {
        "hidden_size": rows(f"{FIRST_ATTENTION}.o_proj"),
        "intermediate_size": rows("layers.0.mlp.gate_proj"),
        "num_hidden_layers": len(layers),
        "vocab_size": rows("embed_tokens"),
        "draft_vocab_size": rows("lm_head") or whole_head,
        "q_lora_rank": rows(f"{FIRST_ATTENTION}.q_a_proj"),
        "kv_lora_rank": rows(f"{FIRST_ATTENTION}.kv_a_layernorm"),
    }
    flags = {
        "norm_before_fc": "input_norm.weight" in shapes,
        "fc_norm": "fc_norm.0.weight" in shapes,
        "mlp_bias": "layers.0.mlp.down_proj.bias" in shapes,
    }
    standing = dict(config)
    standing["draft_vocab_size"] = config.get("draft_vocab_size") or config.get("vocab_size")
    changes: Fields = {}
    if not fields.is_mla(config):
        heads = _with_defaults(config)["num_attention_heads"]
        head_dim = _exactly(rows(f"{FIRST_ATTENTION}.q_proj"), heads)
        key_heads = _exactly(rows(f"{FIRST_ATTENTION}.k_proj"), head_dim)
        sizes |= {"head_dim": head_dim, "num_key_value_heads": key_heads}
        standing["head_dim"] = config.get("head_dim") or _exactly(sizes["hidden_size"] or 0, heads)
        standing["num_key_value_heads"] = config.get("num_key_value_heads") or heads
        flags["attention_bias"] = any(
            f"{FIRST_ATTENTION}.{part}_proj.bias" in shapes for part in ("q", "qkv")
        )
        normed = f"{FIRST_ATTENTION}.q_norm.weight" in shapes
        if normed != (fields.architecture(config) == fields.QWEN3):
            changes["architectures"] = [fields.QWEN3 if normed else fields.LLAMA]
        if not normed:
            flags["use_qk_norm"] = False
    if "lm_head.weight" in shapes:
        flags["tie_word_embeddings"] = False
    changes |= {key: size for key, size in sizes.items() if size and size != standing.get(key)}
    changes |= {key: value for key, value in flags.items() if value != bool(config.get(key))}
    if "num_hidden_layers" in changes and config.get("layer_types"):
        changes["layer_types"] = config["layer_types"][: len(layers)]
    return changes


def layer_shapes(config: Fields, fused: bool) -> dict[str, Shape]:
    """List the layers' and the final norm's shapes. `fused` is for vLLM's merged projections."""
    config = _with_defaults(config)
    width, inner = config.get("hidden_size") or 0, config.get("intermediate_size") or 0
    widening = {"gate_up": 2 * inner} if fused else {"gate": inner, "up": inner}
    mlp: dict[str, Shape] = {f"{part}_proj": (rows, width) for part, rows in widening.items()}
    mlp["down_proj"] = (width, inner)
    shapes: dict[str, Shape] = {"norm.weight": (width,)}
    for index in range(config["num_hidden_layers"]):
        inputs = width if index else 2 * width  # The first reads the embedding beside the state.
        uses_mla = fields.is_mla(config)
        attention = _mla(config, inputs) if uses_mla else _dense(config, inputs, fused)
        blocks = {"self_attn": (attention, "attention_bias"), "mlp": (mlp, "mlp_bias")}
        for block, (parts, bias) in blocks.items():
            for part, shape in parts.items():
                shapes[f"layers.{index}.{block}.{part}.weight"] = shape
                if config.get(bias) and len(shape) == 2 and not uses_mla:
                    shapes[f"layers.{index}.{block}.{part}.bias"] = shape[:1]
        for norm in ("hidden_norm", "input_layernorm", "post_attention_layernorm"):
            shapes[f"layers.{index}.{norm}.weight"] = (width,)
    return shapes


def _dense(config: Fields, inputs: int, fused: bool) -> dict[str, Shape]:
    width, heads = config.get("hidden_size") or 0, config["num_attention_heads"]
    size = config.get("head_dim") or width // heads
    query, key = heads * size, (config.get("num_key_value_heads") or heads) * size
    rows = {"qkv": query + 2 * key} if fused else {"q": query, "k": key, "v": key}
    shapes: dict[str, Shape] = {f"{part}_proj": (count, inputs) for part, count in rows.items()}
    if fields.architecture(config) == fields.QWEN3:
        shapes |= {"q_norm": (size,), "k_norm": (size,)}
    return shapes | {"o_proj": (width, query)}


def _mla(config: Fields, inputs: int) -> dict[str, Shape]:
    heads, rank = config["num_attention_heads"], config.get("kv_lora_rank") or 0
    plain, rotary, value = (config[f"{part}_head_dim"] for part in ("qk_nope", "qk_rope", "v"))
    query, query_rank = heads * (plain + rotary), config.get("q_lora_rank")
    shapes: dict[str, Shape] = {
        "kv_a_proj_with_mqa": (rank + rotary, inputs),
        "kv_a_layernorm": (rank,),
        "kv_b_proj": (heads * (plain + value), rank),
        "o_proj": (config.get("hidden_size") or 0, heads * value),
    }
    if not query_rank:
        return shapes | {"q_proj": (query, inputs)}
    return shapes | {
        "q_a_proj": (query_rank, inputs),
        "q_a_layernorm": (query_rank,),
        "q_b_proj": (query, query_rank),
    }


def _with_defaults(config: Fields) -> Fields:
    uses_mla = fields.is_mla(config)
    defaults = _MLA_DEFAULTS if uses_mla else _DENSE_DEFAULTS
    return {**config, **{key: config.get(key) or value for key, value in defaults.items()}}


def _exactly(total: int, parts: int) -> int:
    """Divide, or return 0 where that leaves a remainder."""
    return total // parts if parts and total % parts == 0 else 0
