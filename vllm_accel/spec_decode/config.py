"""Reads what aux-layer resolution needs from vLLM's configs."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from vllm_accel import settings
from vllm_accel.spec_decode import aux_layers
from vllm_accel.spec_decode.aux_layers import AuxLayerError, AuxLayers, Origin
from vllm_accel.spec_decode.draft import fields
from vllm_accel.spec_decode.draft.fields import IDS_KEY as IDS_KEY

# Once we have rewritten the ids, only this tells other processes where they came from.
_SETTLED_KEY = "vllm_accel_aux_layers"


def uses_aux_states(speculative: Any) -> bool:
    """Whether the target must hand over aux states, under this SpeculativeConfig or None."""
    return (
        speculative is not None
        and speculative.method in ("eagle3", "extract_hidden_states")
        and speculative.draft_model_config is not None
        and fields.uses_aux_states(draft_fields(speculative))
    )


def draft_fields(speculative: Any) -> dict[str, Any]:
    """The draft's config as vLLM holds it. Empty where speculation uses no model."""
    draft = speculative.draft_model_config
    return vars(draft.hf_config) if draft is not None else {}


def draft_is_latent(speculative: Any) -> bool:
    return fields.architecture(draft_fields(speculative)) in fields.LATENT


def declared_ids(speculative: Any) -> tuple[int, ...]:
    """The draft's top-level ids, which every one of vLLM's runners puts first. May be empty."""
    return fields.claims(draft_fields(speculative)).ids


def requested_ids(speculative: Any) -> tuple[int, ...]:
    claims = fields.claims(draft_fields(speculative))
    return aux_layers.interpret(claims, target_depth(speculative)).ids


def target_depth(speculative: Any) -> int:
    return speculative.target_model_config.get_total_num_hidden_layers()


def resolve(vllm_config: Any) -> AuxLayers:
    """The layers that this engine's draft should get. Raises AuxLayerError."""
    speculative = vllm_config.speculative_config
    draft, depth = draft_fields(speculative), target_depth(speculative)
    if settled := draft.get(_SETTLED_KEY):
        return AuxLayers(**settled | {"origin": Origin(settled["origin"])})
    if not depth:  # vLLM's answer for a config that names its layer count in some other way
        return AuxLayers(settings.AUX_LAYERS.value() or requested_ids(speculative))
    chosen = settings.AUX_LAYERS.value() if speculative.method == "eagle3" else None
    layers = aux_layers.choose(
        fields.claims(draft), depth, fields.state_count(draft), chosen, _shrunk(vllm_config)
    )
    pipelined = vllm_config.parallel_config.pipeline_parallel_size > 1
    if pipelined and not aux_layers.ascending(layers.ids):
        raise AuxLayerError(
            f"The draft takes hidden states from layers {layers.ids}, but pipeline stages pass "
            "them on in ascending order, each once. Use --pipeline-parallel-size 1."
        )
    return layers


def differs(speculative: Any, layers: AuxLayers) -> bool:
    """Whether `settle` has work to do. A default stays unwritten: a model may have its own."""
    if layers.origin is Origin.OVERRIDE:
        return _SETTLED_KEY not in draft_fields(speculative)
    return layers.origin is not Origin.DEFAULT and layers.ids != declared_ids(speculative)


def settle(speculative: Any, layers: AuxLayers) -> None:
    """Put the ids where every runner looks first."""
    draft = speculative.draft_model_config.hf_config
    setattr(draft, IDS_KEY, list(layers.ids))
    setattr(draft, _SETTLED_KEY, asdict(layers) | {"origin": layers.origin.value})


def fit(ids: tuple[int, ...], vllm_config: Any) -> AuxLayers:
    depth = target_depth(vllm_config.speculative_config)
    return aux_layers.fit(ids, depth, _shrunk(vllm_config)) if depth else AuxLayers(ids)


def _shrunk(vllm_config: Any) -> Callable[[], bool]:
    speculative = vllm_config.speculative_config
    return lambda: (
        vllm_config.load_config.load_format == "dummy"
        or target_depth(speculative) < _depth_before_overrides(speculative.target_model_config)
    )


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
