"""Checkpoints of real size that take no room: a true header, and a hole for the data."""

import json
import math
import struct

from tests.methods.eagle.published import write

_BYTES = {"BF16": 2, "I64": 8, "I32": 4, "F32": 4, "F8_E4M3": 1, "I8": 1}
PRUNED = 32000


def save(file, tensors, first_bytes=b""):
    """`tensors` has a type and a shape for each name."""
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * _BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text + first_bytes)
        stream.truncate(8 + len(text) + end)


def draft_config(**changes):
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 1,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 128256,
        "draft_vocab_size": PRUNED,
        "max_position_embeddings": 262144,
        "torch_dtype": "bfloat16",
    } | changes


def draft(folder, config, dtype="BF16"):
    width = config["hidden_size"]
    tensors = {
        "d2t": ("I64", [PRUNED]),
        "fc.weight": (dtype, [width, 3 * width]),
        "lm_head.weight": ("BF16", [PRUNED, width]),
        "norm.weight": ("BF16", [width]),
        "midlayer.hidden_norm.weight": ("BF16", [width]),
        **_layer("midlayer", config, 2 * width, dtype),
    }
    write(folder, config)
    save(folder / "model.safetensors", tensors, struct.pack("<q", 1) * PRUNED)
    return str(folder)


def target(folder, config, dtype="BF16"):
    """A Llama, in two shards."""
    table = "BF16", [config["vocab_size"], config["hidden_size"]]
    layers = {}
    for index in range(config["num_hidden_layers"]):
        layers |= _layer(f"model.layers.{index}", config, config["hidden_size"], dtype)
    write(folder, config)
    save(folder / "a.safetensors", {"model.embed_tokens.weight": table, "lm_head.weight": table})
    save(folder / "b.safetensors", layers)
    return str(folder)


def _layer(prefix, config, inputs, dtype):
    width, inner = config["hidden_size"], config["intermediate_size"]
    query, key = (config[f"num_{n}_heads"] * config["head_dim"] for n in ("attention", "key_value"))
    matrices = {
        "self_attn.q_proj": [query, inputs],
        "self_attn.k_proj": [key, inputs],
        "self_attn.v_proj": [key, inputs],
        "self_attn.o_proj": [width, query],
        "mlp.gate_proj": [inner, width],
        "mlp.up_proj": [inner, width],
        "mlp.down_proj": [width, inner],
    }
    norms = {f"{name}_layernorm": ("BF16", [width]) for name in ("input", "post_attention")}
    tensors = {name: (dtype, shape) for name, shape in matrices.items()} | norms
    return {f"{prefix}.{name}.weight": tensor for name, tensor in tensors.items()}
