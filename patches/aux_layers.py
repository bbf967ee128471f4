from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm_accel import settings
from vllm_accel.eagle3 import config
from vllm_accel.eagle3.aux_layers import AuxLayerError
from vllm_accel.log import get_logger
from vllm_accel.patching import Edits, Patch
from vllm_accel.releases import LINES

logger = get_logger(__name__)


class AuxLayers(Patch):
    """Checks the draft's aux layers against the target's depth at configuration time, maps them
    into a target that was shrunk on purpose, and applies `VLLM_ACCEL_AUX_LAYERS`."""

    module = "vllm.config.vllm"
    touches = ("VllmConfig.try_verify_and_update_config",)
    tested_on = LINES
    upstream = "https://github.com/vllm-project/vllm/pull/48260"
    observes = True

    def apply(self, module: ModuleType, edits: Edits) -> None:
        edits.wrap(module.VllmConfig, "try_verify_and_update_config", _then_settle)

    def required_by(self, speculative: Any) -> bool:
        return config.uses_aux_states(speculative) and settings.AUX_LAYERS.value() is not None


def _then_settle(verify: Callable[[Any], None], vllm_config: Any) -> None:
    verify(vllm_config)
    speculative = vllm_config.speculative_config
    if not config.uses_aux_states(speculative):
        return
    only_report = settings.MODE.value() == "report"
    try:
        layers = config.resolve(vllm_config)
    except AuxLayerError as error:
        if not only_report:
            raise
        logger.warning("Would refuse to start: %s", error)
        return
    requested = config.requested_ids(speculative)
    # The user's ids are written even where they equal the default: they must beat nested ones.
    standing = config.declared_ids(speculative) if settings.AUX_LAYERS.text() else requested
    if layers.ids == standing:
        return
    if only_report:
        logger.warning("Would give the draft layers %s in place of %s.", layers.ids, requested)
        return
    if layers.warning:
        logger.warning("%s", layers.warning)
    else:
        logger.info("The draft gets layers %s, from %s.", layers.ids, settings.AUX_LAYERS.name)
    setattr(speculative.draft_model_config.hf_config, config.IDS_KEY, list(layers.ids))
