import functools
import sys
from types import FunctionType, ModuleType
from typing import Any

from vllm_accel import methods
from vllm_accel.methods import targets
from vllm_accel.patching import Consequence, Edits, Fix, Misfit, Original, Span, Speculation, probes

LISTED_TYPE = "llama"


class Eagle3AllowList(Fix):
    """Lets Eagle3 through for any target that can give aux hidden states. vLLM refuses every model
    type outside a fixed list, MiniMax-M2 and HunYuan MoE among them.

    Upstream's validator runs whole and nothing is caught: it is only shown a listed model type.
    """

    module = "vllm.config.speculative"
    upstream = "https://github.com/vllm-project/vllm/issues/22152"
    releases = Span(fixed="0.22")
    without = Consequence.CRASH

    def needed(self, module: ModuleType) -> bool:
        return "model_type" in probes.names_used(_validator(module))

    def apply(self, module: ModuleType, edits: Edits) -> None:
        validator = _validator(module)
        probes.expect_fingerprint(validator, "c77d25a440ad", mentioning="model_type")
        # In place, because pydantic has compiled it into this config and all that enclose it.
        edits.wrap_in_place(validator, functools.partial(_verify, _listed_types(validator)))

    def required_by(self, speculation: Speculation) -> bool:
        try:
            listed = _listed_types(_validator(sys.modules[self.module]))
        except Misfit:
            return False  # Whoever replaced the validator speaks for it.
        return bool(listed) and _wrongly_refused(listed, speculation)


def _validator(module: ModuleType) -> FunctionType:
    return probes.defined_in(module, module.SpeculativeConfig._verify_args)


def _listed_types(validator: FunctionType) -> tuple[str, ...]:
    for constant in probes.constants_used(validator):
        if isinstance(constant, tuple) and LISTED_TYPE in constant:
            return constant
    return ()


def _wrongly_refused(listed: tuple[str, ...], speculation: Speculation) -> bool:
    target = speculation.target
    return (
        methods.used_by(speculation) in methods.WITH_AUX_STATES
        and not any(name in target.text_fields["model_type"] for name in listed)
        and targets.refusal(target.architecture) is None
    )


def _verify(listed: tuple[str, ...], verify: Original, speculative: Any) -> Any:
    speculation = Speculation.from_config(speculative)
    if not (speculation and _wrongly_refused(listed, speculation)):
        return verify(speculative)
    config = speculative.target_model_config.hf_text_config
    true_type, config.model_type = config.model_type, LISTED_TYPE
    try:
        return verify(speculative)
    finally:
        config.model_type = true_type
