"""Gives each field of a draft's config its proper type, however it was typed or exported."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vllm_accel.checkpoint.errors import CheckpointError, shown
from vllm_accel.compat.configs import Fields
from vllm_accel.methods.eagle import fields

MAX_SIZE = 1 << 31
MAX_IDS = 1024


def _whole_number(value: Any) -> int:
    if isinstance(value, bool) or not float(value).is_integer() or abs(float(value)) > MAX_SIZE:
        raise ValueError
    return int(float(value))


def _size(value: Any) -> int:
    if (size := _whole_number(value)) < 0:
        raise ValueError
    return size


def _positive_number(value: Any) -> float:
    if isinstance(value, bool) or not 0 < float(value) < float("inf"):
        raise ValueError
    return float(value) if isinstance(value, str) else value


def _flag(value: Any) -> bool:
    return {"true": True, "1": True, "false": False, "0": False}[str(value).strip().lower()]


def _ids(value: Any) -> list[int]:
    items = re.findall(r"[^\s,\[\]()]+", value) if isinstance(value, str) else value
    if not isinstance(items, list) or len(items) > MAX_IDS:
        raise ValueError
    return [_whole_number(each) for each in items]


def _of_type(kind: type) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if not isinstance(value, kind):
            raise TypeError
        return value

    return check


_SIZES = (
    *("hidden_size", "target_hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings"),
    *("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
    *("vocab_size", "draft_vocab_size", fields.COUNT_KEY, "parallel_draft_step"),
)
_FLAGS = (
    *fields.NORM_FLAGS,
    *("use_aux_hidden_state", "tie_word_embeddings", "attention_bias", "mlp_bias"),
)
_OBJECTS = ("eagle_config", "transformer_layer_config", "rope_parameters", "rope_scaling")
_READERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    **dict.fromkeys(_SIZES, (_size, "a whole number")),
    **dict.fromkeys(_FLAGS, (_flag, "true or false")),
    **dict.fromkeys(_OBJECTS, (_of_type(dict), "an object")),
    **dict.fromkeys(("rope_theta", "rms_norm_eps"), (_positive_number, "a positive number")),
    **dict.fromkeys(
        (fields.IDS_KEY, "layer_ids", "target_layer_ids"),
        (_ids, f"a list of up to {MAX_IDS} layer numbers"),
    ),
    **dict.fromkeys(("model_type", "hidden_act"), (lambda name: str.strip(name).lower(), "a name")),
    "layer_types": (_of_type(list), "a list"),
}


def cleaned(where: str, config: Fields) -> Fields:
    """Raises CheckpointError, naming every field that cannot be understood."""
    faults: list[str] = []
    result = _cleaned(config, faults)
    if faults:
        raise CheckpointError(f"In {where}, {'; '.join(faults)}.")
    return result


def _cleaned(config: Fields, faults: list[str]) -> Fields:
    result = dict(config)
    for key, value in config.items():
        if key not in _READERS or value is None:
            continue
        read, wanted = _READERS[key]
        with suppress(TypeError, ValueError, KeyError, OverflowError):
            clean = read(value)
            result[key] = _cleaned(clean, faults) if key in _OBJECTS else clean
            continue
        faults.append(f"{key} is {shown(value)}, but must be {wanted}")
    return result
