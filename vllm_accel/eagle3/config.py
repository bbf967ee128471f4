"""Reads what aux-layer resolution needs from vLLM's configs."""

from typing import Any

from vllm_accel import settings
from vllm_accel.eagle3 import aux_layers
from vllm_accel.eagle3.aux_layers import AuxLayerError, AuxLayers

IDS_KEY = "eagle_aux_hidden_state_layer_ids"


def uses_aux_states(speculative: Any) -> bool:
    """Whether the target must hand over aux states, under this SpeculativeConfig or None."""
    return (
        speculative is not None
        and speculative.method in ("eagle3", "extract_hidden_states")
        and speculative.draft_model_config is not None
        and _nested(speculative).get("use_aux_hidden_state", True)
    )


def declared_ids(speculative: Any) -> tuple[int, ...]:
    """The draft's top-level ids, which every one of vLLM's runners puts first. May be empty."""
    ids = getattr(speculative.draft_model_config.hf_config, IDS_KEY, None)
    return tuple(ids) if isinstance(ids, list | tuple) else ()


def requested_ids(speculative: Any) -> tuple[int, ...]:
    return declared_ids(speculative) or aux_layers.default_ids(target_depth(speculative))


def target_depth(speculative: Any) -> int:
    return speculative.target_model_config.get_total_num_hidden_layers()


def resolve(vllm_config: Any) -> AuxLayers:
    """The layers that this engine's draft should get. Raises AuxLayerError."""
    speculative = vllm_config.speculative_config
    chosen = settings.AUX_LAYERS.value()
    if chosen and speculative.method == "eagle3":
        layers = aux_layers.override(chosen, target_depth(speculative), _state_count(speculative))
    else:
        layers = fit(requested_ids(speculative), vllm_config)
    pipelined = vllm_config.parallel_config.pipeline_parallel_size > 1
    if pipelined and not aux_layers.ascending(layers.ids):
        raise AuxLayerError(
            f"The draft takes hidden states from layers {layers.ids}, but pipeline stages pass "
            "them on in ascending order, each once. Use --pipeline-parallel-size 1."
        )
    return layers


def fit(ids: tuple[int, ...], vllm_config: Any) -> AuxLayers:
    speculative = vllm_config.speculative_config
    depth = target_depth(speculative)
    if not depth:  # vLLM's answer for a config that names its layer count in some other way
        return AuxLayers(ids)

    def shrunk() -> bool:
        dummy = vllm_config.load_config.load_format == "dummy"
        return dummy or depth < _depth_before_overrides(speculative.target_model_config)

    return aux_layers.fit(ids, depth, shrunk)


def _depth_before_overrides(target: Any) -> int:
    """Overrides may be nested, aliased or a function, so this reads the checkpoint's config."""
    from vllm.transformers_utils.config import get_config

    if not target.hf_overrides:
        return target.get_total_num_hidden_layers()
    saved = get_config(
        target.hf_config_path or target.model,
        target.trust_remote_code,
        target.revision,
        target.code_revision,
        target.config_format,
    )
    return getattr(saved.get_text_config(), "num_hidden_layers", 0)


def _state_count(speculative: Any) -> int:
    draft = speculative.draft_model_config.hf_config
    ids = declared_ids(speculative) or _nested(speculative).get(IDS_KEY) or ()
    return getattr(draft, "num_aux_hidden_states", None) or len(ids) or 3


def _nested(speculative: Any) -> dict[str, Any]:
    nested = getattr(speculative.draft_model_config.hf_config, "eagle_config", None)
    return nested if isinstance(nested, dict) else {}
