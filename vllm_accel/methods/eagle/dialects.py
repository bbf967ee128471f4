"""Where each trainer keeps a draft's settings, and how vLLM wants them back."""

from vllm_accel.compat.configs import Fields
from vllm_accel.methods.eagle import fields
from vllm_accel.methods.eagle.fields import IDS_KEY, NORM_FLAGS

SPECULATORS = "speculators"
LAYER_KEY = "transformer_layer_config"
# What speculators keeps beside the layer's config. Some releases of vLLM drop some of these.
_BESIDE_THE_LAYER = ("draft_vocab_size", "target_hidden_size", IDS_KEY, *NORM_FLAGS)
# vLLM turns a draft of these types into the target's MTP head, whatever the method.
_TAKEN_FOR_MTP = ("deepseek_v3", "deepseek_v32")


def identify(saved: Fields) -> str | None:
    """Name the trainer. Only speculators says so itself, and the others are told by habit."""
    if saved.get("speculators_model_type") == "eagle3":
        return SPECULATORS if saved.get(LAYER_KEY) is not None else None
    if fields.architecture(saved) not in fields.KNOWN:
        return None
    nested, written = fields.nested(saved), saved["architectures"][0]
    if written == fields.NEMO:
        return "NeMo"
    if "parallel_draft_step" in nested or "next_layer_regular" in nested:
        return "ModelOpt"
    if "use_last_layernorm" in nested or fields.is_mla(saved):
        return "TorchSpec"
    if written == fields.LLAMA:
        return "AngelSlim"
    return "EAGLE" if written == "LlamaForCausalLM" else "SpecForge"


def flatten(dialect: str, clean: Fields) -> Fields:
    """Put each setting at the top level, where every release of vLLM reads it."""
    config = _from_speculators(clean) if dialect == SPECULATORS else dict(clean)
    if dialect == "NeMo":
        config["architectures"] = [fields.LLAMA]
    if "hidden_act" in config:
        config["hidden_act"] = fields.activation(config)
    nested = fields.nested(config)
    config |= {flag: nested[flag] for flag in NORM_FLAGS if nested.get(flag) is not None}
    # Under transformers 4, a base that transformers 5 saved here loses to the default.
    base = (config.get("rope_parameters") or {}).get("rope_theta")
    if base and not config.get("rope_theta"):
        config["rope_theta"] = base
    if config.get("target_hidden_size", 0) is None:
        del config["target_hidden_size"]
    # Two more places that vLLM reads, each with one meaning, but not on every release.
    after_outputs = [layer + 1 for layer in config.get("target_layer_ids") or ()]
    if not config.get(IDS_KEY) and (ids := after_outputs or nested.get("layer_ids")):
        config[IDS_KEY] = ids
    if fields.is_mla(config) and config.get("model_type") in _TAKEN_FOR_MTP:
        config["model_type"] = "kimi_k2"  # the same config class, under the published drafts' name
    return config


def unflatten(saved: Fields, config: Fields) -> Fields:
    """Return a config.json that has the layout of `saved`, and makes vLLM build `config`."""
    result = dict(config)
    if nested := fields.nested(config):
        result["eagle_config"] = nested | {f: config[f] for f in NORM_FLAGS if nested.get(f)}
    if identify(saved) != SPECULATORS:
        return _with_any_head_count(result)
    # vLLM starts from the layer's config, so what it does not know of passes through there.
    result["model_type"] = "qwen3" if fields.architecture(config) == fields.QWEN3 else "llama"
    beside = {key: config[key] for key in _BESIDE_THE_LAYER if key in config}
    return {**saved, **beside, LAYER_KEY: result}


def _with_any_head_count(config: Fields) -> Fields:
    """Two config classes of transformers 5 want the heads to divide the width, whatever their size.

    Each has a sibling that does not. The draft's class comes from `architectures` alone.
    """
    heads = config.get("num_attention_heads")
    if not heads or (config.get("hidden_size") or 0) % heads == 0:
        return config
    if config.get("model_type") == "llama" and config.get("head_dim"):
        as_llama = {
            "sliding_window": config.get("sliding_window"),
            "num_key_value_heads": config.get("num_key_value_heads") or heads,
        }
        return config | as_llama | {"model_type": "mistral"}
    if config.get("model_type") == "deepseek_v2":
        return config | {"model_type": "kimi_k2"}
    return config


def _from_speculators(clean: Fields) -> Fields:
    layer = clean[LAYER_KEY]
    return {
        **layer,
        "architectures": [fields.QWEN3 if layer.get("model_type") == "qwen3" else fields.LLAMA],
        "norm_before_residual": True,  # vLLM's default; speculators itself always writes it
        **{key: clean[key] for key in _BESIDE_THE_LAYER if key in clean},
    }
