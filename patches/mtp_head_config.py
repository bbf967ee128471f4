import copy
from typing import Any

from vllm_accel import methods
from vllm_accel.patching import Consequence, Fix, Original, Speculation, wraps

POSITIONS = (
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "partial_rotary_factor",
    "max_position_embeddings",
    "original_max_position_embeddings",
)


class MtpHeadConfig(Fix):
    """Gives an MTP head its target's `--revision`, and the RoPE and length of its `--hf-overrides`.
    vLLM opens the checkpoint again for the head, without them. Past the saved length it then drafts
    nothing for the whole batch, or shortens the server.

    From 0.35, vLLM passes on `rope_parameters`, but neither `rope_scaling` nor the length.
    """

    module = "vllm.engine.arg_utils"
    upstream = "https://github.com/vllm-project/vllm/issues/58080"
    without = Consequence.LESS_SPEED

    def required_by(self, speculation: Speculation) -> bool:
        is_head = methods.used_by(speculation) is methods.MTP and speculation.draft_in_target
        return is_head and speculation.target.overridden

    @wraps("EngineArgs.create_speculative_config", "target_model_config", in_place=True)
    def like_its_target(
        self, create: Original, engine_args: Any, target_model_config: Any, *a: Any, **kw: Any
    ) -> Any:
        target, given = target_model_config, engine_args.speculative_config or {}
        method = given.get("method") or getattr(engine_args, "spec_method", None)
        apart = given.get("model") or getattr(engine_args, "spec_model", None)
        if methods.named(method) is methods.MTP and not apart:
            pins = {name: getattr(target, name) for name in ("revision", "code_revision")}
            engine_args.speculative_config = {k: v for k, v in pins.items() if v} | given
        speculative = create(engine_args, target, *a, **kw)
        if (speculation := Speculation.from_config(speculative)) and self.required_by(speculation):
            head = speculative.draft_model_config
            for name in POSITIONS:
                if name in vars(target.hf_text_config):
                    value = copy.deepcopy(getattr(target.hf_text_config, name))
                    setattr(head.hf_text_config, name, value)
            head.max_model_len = speculative.max_model_len or target.max_model_len
        return speculative
