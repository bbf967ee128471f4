"""Gives each field of a draft's config its proper type, however it was typed or exported."""

import re
from typing import Annotated, cast

from pydantic import BeforeValidator, Field, StringConstraints, TypeAdapter, ValidationError

from vllm_accel.checkpoint.errors import CheckpointError, shown
from vllm_accel.compat.configs import Fields
from vllm_accel.methods.eagle import fields

MAX_SIZE = 1 << 31
MAX_IDS = 1024

# Through its text, so that true is no number, and " True" is a flag.
_AS_TEXT = BeforeValidator(lambda value: str(value).strip())
_AS_ITEMS = BeforeValidator(lambda v: re.findall(r"[^\s,\[\]()]+", v) if isinstance(v, str) else v)
_Size = Annotated[int, Field(ge=0, le=MAX_SIZE), _AS_TEXT]
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), _AS_TEXT]
_Id = Annotated[int, Field(ge=-MAX_SIZE, le=MAX_SIZE), _AS_TEXT]
_Ids = Annotated[list[_Id], Field(max_length=MAX_IDS), _AS_ITEMS]
_Name = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)]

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
_ID_LISTS = (fields.IDS_KEY, "layer_ids", "target_layer_ids")
_TYPES: dict[str, tuple[object, str]] = {
    **dict.fromkeys(_SIZES, (_Size, "a whole number")),
    **dict.fromkeys(_FLAGS, (Annotated[bool, _AS_TEXT], "true or false")),
    **dict.fromkeys(_OBJECTS, (dict, "an object")),
    **dict.fromkeys(("rope_theta", "rms_norm_eps"), (_Positive, "a positive number")),
    **dict.fromkeys(_ID_LISTS, (_Ids, f"a list of up to {MAX_IDS} layer numbers")),
    **dict.fromkeys(("model_type", "hidden_act"), (_Name, "a name")),
    "layer_types": (list, "a list"),
}


def cleaned(where: str, config: Fields) -> Fields:
    """Return the config with clean types. CheckpointError names every field that has none."""
    faults: list[str] = []

    def clean(key: str, value: object) -> object:
        if key not in _TYPES or value is None:
            return value
        kind, wanted = _TYPES[key]
        try:
            typed = TypeAdapter[object](cast(type, kind)).validate_python(value)
        except ValidationError:
            faults.append(f"{key} is {shown(value)}, but must be {wanted}")
            return value
        return {k: clean(k, v) for k, v in typed.items()} if isinstance(typed, dict) else typed

    result = {key: clean(key, value) for key, value in config.items()}
    if faults:
        raise CheckpointError(f"In {where}, {'; '.join(faults)}.")
    return result
