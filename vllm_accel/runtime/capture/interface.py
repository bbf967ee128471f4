"""Gives one built model all that a runner and a drafter ask of an Eagle3 target."""

from typing import Any

from vllm.model_executor.models.interfaces import SupportsEagle3

from vllm_accel import guard
from vllm_accel.compat.configs import Setup, is_shrunk
from vllm_accel.log import get_logger
from vllm_accel.methods import aux_layers, targets
from vllm_accel.runtime.capture import embeddings, pipeline
from vllm_accel.runtime.capture.decoder import declared_setter
from vllm_accel.runtime.capture.states import capture, own_capture

logger = get_logger(__name__)


def attach(model: Any, vllm_config: Any) -> None:
    """Add the Eagle3 interface before the weights load, or raise AuxLayerError.

    Only the instance changes, so a model that is built without speculation is as vLLM wrote it.
    """
    setup, declared = Setup.from_config(vllm_config), declared_setter(model)
    # Readable layers are not enough, where the support matrix names another obstacle.
    as_in_the_matrix = not declared and type(model).__module__.startswith("vllm.")
    if as_in_the_matrix and (why := targets.refusal(setup.target.architecture, undeclared=True)):
        raise aux_layers.AuxLayerError(why)
    if hasattr(model, "check_version"):  # vLLM's Transformers backend asks this after loading.
        model.check_version("5.2.0", "Eagle3 support")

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

    flags = ("supports_eagle3", "has_own_lm_head", "has_own_embed_tokens")
    interface = {flag: getattr(model, flag, getattr(SupportsEagle3, flag)) for flag in flags}
    interface["set_aux_hidden_state_layers"] = (
        guard.wrap("aux-capture", lambda _, ids: set_layers(ids), declared)
        if declared
        else set_layers
    )
    if own_capture(model) is None or not declared:
        default = aux_layers.default_ids(setup.target.depth)
        interface["get_eagle3_default_aux_hidden_state_layers"] = lambda: default
    if pipeline.RUNNER_RELAYS:
        embeddings.keep_on_last_stage(model, vllm_config)
    embeddings.expose(model)
    # Before 0.35, a drafter copies this field from every wrapper that it does not know by name.
    config = getattr(model, "supports_multimodal", False) and getattr(model, "config", None)
    if config and not hasattr(config, "image_token_index"):
        config.image_token_index = getattr(config, "image_token_id", None)
    vars(model).update(interface)  # Last, so that an error above leaves vLLM's own in place.
