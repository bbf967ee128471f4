"""Puts plain torch behind the card's operators, for CPU tensors.

torch_npu's schemas are its own, and reject a wrong keyword, type or rank.
"""

import sys
from types import ModuleType

import torch
from triton.runtime.interpreter import InterpretedFunction

from tests.simulated.any_card.graphs import capture_triton
from tests.simulated.ascend_card import attention, drafting, experts, layers
from tests.simulated.ascend_card.graphs import into_out

# vllm-ascend's own kernels cannot load without CANN. These are as in its csrc/torch_binding.cpp.
SCHEMAS = [
    "device_print(str msg) -> ()",
    "device_print_tensor(Tensor tensor) -> ()",
    "npu_scatter_pa_kv_cache(Tensor key, Tensor value, Tensor(a!) key_cache,"
    " Tensor(b!) value_cache, Tensor slot_mapping, *, str cache_mode='Norm',"
    " str scatter_mode='None') -> ()",
    "npu_add_rms_norm_bias(Tensor x1, Tensor x2, Tensor gamma, Tensor? beta=None,"
    " float epsilon=1e-6) -> (Tensor y, Tensor rstd, Tensor x)",
    "moe_gating_top_k(Tensor x, int k, int k_group, int group_count, int group_select_mode,"
    " int renorm, int norm_type, bool out_flag, float routed_scaling_factor, float eps,"
    " Tensor? bias_opt=None) -> (Tensor y, Tensor expert_idx, Tensor out)",
    "npu_moe_init_routing_custom(Tensor x, Tensor expert_idx, *, Tensor? scale=None,"
    " Tensor? offset=None, int active_num=-1, int expert_capacity=-1, int expert_num=-1,"
    " int drop_pad_mode=0, int expert_tokens_num_type=0, bool expert_tokens_num_flag=False,"
    " int quant_mode=0, int[2] active_expert_range=[], int row_idx_type=0)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    "npu_copy_and_expand_eagle_inputs(Tensor target_token_ids, Tensor target_positions,"
    " Tensor next_token_ids, Tensor query_start_loc, Tensor query_end_loc, int padding_token_id,"
    " int parallel_drafting_token_id, int num_padding_slots_per_request, bool shift_input_ids,"
    " int total_draft_tokens) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    # DeepSeek-V4 looks these up as its cache is planned. Any call is an error.
    "npu_sparse_attn_sharedkv() -> ()",
    "npu_sparse_attn_sharedkv_metadata() -> ()",
]
REFERENCES = {
    "npu": {
        "npu_fused_infer_attention_score": attention.fused_attention,
        "npu_fused_infer_attention_score_v2": attention.fused_attention_v2,
        "npu_fused_infer_attention_score.out": into_out(attention.fused_attention),
        "npu_fused_infer_attention_score_v2.out": into_out(attention.fused_attention_v2),
        "_npu_fused_infer_attention_score_get_max_workspace": attention.workspace,
        "_npu_fused_infer_attention_score_v2_get_max_workspace": attention.workspace,
        "npu_attention_update": attention.merge_attention,
        "npu_scatter_pa_kv_cache": attention.write_cache,
        "npu_gather_pa_kv_cache": attention.gather_cache,
        "npu_kv_rmsnorm_rope_cache": attention.write_latent_cache,
        "npu_rms_norm": layers.rms_norm,
        "npu_add_rms_norm": layers.add_rms_norm,
        "npu_swiglu": layers.swiglu,
        "npu_top_k_top_p": layers.top_k_top_p,
        "npu_interleave_rope": layers.interleave_rope,
        "npu_transpose_batchmatmul": layers.transpose_batchmatmul,
        "npu_format_cast": lambda tensor, layout, **options: tensor,  # the same values
        "npu_moe_gating_top_k": experts.gating_top_k,
        "npu_moe_init_routing_v2": experts.init_routing,
        "npu_grouped_matmul": experts.grouped_matmul,
        "npu_moe_token_unpermute": experts.token_unpermute,
    },
    "atb": {
        "_npu_reshape_and_cache": attention.write_cache,
        "npu_paged_cache_load.out": attention.read_cache,
        "npu_ring_mla.out": attention.ring_mla,
        "_npu_matmul_add_fp32": lambda x, weight, c: None,  # a warm-up, whose result nothing reads
    },
    "_C_ascend": {
        "npu_scatter_pa_kv_cache": attention.write_cache,
        "npu_add_rms_norm_bias": layers.add_rms_norm_bias,
        "moe_gating_top_k": experts.gating_top_k,
        "npu_moe_init_routing_custom": experts.init_routing,
        "npu_copy_and_expand_eagle_inputs": drafting.copy_and_expand_inputs,
    },
}
# Every other Triton kernel runs in the interpreter.
KERNELS = {
    "_triton_rope": layers.rope_kernel,
    "_split_qkv_and_compute_local_qk_var_kernel": layers.split_qkv_kernel,
    "_apply_global_rmsnorm_kernel": layers.global_norm_kernel,
}
_libraries = {}  # A registration lasts as long as its library.


def install():
    for name in ("vllm_ascend.vllm_ascend_C", "vllm_ascend.meta_registration"):
        sys.modules[name] = ModuleType(name)
    _libraries.update({space: torch.library.Library(space, "FRAGMENT") for space in REFERENCES})
    for schema in SCHEMAS:
        _libraries["_C_ascend"].define(schema)
    for space, references in REFERENCES.items():
        for name, reference in references.items():
            _libraries[space].impl(name, reference, "CPU")
    interpret = InterpretedFunction.run

    def run(kernel, *args, **kwargs):
        if reference := KERNELS.get(kernel.fn.__name__):
            return reference(**dict(zip(kernel.arg_names, args, strict=False)), **kwargs)
        return interpret(kernel, *args, **kwargs)

    InterpretedFunction.run = run
    capture_triton()
