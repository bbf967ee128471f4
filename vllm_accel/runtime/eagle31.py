"""What later drafts compute, added to a built draft of a vLLM that predates it.

All of it lies outside the part that vLLM compiles.
"""

from collections.abc import Callable
from typing import Any

from vllm_accel import methods
from vllm_accel.compat.configs import Fields, Speculation
from vllm_accel.methods.eagle import fields
from vllm_accel.patching import Edits, probes


def lacking(draft_class: type) -> bool:
    return "fc_norm" not in probes.names_used(vars(draft_class)["combine_hidden_states"])


def used_by(speculation: Speculation) -> bool:
    draft = speculation.draft_fields
    later = draft.get("fc_norm") or draft.get("norm_output") or _count(draft) != 3
    return methods.used_by(speculation) is methods.EAGLE3 and bool(later)


def add_to(draft_class: type, edits: Edits) -> None:
    edits.wrap(draft_class, "__init__", _then_extend)
    edits.wrap(draft_class, "forward", _then_choose_state)


def _count(draft: Fields) -> int:
    return draft.get(fields.COUNT_KEY) or 3


def _then_extend(initialize: Callable[..., None], draft: Any, **kwargs: Any) -> None:
    import torch
    from vllm.model_executor.layers.layernorm import RMSNorm
    from vllm.model_executor.layers.linear import ReplicatedLinear

    initialize(draft, **kwargs)
    model, settings = draft.model, draft.config
    if not hasattr(model, "fc"):
        return
    old, count = model.fc, _count(vars(settings))
    width = old.input_size // 3
    if count != 3:
        model.fc = ReplicatedLinear(
            count * width,
            old.output_size,
            bias=False,
            params_dtype=old.params_dtype,
            quant_config=old.quant_config,
            prefix=old.prefix,
            return_bias=False,
        )
        if getattr(model, "input_norm", None) is not None:
            model.input_norm = RMSNorm(count * width, eps=settings.rms_norm_eps)
    if getattr(settings, "fc_norm", False):
        model.fc_norm = torch.nn.ModuleList(
            RMSNorm(width, eps=settings.rms_norm_eps) for _ in range(count)
        )

        def norm_each_state(_: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
            pairs = zip(model.fc_norm, inputs[0].split(width, dim=-1), strict=True)
            return torch.cat([norm(state.contiguous()) for norm, state in pairs], dim=-1)

        model.fc.register_forward_pre_hook(norm_each_state)


def _then_choose_state(forward: Callable[..., Any], draft: Any, *args: Any, **kwargs: Any) -> Any:
    normed, before_norm = forward(draft, *args, **kwargs)
    return normed, normed if getattr(draft.config, "norm_output", False) else before_norm
