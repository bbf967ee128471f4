from types import ModuleType
from typing import Any

from vllm_accel import methods, settings
from vllm_accel.patching import Consequence, Edits, Fix, Original, Speculation
from vllm_accel.platforms.catalog import current_card


class AuxLayers(Fix):
    """Settles the draft's aux layers at configuration time: reads ids under `eagle_config`, which
    vLLM ignores, checks them against the target's depth, maps them into a target that was shrunk
    on purpose, and applies `VLLM_ACCEL_AUX_LAYERS`. An MTP head is checked at the same point."""

    module = "vllm.config.vllm"
    upstream = "https://github.com/vllm-project/vllm/pull/48260"
    without = Consequence.LESS_SPEED
    in_report_mode = True

    def apply(self, module: ModuleType, edits: Edits) -> None:
        edits.wrap(module.VllmConfig, "try_verify_and_update_config", _then_settle)

    def required_by(self, speculation: Speculation) -> bool:
        named = settings.AUX_LAYERS.value() or methods.claims(speculation).nested
        return methods.uses_aux_states(speculation) and bool(named)


def _then_settle(verify: Original, vllm_config: Any) -> None:
    from vllm_accel.plan import hooks

    hooks.before_defaults(vllm_config)  # gpt-oss is about to choose graph sizes for itself.
    verify(vllm_config)
    if vllm_config.speculative_config is not None and vllm_config.model_config is not None:
        hooks.engine_begun(vllm_config, current_card())
