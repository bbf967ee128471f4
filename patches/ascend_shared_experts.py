from types import ModuleType
from typing import Any

from vllm_accel import methods
from vllm_accel.findings import Refused
from vllm_accel.patching import (
    Consequence,
    Fix,
    Misfit,
    Original,
    Span,
    Speculation,
    probes,
    wraps,
)

WRAPPER = "SharedExpertMLP"


class AscendSharedExperts(Fix):
    """Lets HunYuan MoE load on Ascend, like any model of the Transformers backend that has a shared
    expert. vLLM wraps that expert, and vllm-ascend looks for its projections on the wrapper."""

    module = "vllm_ascend.ops.fused_moe.shared_experts"
    upstream = (
        "https://github.com/vllm-project/vllm-ascend/blob/v0.35.0rc1/"
        "vllm_ascend/ops/fused_moe/shared_experts.py#L188"
    )
    releases = Span(began="0.35")
    without = Consequence.CRASH
    precautionary = True

    def probe(self, module: ModuleType) -> None:
        executor = module.AscendSharedExperts
        steps = executor.part1, executor.apply_activation, executor.part2
        names = "gate_up_proj", "act_fn", "down_proj"
        if not all(name in probes.names_used(f) for name, f in zip(names, steps, strict=True)):
            raise Misfit("a shared expert no longer runs in the three steps that we know")

    def required_by(self, speculation: Speculation) -> bool:
        return methods.used_by(speculation).has_draft and speculation.target.experts > 0

    @wraps("AscendSharedExperts.__init__", "layer", "moe_config")
    def take_whole(
        self, init: Original, executor: Any, layer: Any, moe_config: Any, *args: Any, **kwargs: Any
    ) -> None:
        if type(layer).__name__ != WRAPPER or hasattr(layer, "gate_up_proj"):
            init(executor, layer, moe_config, *args, **kwargs)
            return
        init(executor, _InOneStep(layer), moe_config, *args, **kwargs)
        if executor.parallel_mode().name != "TENSOR_PARALLEL":
            # The other layouts assume a split of the weights that this backend may not make.
            raise Refused(
                "On Ascend, this model's shared experts run only under plain tensor parallelism. "
                "Leave out --enable-expert-parallel and enable_shared_expert_dp."
            )


class _InOneStep:
    """The expert in vllm-ascend's three steps, of which the last does all the work."""

    def __init__(self, expert: Original) -> None:
        self._expert = expert

    def __call__(self, states: Any) -> Any:
        return self._expert(states)

    def gate_up_proj(self, states: Any) -> tuple[Any, None]:
        return states, None

    def act_fn(self, states: Any) -> Any:
        return states

    def down_proj(self, states: Any) -> tuple[Any, None]:
        return self._expert(states), None
