"""Writes a tiny random checkpoint of one architecture, and a draft for it."""

import copy
import json
from contextlib import suppress

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.support_matrix import recipes

MOST_PARAMETERS = 30_000_000


def write_target(architecture, folder):
    """Returns transformers' model. Where it has none, there is only a config, and this is None."""
    fields = copy.deepcopy(recipes.FIELDS.get(architecture, {}))
    model_class, config_class = _reference_classes(architecture, fields)
    if dense := fields.pop("dense", False):
        from vllm.model_executor.models.config import MODELS_CONFIG_MAP

        MODELS_CONFIG_MAP.pop("DeepseekV32ForCausalLM", None)  # It insists on the indexer.
    # What remote code would put on the config, and transformers' classes drop or cannot save.
    for name, value in fields.pop("class_fields", {}).items():
        setattr(transformers.PretrainedConfig, name, value)
    if model_class is None:
        _write_config(architecture, fields, folder)
        return None
    fields.pop("model_type", None)
    amended = fields.pop("saved", {})
    as_built = {"save_original_format": False} if fields.pop("saved_as_built", False) else {}
    if wrapper := fields.pop("saved_like", None):
        _name_weights_like(wrapper, config_class.model_type)
    config = config_class(**_small(config_class, fields))
    with torch.device("meta"), suppress(NotImplementedError):  # Apertus reads a weight.
        size = sum(weight.numel() for weight in model_class(copy.deepcopy(config)).parameters())
        assert size < MOST_PARAMETERS, f"{size} parameters: the recipe misses a field"
    config._attn_implementation = "eager"
    model = model_class(config).float().eval()
    randomize(model)
    model.save_pretrained(folder, **as_built)
    (folder / "generation_config.json").unlink(missing_ok=True)
    saved = json.loads((folder / "config.json").read_text())
    saved = _without_indexer(saved, folder) if dense else saved
    saved |= {"architectures": [architecture], **amended}
    text = saved.get("text_config") or {}
    if inner := MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(text.get("model_type")):
        text["architectures"] = [inner]
    (folder / "config.json").write_text(json.dumps(saved))
    return model


def _name_weights_like(wrapper, model_type):
    """transformers knows the published names of these weights only within the wrapper."""
    from transformers import conversion_mapping

    rules = conversion_mapping.get_checkpoint_conversion_mapping(wrapper)
    within_layers = [rule for rule in rules if not rule.source_patterns[0].startswith("^")]
    conversion_mapping.register_checkpoint_conversion_mapping(model_type, within_layers)


def _without_indexer(config, folder):
    weights = load_file(folder / "model.safetensors")
    kept = {name: weight for name, weight in weights.items() if "indexer" not in name}
    save_file(kept, folder / "model.safetensors")
    kept = {name: config[name] for name in config if "index" not in name and name != "layer_types"}
    return kept | {"model_type": "deepseek_v3"}


def randomize(model):
    """Norms and biases too: left at one and zero, a mix-up of them would not show."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.is_floating_point():
            is_scale = weight.ndim <= 1 and "bias" not in name
            weight.data.normal_(mean=float(is_scale), std=0.1)
        if name == "lm_head.bias":  # Some of vLLM's models load it, and do not add it.
            weight.data.zero_()


def write_draft(folder, ids, own_head, width=recipes.WIDTH):
    """An Eagle3 draft that borrows the target's embeddings, and its head unless `own_head`."""
    config = recipes.PLAIN | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "hidden_size": width,
        "head_dim": 16,
        "num_hidden_layers": 1,
        "draft_vocab_size": recipes.VOCABULARY,
        "eagle_aux_hidden_state_layer_ids": list(ids),
    }
    shapes = {
        "fc": [width, len(ids) * width],
        "norm": [width],
        **({"lm_head": [recipes.VOCABULARY, width]} if own_head else {}),
        "midlayer.hidden_norm": [width],
        "midlayer.input_layernorm": [width],
        "midlayer.post_attention_layernorm": [width],
        "midlayer.self_attn.q_proj": [64, 2 * width],
        "midlayer.self_attn.k_proj": [32, 2 * width],
        "midlayer.self_attn.v_proj": [32, 2 * width],
        "midlayer.self_attn.o_proj": [width, 64],
        "midlayer.mlp.gate_proj": [96, width],
        "midlayer.mlp.up_proj": [96, width],
        "midlayer.mlp.down_proj": [width, 96],
    }
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    weights = {f"{name}.weight": torch.randn(shape) / 10 for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    return {"method": "eagle3", "model": str(folder), "num_speculative_tokens": 2}


def _reference_classes(architecture, fields):
    """transformers' model class and config class, or two Nones."""
    if fields.pop("weights", None) == "random":
        return None, None
    if "model_type" not in fields:
        found = getattr(transformers, recipes.REFERENCES.get(architecture, architecture), None)
        return found, found and found.config_class
    if fields["model_type"] in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        config_class = transformers.CONFIG_MAPPING[fields["model_type"]]
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class], config_class
    return None, None


def _small(config_class, fields, table=recipes.SMALL):
    """Arguments for a config class, which derives its lists of layer types from them."""
    default = config_class()
    known = default.to_dict()
    if table is recipes.SMALL and "kv_lora_rank" in known:
        table = {name: table[name] for name in table if name != "head_dim"} | recipes.LATENT
    arguments = {name: value for name, value in table.items() if name in known}
    text = default.get_text_config()
    for name in default.sub_configs if text is not default else ():
        if part := getattr(default, name, None):
            sizes = recipes.SMALL if part is text else recipes.TOWER
            small = _small(type(part), fields.pop(name, {}), sizes)
            arguments[name] = {"model_type": part.model_type} | small
    return arguments | fields


def _write_config(architecture, fields, folder):
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    model_type = fields.setdefault("model_type", f"tiny_{architecture.lower()}")
    if model_type in _CONFIG_REGISTRY:
        fields = _small(_CONFIG_REGISTRY[model_type], fields)
    elif model_type in transformers.CONFIG_MAPPING:
        fields = _small(transformers.CONFIG_MAPPING[model_type], fields)
    else:
        fields = recipes.PLAIN | fields
        stand_in = type("Config", (transformers.PretrainedConfig,), {"model_type": model_type})
        transformers.AutoConfig.register(model_type, stand_in)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields | {"architectures": [architecture]}))
