"""How much a target's weights take once loaded: from their headers, or else from its config."""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatch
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
_LAYER = re.compile(r"^(?!.*vis(ion|ual))(?:.*\.)?layers\.(\d{1,6})\.")
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")


def from_headers(tensors: Mapping[str, TensorInfo], model: "ModelConfig") -> Weights:
    depth, width = model.get_total_num_hidden_layers(), model.dtype.itemsize
    saved_quantised = getattr(model.hf_config, "quantization_config", None)
    while_loading = None if saved_quantised else _bits_in_name(model.quantization)
    sizes = {False: 0.0, True: 0.0}
    for name, tensor in tensors.items():
        layer = _LAYER.match(name)
        if (layer and depth and int(layer[2]) >= depth) or "mtp" in name.split("."):
            continue  # An MTP head, or a layer that an override has cut off.
        size: float = tensor.size
        if tensor.dtype in formats.FLOATS and "scale" not in name:
            quantised = while_loading and layer and len(tensor.shape) > 1
            size = tensor.count * (while_loading / 8 if quantised and while_loading else width)
        sizes[bool(_EXPERT.search(name))] += size
    return Weights(sizes[False], sizes[True], _expert_count(model.hf_text_config))


def of_the_head(tensors: Mapping[str, TensorInfo], model: "ModelConfig", target: Weights) -> float:
    """Of a draft in the target's checkpoint. Without headers, it is taken for one more layer."""
    depth = model.get_total_num_hidden_layers()
    if not tensors:
        return (target.dense + target.experts) / max(depth, 1)
    shared = ("embed_tokens.weight", "head.weight")  # vLLM takes the target's in their place.
    own = (name for name in tensors if belongs_to_head(name, depth) and not name.endswith(shared))
    return sum(tensors[name].size for name in own)


def from_config(source: Source | None, model: "ModelConfig") -> Weights:
    """As for a Llama with or without experts, scaled to the total that an index states."""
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
    stated = _stated_total(source) if source else None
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
        return next((each for each, _ in bits.most_common() if each), None)
    match model.model_arch_config.quantization_config:
        case {"bits": int(stated)}:
            return stated
        case {"config_groups": {"group_0": {"weights": {"num_bits": int(stated)}}}}:
            return stated
        case {"global_quant_config": {"weight": {"dtype": str(name)}}} | {"quant_algo": str(name)}:
            return _bits_in_name(name)
    return _bits_in_name(model.quantization)


def _bits_in_name(name: str | None) -> int | None:
    """Of a weight, in a name such as fp8, mxfp4, int4 or W4A8_DYNAMIC."""
    found = re.search(r"(?:fp|int|^w)([48])", (name or "").lower())
    return int(found[1]) if found else None


def _stated_total(source: Source) -> float | None:
    for file in sorted(source.files):
        if fnmatch(file, "*.safetensors.index.json"):
            match _table(source, file):
                case {"metadata": {"total_size": int(total)}} if 0 < total < 1 << 63:
                    return total
    return None


def _table(source: Source, file: str) -> Fields:
    with suppress(CheckpointError):  # The estimate can do without it.
        return json_files.read_object(source, file, json_files.MAX_TABLE_BYTES)
    return {}


def _expert_count(text: object) -> int:
    return next(filter(None, (_number(text, name) for name in _EXPERT_COUNTS)), 0)


def _number(text: object, name: str) -> int:
    """Some models have one for each layer."""
    value = getattr(text, name, None)
    value = max(value, default=0) if isinstance(value, list) else value
    return value if isinstance(value, int) else 0
