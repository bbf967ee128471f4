"""Gives one built model all that a runner and a drafter ask of an Eagle3 target."""

from typing import Any

from vllm.model_executor.models.interfaces import SupportsEagle3

from vllm_accel.compat.configs import Setup, is_shrunk
from vllm_accel.log import get_logger
from vllm_accel.methods import aux_layers, targets
from vllm_accel.runtime.capture import embeddings, pipeline
from vllm_accel.runtime.capture.decoder import declared_setter
from vllm_accel.runtime.capture.states import capture, own_capture

logger = get_logger(__name__)


def attach(model: Any, vllm_config: Any) -> None:
    """Call before the weights load. Raises AuxLayerError if the model cannot be a target.

    Only the instance changes, so a model that is built without speculation is as vLLM wrote it.
    """
    setup, declared = Setup.from_config(vllm_config), declared_setter(model) is not None
    # Layers that we can read are not enough, where the support matrix names another obstacle.
    as_in_the_matrix = not declared and type(model).__module__.startswith("vllm.")
    if as_in_the_matrix and (why := targets.refusal(setup.target.architecture)):
        raise aux_layers.AuxLayerError(why)
    if hasattr(model, "check_version"):  # vLLM's Transformers backend asks this after loading.
        model.check_version("5.2.0", "Eagle3 support")
    own = own_capture(model)

    def set_layers(ids: tuple[int, ...]) -> None:
        # Some runners find ids in places that the check at configuration time leaves alone.
        if depth := setup.target.depth:
            layers = aux_layers.fit(
                ids, depth, max(ids, default=0) > depth and is_shrunk(vllm_config)
            )
            ids = layers.ids
            if layers.warning:
                logger.warning("%s", layers.warning)
        capture(model, ids)

    model.set_aux_hidden_state_layers = set_layers
    if own is None or not declared:
        default = aux_layers.default_ids(setup.target.depth)
        model.get_eagle3_default_aux_hidden_state_layers = lambda: default
    for flag in ("supports_eagle3", "has_own_lm_head", "has_own_embed_tokens"):
        if not hasattr(model, flag):
            setattr(model, flag, getattr(SupportsEagle3, flag))
    if pipeline.RUNNER_RELAYS:
        embeddings.keep_on_last_stage(model, vllm_config)
    embeddings.expose(model)
    _name_an_image_token(model)


def _name_an_image_token(model: Any) -> None:
    """Before 0.35, a drafter copies this field from every wrapper that it does not know by name."""
    target = getattr(model, "config", None)
    wraps = getattr(model, "supports_multimodal", False)
    if wraps and target is not None and not hasattr(target, "image_token_index"):
        target.image_token_index = getattr(target, "image_token_id", None)
