"""MiniMax-M3's dense layers in plain torch, so that its aux states can be checked on the host."""

import wrapt
from torch.nn.functional import rms_norm
from vllm import _custom_ops

from vllm_accel.platforms.host import model_kernels
from vllm_accel.platforms.host.model_kernels import _rotary_embedding


def install():
    model_kernels.install()
    _custom_ops.fused_minimax_m3_qknorm_rope_kv_insert = _norm_and_rotate
    wrapt.register_post_import_hook(_replace_norm, "vllm.models.minimax_m3.nvidia.ops.norm_mxfp8")


def _norm_and_rotate(
    qkv,
    query_weight,
    key_weight,
    cos_sin,
    positions,
    num_heads,
    num_kv_heads,
    _rotary_dim,
    eps,
    *sparse,
    **options,
):
    assert not sparse
    assert options.keys() <= {"kv_cache_dtype"}
    heads = qkv.unflatten(1, (num_heads + 2 * num_kv_heads, -1))
    queries, keys, _ = heads.tensor_split([num_heads, num_heads + num_kv_heads], dim=1)
    queries.copy_(_gemma_norm(queries, query_weight, eps))
    keys.copy_(_gemma_norm(keys, key_weight, eps))
    _rotary_embedding(positions, queries, keys, heads.shape[-1], cos_sin, neox=True)


def _replace_norm(module):
    """Its Triton kernel gives bfloat16, whatever the model's type."""
    vars(module)["gemma_rmsnorm_mxfp8"] = _add_and_norm


def _add_and_norm(x, weight, eps, residual, mxfp8):
    assert not mxfp8, "Only FlashInfer's linear layers ask for it."
    return _gemma_norm(x if residual is None else residual.add_(x), weight, eps), None


def _gemma_norm(x, weight, eps):
    return rms_norm(x.float(), weight.shape, 1 + weight.float(), eps).to(x.dtype)
