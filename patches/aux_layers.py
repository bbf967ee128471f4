import logging
from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm_accel import settings
from vllm_accel.log import get_logger
from vllm_accel.patching import Edits, Patch
from vllm_accel.releases import LINES
from vllm_accel.spec_decode import config
from vllm_accel.spec_decode.aux_layers import AuxLayerError, Origin
from vllm_accel.spec_decode.draft import fields

logger = get_logger(__name__)


class AuxLayers(Patch):
    """Settles the draft's aux layers at configuration time: reads ids under `eagle_config`, which
    vLLM ignores, checks them against the target's depth, maps them into a target that was shrunk
    on purpose, and applies `VLLM_ACCEL_AUX_LAYERS`."""

    module = "vllm.config.vllm"
    touches = ("VllmConfig.try_verify_and_update_config",)
    tested_on = LINES
    upstream = "https://github.com/vllm-project/vllm/pull/48260"
    observes = True

    def apply(self, module: ModuleType, edits: Edits) -> None:
        edits.wrap(module.VllmConfig, "try_verify_and_update_config", _then_settle)

    def required_by(self, speculative: Any) -> bool:
        if not config.uses_aux_states(speculative):
            return False
        claims = fields.claims(config.draft_fields(speculative))
        return bool(settings.AUX_LAYERS.value() or claims.nested)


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
    if not config.differs(speculative, layers):
        if layers.origin is Origin.DEFAULT:
            _say(logging.INFO, "The draft names no layers, so the target's default is a guess.")
    elif only_report:
        _say(logging.WARNING, f"Would give the draft layers {layers.ids}: {layers.reason}.")
    else:
        config.settle(speculative, layers)
        plainly = f"The draft gets layers {layers.ids}: {layers.reason}."
        _say(logging.WARNING if layers.warning else logging.INFO, layers.warning or plainly)


def _say(level: int, message: str) -> None:
    from vllm.config import get_current_vllm_config_or_none

    # Models copy the config for their parts as they load, which builds it again.
    if get_current_vllm_config_or_none() is None:
        logger.log(level, "%s", message)
