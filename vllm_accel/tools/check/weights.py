"""How much a target's weights take once loaded: from their headers, or else from its config."""

import fnmatch
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from vllm_accel.checkpoint import CheckpointError, formats, json_files
from vllm_accel.checkpoint.formats import TensorInfo
from vllm_accel.checkpoint.sources import Source
from vllm_accel.compat.configs import Fields
from vllm_accel.methods.mtp_head import belongs_to_head
from vllm_accel.tools.check.memory import Weights

if TYPE_CHECKING:
    from vllm.config import ModelConfig

ASCEND_DESCRIPTION = "quant_model_description.json"
_EXPERT = re.compile(r"\.experts\.|\.moe\.(gate|up|down)_proj")
_LAYER = re.compile(r"^(?!.*vis(ion|ual)).*layers\.\d")
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")


def from_headers(tensors: Mapping[str, TensorInfo], model: "ModelConfig") -> Weights:
    """Add up the target's tensors, without its MTP head or layers that an override cuts off."""
    depth = model.get_total_num_hidden_layers()
    return _loaded({n: t for n, t in tensors.items() if not belongs_to_head(n, depth)}, model)


def mtp_head(tensors: Mapping[str, TensorInfo], model: "ModelConfig", target: Weights) -> Weights:
    """Add up the MTP head's tensors. Without headers, the head is taken for one more layer."""
    depth = model.get_total_num_hidden_layers() or 1
    if not tensors:
        return Weights(target.dense / depth, target.experts / depth, target.expert_count)
    shared = ("embed_tokens.weight", "head.weight")  # vLLM takes the target's in their place.
    names = (name for name in tensors if belongs_to_head(name, depth) and not name.endswith(shared))
    return _loaded({name: tensors[name] for name in names}, model)


def _loaded(tensors: Mapping[str, TensorInfo], model: "ModelConfig") -> Weights:
    saved_quantised = getattr(model.hf_config, "quantization_config", None)
    online_bits = None if saved_quantised else _bits_in_name(model.quantization)
    sizes = {False: 0.0, True: 0.0}
    for name, tensor in tensors.items():
        size: float = tensor.size
        if tensor.dtype in formats.FLOATS and "scale" not in name:
            bits = online_bits if _LAYER.match(name) and len(tensor.shape) > 1 else None
            size = tensor.count * (bits / 8 if bits else model.dtype.itemsize)
        sizes[bool(_EXPERT.search(name))] += size
    return Weights(sizes[False], sizes[True], _expert_count(model.hf_text_config))


def size_is_stated(source: Source | None, model: "ModelConfig") -> bool:
    """Say whether a quantised target's files tell its size, or how many bits a weight has."""
    return bool(_saved_bits(source, model) or _stated_total(source, model))


def from_config(source: Source | None, model: "ModelConfig") -> Weights:
    """Count as for a Llama with or without experts, scaled to the total that an index states."""
    text, depth = model.hf_text_config, model.get_total_num_hidden_layers()
    hidden, count = model.get_hidden_size(), _expert_count(text)
    inner = _number(text, "intermediate_size") or 4 * hidden
    sparse_layers = max(0, depth - _number(text, "first_k_dense_replace")) if count else 0
    expert = 3 * hidden * (_number(text, "moe_intermediate_size") or inner)
    linear = (
        depth * _attention_parameters(model)
        + (depth - sparse_layers) * 3 * hidden * inner
        + sparse_layers * expert * _number(text, "n_shared_experts")
    )
    tables = (1 if getattr(text, "tie_word_embeddings", False) else 2) * model.get_vocab_size()
    width = (_saved_bits(source, model) or 8 * model.dtype.itemsize) / 8
    dense = linear * width + tables * hidden * model.dtype.itemsize
    experts = sparse_layers * count * expert * width
    stated = _stated_total(source, model)
    scale = stated / (dense + experts) if stated and dense else 1
    return Weights(dense * scale, experts * scale, count)


def _attention_parameters(model: "ModelConfig") -> int:
    text, hidden = model.hf_text_config, model.get_hidden_size()
    heads = _number(text, "num_attention_heads")
    if not (rank := _number(text, "kv_lora_rank")):
        return 2 * hidden * model.get_head_size() * (heads + model.get_total_num_kv_heads())
    plain, rotary, value = (_number(text, f"{n}_head_dim") for n in ("qk_nope", "qk_rope", "v"))
    query_rank, query = _number(text, "q_lora_rank"), heads * (plain + rotary)
    for_queries = query_rank * (hidden + query) if query_rank else hidden * query
    return for_queries + hidden * (rank + rotary + heads * value) + rank * heads * (plain + value)


def _saved_bits(source: Source | None, model: "ModelConfig") -> int | None:
    if source and ASCEND_DESCRIPTION in source.files:
        kinds = _table(source, ASCEND_DESCRIPTION).values()
        bits = Counter(_bits_in_name(kind) for kind in kinds if isinstance(kind, str))
        return next((width for width, _ in bits.most_common() if width), None)
    match model.model_arch_config.quantization_config:
        case {"bits": int(stated)}:
            return stated
        case {"config_groups": {"group_0": {"weights": {"num_bits": int(stated)}}}}:
            return stated
        case {"global_quant_config": {"weight": {"dtype": str(name)}}} | {"quant_algo": str(name)}:
            return _bits_in_name(name)
    return _bits_in_name(model.quantization)


def _bits_in_name(name: str | None) -> int | None:
    """Read a weight's bits from a name such as fp8, mxfp4, int4 or W4A8_DYNAMIC."""
    bits = re.search(r"(?:fp|int|^w)([48])", (name or "").lower())
    return int(bits[1]) if bits else None


def _stated_total(source: Source | None, model: "ModelConfig") -> float | None:
    """Read the target's size from its index, less a layer's share for each layer of an MTP head."""
    depth = model.get_total_num_hidden_layers() or 1
    if source and (files := fnmatch.filter(sorted(source.files), "*.safetensors.index.json")):
        match index := _table(source, files[0]):
            case {"metadata": {"total_size": int(total)}} if 0 < total < 1 << 63:
                names = (
                    name for name in index.get("weight_map") or () if belongs_to_head(name, depth)
                )
                head_layers = {layer[0] for name in names if (layer := re.search(r"\.\d+\.", name))}
                return total * depth / (depth + len(head_layers))
    return None


def _table(source: Source, file: str) -> Fields:
    with suppress(CheckpointError):  # The estimate can do without it.
        return json_files.read_object(source, file, json_files.MAX_TABLE_BYTES)
    return {}


def _expert_count(text: object) -> int:
    return next(filter(None, (_number(text, name) for name in _EXPERT_COUNTS)), 0)


def _number(text: object, name: str) -> int:
    """Read a size, or the largest of them where a model has one for each layer."""
    value = getattr(text, name, None)
    value = max(value, default=0) if isinstance(value, list) else value
    return value if isinstance(value, int) else 0
