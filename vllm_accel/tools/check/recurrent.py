"""What a request keeps in a model's recurrent layers, whatever its length."""

import math
from contextlib import suppress
from typing import TYPE_CHECKING

from vllm_accel.tools.check.memory import State

if TYPE_CHECKING:
    from vllm.config import VllmConfig

KINDS = ("linear_attention", "mamba", "conv")


def state(config: "VllmConfig") -> State:
    """Ask the model's class for its state, which is empty if the class does not say."""
    from vllm import ModelRegistry

    model = config.model_config
    model_class, _ = ModelRegistry.resolve_model_cls(model.architectures, model)
    if not hasattr(model_class, "get_mamba_state_shape_from_config"):
        return State()
    shapes = model_class.get_mamba_state_shape_from_config(config)
    dtypes = model_class.get_mamba_state_dtype_from_config(config)
    layer = sum(math.prod(s) * d.itemsize for s, d in zip(shapes, dtypes, strict=False))
    ranks, cache = config.parallel_config.tensor_parallel_size, config.cache_config
    # Prefix caching keeps the state at a block's end beside the live one.
    copies = 2 if cache.enable_prefix_caching else 1
    return State(_layers(config), layer * ranks, copies, cache.block_size or State.block_size)


def _layers(config: "VllmConfig") -> int:
    model, parallel = config.model_config, config.parallel_config
    text, depth = model.hf_text_config, model.get_total_num_hidden_layers()
    for field in ("layer_types", "layers_block_type"):
        if count := sum(kind in KINDS for kind in (getattr(text, field, None) or ())[:depth]):
            return count
    with suppress(ValueError):
        attending = model.get_num_layers_by_block_type(parallel, "attention")
        return depth - attending * parallel.pipeline_parallel_size or depth
    return depth
