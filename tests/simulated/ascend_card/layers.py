"""The card's norms, activations, rotary embeddings, products and sampling, in plain torch."""

import torch


def rms_norm(x, gamma, epsilon=1e-6):
    scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon)
    return (x * scale * gamma).to(x.dtype), scale


def add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    return *rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def add_rms_norm_bias(x1, x2, gamma, beta=None, epsilon=1e-6):
    normed, scale, total = add_rms_norm(x1, x2, gamma, epsilon)
    return normed if beta is None else normed + beta, scale, total


def swiglu(x, dim=-1):
    gate, up = x.float().chunk(2, dim)
    return (torch.nn.functional.silu(gate) * up).to(x.dtype)


def interleave_rope(x, cos, sin):
    """Takes the pairs interleaved, and gives them as two halves."""
    real, imaginary = x[..., 0::2], x[..., 1::2]
    turned = torch.cat([real, imaginary], -1) * cos + torch.cat([-imaginary, real], -1) * sin
    return turned.to(x.dtype)


def transpose_batchmatmul(x, weight, *, perm_x1=(0, 1, 2), perm_x2=(0, 1, 2), perm_y=(1, 0, 2)):
    return (x.permute(*perm_x1) @ weight.permute(*perm_x2)).permute(*perm_y).contiguous()


def rope_kernel(*, q_ptr, k_ptr, cos_sin_ptr, pos_ptr, rope_dim, IS_NEOX_STYLE, **shapes):
    """vllm-ascend's Triton kernel, which would take nine tenths of the interpreter's time."""
    cos, sin = cos_sin_ptr[pos_ptr.long(), None].float().chunk(2, -1)
    for heads in (q_ptr[..., :rope_dim], k_ptr[..., :rope_dim]):
        a, b = heads.chunk(2, -1) if IS_NEOX_STYLE else (heads[..., 0::2], heads[..., 1::2])
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin


def top_k_top_p(logits, p=None, k=None):
    ranked, order = logits.sort(-1, descending=True)
    if k is not None:
        ranked = ranked.masked_fill(torch.arange(logits.shape[-1]) >= k[:, None], -torch.inf)
    if p is not None:
        shares = ranked.float().softmax(-1)
        ranked = ranked.masked_fill(shares.cumsum(-1) - shares >= p[:, None], -torch.inf)
    return torch.empty_like(logits).scatter(-1, order, ranked)


def split_qkv_kernel(*, input_ptr, q_out_ptr, k_out_ptr, v_out_ptr, qk_var_ptr, **shapes):
    """With the next, MiniMax-M2's norm and RoPE: vllm-ascend's kernels, as slow to interpret."""
    outputs = q_out_ptr, k_out_ptr, v_out_ptr
    parts = input_ptr.split([each.shape[1] for each in outputs], dim=1)
    for output, part in zip(outputs, parts, strict=True):
        output[:] = part
    qk_var_ptr[:] = torch.stack([part.float().square().mean(1) for part in parts[:2]], dim=1)


def global_norm_kernel(
    *, q_ptr, k_ptr, cos_ptr, sin_ptr, q_weight_ptr, k_weight_ptr, qk_global_var_ptr, eps,
    inv_tp_world, head_dim, rotary_dim, **shapes,
):  # fmt: skip
    scales = torch.rsqrt(qk_global_var_ptr * inv_tp_world + eps).split(1, dim=1)
    cos, sin = (each[:, None, : rotary_dim // 2] for each in (cos_ptr, sin_ptr))
    for x, weight, scale in zip((q_ptr, k_ptr), (q_weight_ptr, k_weight_ptr), scales, strict=True):
        x[:] = x * scale * weight
        a, b = x.unflatten(1, (-1, head_dim))[..., :rotary_dim].chunk(2, -1)
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin
