from vllm_accel import methods, settings
from vllm_accel.patching import Consequence, Fix, Speculation


class AuxLayerIds(Fix):
    """Gives vLLM the draft's aux layer ids from wherever its trainer put them. vLLM ignores ids
    under `eagle_config`. The ids are also checked against the target's depth, mapped into a target
    that was shrunk on purpose, or taken from `VLLM_ACCEL_AUX_LAYERS`.

    It changes no code: while it is on, the plan writes the ids into the draft's config.
    """

    module = "vllm.config.vllm"
    upstream = "https://github.com/vllm-project/vllm/pull/48260"
    without = Consequence.LESS_SPEED

    def required_by(self, speculation: Speculation) -> bool:
        nested = methods.used_by(speculation).claims(speculation.draft_fields).nested
        return methods.uses_aux_states(speculation) and bool(settings.AUX_LAYERS.value() or nested)
