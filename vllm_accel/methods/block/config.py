"""The config of a block draft (DFlash, DSpark): each trainer's keys, and those that vLLM reads.

Such a draft gets the last token, called the anchor, and then mask tokens. In the fill-in layout
each mask guesses its own token. In the anchor-first one, every query guesses the next.
"""

from typing import Any

from vllm_accel.compat.configs import Fields
from vllm_accel.methods.eagle.fields import IDS_KEY

NESTED, OUTPUT_IDS, LAYOUT = "dflash_config", "target_layer_ids", "sample_from_anchor"
SPECULATORS, SPECULATORS_IDS = "speculators", "aux_hidden_state_layer_ids"
LAYOUTS = {True: "anchor-first", False: "fill-in"}
_MASKS = ("mask_token_id", "dspark_noise_token_id", "pard_token", "ptd_token_id")
# SpecForge nests these, and vLLM's DSpark looks for them at the top.
_READ_AT_THE_TOP = ("markov_rank", "enable_confidence_head", "confidence_head_with_markov", LAYOUT)


def family(saved: Fields) -> str | None:
    """Name the method that a config is for, if it is a block draft's."""
    said = f"{saved.get('speculators_model_type')} {_architecture(saved)}".lower()
    if "dspark" in said:
        return "dspark"
    nested_only = NESTED in saved and "dfly" not in said
    return "dflash" if "dflash" in said or "dspine" in said or nested_only else None


def dialect(saved: Fields) -> str | None:
    """Name the trainer. Return None for a class of one model's own."""
    if saved.get("speculators_model_type") in ("dflash", "dspark"):
        return SPECULATORS
    if _architecture(saved) == "DSparkDraftModel" and saved.get("model_type") == "qwen3":
        return "SpecForge"
    return {"DFlashDraftModel": "z-lab", "Qwen3DSparkModel": "DeepSpec"}.get(_architecture(saved))


def flatten(saved: Fields) -> Fields:
    layer = saved.get("transformer_layer_config")
    return {**layer, **saved} if isinstance(layer, dict) else dict(saved)


def setting(config: Fields, key: str) -> Any:
    return config.get(key) if (value := _nested(config).get(key)) is None else value


def layer_ids(config: Fields) -> tuple[int, ...]:
    """Return the ids as layer inputs, in the draft's order. Most trainers name outputs."""
    for ids, shift in (
        (config.get(IDS_KEY) or config.get(SPECULATORS_IDS), 0),
        (_nested(config).get(OUTPUT_IDS) or config.get(f"dspark_{OUTPUT_IDS}"), 1),
        (config.get(OUTPUT_IDS), 1),
        (_nested(config).get("layer_ids"), 0),
    ):
        if ids and isinstance(ids, list | tuple):
            return tuple(layer + shift if isinstance(layer, int) else layer for layer in ids)
    return ()


def default_ids(count: int, depth: int) -> tuple[int, ...]:
    """Return z-lab's ids for a draft that names none: outputs spread from 1 to depth - 3."""
    if count == 1:
        return (depth // 2 + 1,)
    return tuple(round(1 + place * (depth - 4) / (count - 1)) + 1 for place in range(count))


def state_count(config: Fields) -> int:
    return len(layer_ids(config)) or config.get("num_hidden_layers") or 1


def uses_aux_states(config: Fields) -> bool:
    return setting(config, "use_aux_hidden_state") is not False


def mask_token(config: Fields) -> Any:
    return next((token for key in _MASKS if (token := setting(config, key)) is not None), None)


def anchor_first(config: Fields, method: str) -> bool:
    """Tell the layout as vLLM does. Only the speculators format always declares it."""
    if (declared := setting(config, LAYOUT)) is not None:
        return bool(declared)
    return method == "dspark" and "speculators_model_type" not in config


def trained_length(config: Fields, method: str) -> int | None:
    """Count the draft tokens that one of its blocks holds."""
    size = setting(config, "block_size") or config.get("dspark_block_size")
    return size - (not anchor_first(config, method)) if isinstance(size, int) else None


def amendments(config: Fields, parsed: Fields, method: str) -> Fields:
    """List the changes that make vLLM build the trained draft from the config it has `parsed`."""
    nested, changes = dict(_nested(parsed)), {}
    if method == "dspark":
        changes = {key: nested[key] for key in _READ_AT_THE_TOP if nested.get(key) is not None}
    else:  # Before 0.35, vLLM looks for these nowhere else.
        own = {key: config.get(key) for key in ("mask_token_id", OUTPUT_IDS)}
        nested = {key: value for key, value in own.items() if value is not None} | nested
    if "sliding_window_non_causal" in config and config.get("is_causal") is None:
        # The trainer's switch is for windowed layers alone. vLLM applies it to all, or to none.
        nested.pop("causal", None)
        windowed = "sliding_attention" in (config.get("layer_types") or ())
        if config["sliding_window_non_causal"] or not windowed:
            nested["causal"] = False
        elif set(config["layer_types"]) == {"sliding_attention"}:
            nested["causal"] = True
    changes |= {"block_size": config["block_size"]} if "block_size" in config else {}
    changes |= {NESTED: nested} if nested or NESTED in parsed else {}
    return {key: value for key, value in changes.items() if parsed.get(key) != value}


def naming(saved: Fields, ids: tuple[int, ...], anchor_first: bool) -> Fields:
    """Return a config.json in the same dialect, with these layers and this layout."""
    result = saved | {LAYOUT: anchor_first}
    result |= {key: list(ids) for key in (IDS_KEY, SPECULATORS_IDS) if key in saved}
    if dialect(saved) == SPECULATORS:
        return result
    outputs = {OUTPUT_IDS: [layer - 1 for layer in ids]}
    result |= outputs if OUTPUT_IDS in saved else {}
    nested = _nested(saved) | outputs | {LAYOUT: anchor_first}
    lifted = {key: nested[key] for key in _READ_AT_THE_TOP if key in nested}
    return result | lifted | {NESTED: nested}


def _architecture(config: Fields) -> str:
    match config.get("architectures"):
        case [str(name), *_]:
            return name
    return ""


def _nested(config: Fields) -> Fields:
    inner = config.get(NESTED)
    return inner if isinstance(inner, dict) else {}
