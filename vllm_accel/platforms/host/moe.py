"""Mixture-of-experts layers on the CPU, in plain torch."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import wrapt
from torch.nn.functional import gelu, linear, relu, silu
from vllm import _custom_ops
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.platforms import current_platform

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": silu,
    "swiglustep": silu,
    "swigluoai": lambda x: x * torch.sigmoid(1.702 * x),
    "swigluoai_uninterleave": torch.sigmoid,
    "gelu": gelu,
    "gelu_tanh": functools.partial(gelu, approximate="tanh"),
    "relu2": lambda x: relu(x).square(),
}


@functools.cache
def install() -> None:
    """Replace the experts, and the routers' two CUDA kernels. Call before a model is built."""
    CustomOp.register_oot(HostMoEMethod, name=UnquantizedFusedMoEMethod.__name__)
    _custom_ops.topk_softmax = functools.partial(_route, lambda logits: logits.softmax(-1))
    _custom_ops.topk_sigmoid = functools.partial(_route, torch.sigmoid)
    wrapt.wrap_function_wrapper(FusedMoEConfig, "__post_init__", _with_ungated_experts)


def _with_ungated_experts(verify: Callable[..., None], config: Any, args: Any, kwargs: Any) -> None:
    """Allow Nemotron-H's ungated experts, which vLLM keeps to a closed list of platforms."""
    ungated = not getattr(config, "is_act_and_mul", True)
    with mock.patch.object(current_platform, "is_xpu", return_value=ungated):
        verify(*args, **kwargs)


class HostMoEMethod(UnquantizedFusedMoEMethod):
    is_monolithic = False  # vLLM routes the tokens, and adds the shared experts.

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        if layer.activation.value.removesuffix("_no_mul") not in _ACTIVATIONS:
            raise NotImplementedError(
                f"The host platform has no experts that use {layer.activation.value}. "
                "Use an accelerator or vLLM's own CPU build for this model."
            )
        super().create_weights(layer, *args, **kwargs)

    def maybe_make_prepare_finalize(self, *_: Any, **__: Any) -> None:
        """Leave the tokens of data-parallel ranks to the communicator."""

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        **_: Any,
    ) -> torch.Tensor:
        if layer.expert_map is not None:  # Under expert parallelism, -1 is another rank's.
            topk_ids = layer.expert_map[topk_ids]
        output = torch.zeros_like(x, dtype=torch.float32)
        for expert in topk_ids[topk_ids >= 0].unique().tolist():
            tokens, choices = (topk_ids == expert).nonzero(as_tuple=True)
            inputs, weights = x[tokens], topk_weights[tokens, choices, None].float()
            if layer.apply_router_weight_on_input:
                inputs, weights = (inputs * weights).to(x.dtype), torch.ones_like(weights)
            output.index_add_(0, tokens, self._run_expert(layer, expert, inputs) * weights)
        return output.to(x.dtype)

    def _run_expert(self, layer: Any, expert: int, x: torch.Tensor) -> torch.Tensor:
        biased = self.moe.has_bias
        x = linear(x, layer.w13_weight[expert], layer.w13_bias[expert] if biased else None)
        x = _activate(layer, x)
        return linear(x, layer.w2_weight[expert], layer.w2_bias[expert] if biased else None)


def _activate(layer: Any, x: torch.Tensor) -> torch.Tensor:
    name, limit = layer.activation.value, getattr(layer, "swiglu_limit", None)
    activation = _ACTIVATIONS[name.removesuffix("_no_mul")]
    if name.endswith("_no_mul"):
        return activation(x)
    if name == "swigluoai":  # GPT-OSS interleaves gate and up, and fixes the limit.
        return activation(x[:, ::2].clamp(max=7.0)) * (x[:, 1::2].clamp(-7.0, 7.0) + 1)
    gate, up = x.chunk(2, dim=-1)
    if name == "swiglustep":  # Step clamps after the activation.
        limit = limit or 7.0
        return activation(gate).clamp(max=limit) * up.clamp(-limit, limit)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if name == "swigluoai_uninterleave":  # MiniMax-M3 takes its constants from its config.
        return gate * activation(layer.swiglu_alpha * gate) * (up + layer.swiglu_beta)
    return activation(gate) * up


def _route(
    score: Callable[[torch.Tensor], torch.Tensor],
    weights: torch.Tensor,
    experts: torch.Tensor,
    _scratch: torch.Tensor,
    logits: torch.Tensor,
    renormalize: bool = False,
    e_score_correction_bias: torch.Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    is_padding: torch.Tensor | None = None,
) -> None:
    """Fill `weights` and `experts`. The bias steers the choice, but not the weights."""
    scores = score(logits.float())
    ranking = scores if e_score_correction_bias is None else scores + e_score_correction_bias
    chosen = ranking.topk(weights.shape[-1]).indices
    scores = scores.gather(-1, chosen)
    if renormalize:
        scores /= scores.sum(-1, keepdim=True)
    weights.copy_(scores * routed_scaling_factor)
    experts.copy_(chosen)
