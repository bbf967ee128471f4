"""The card's operators for a mixture of experts, in plain torch."""

import torch

SOFTMAX, SIGMOID = 0, 1
COUNTS = 1


def gating_top_k(
    x, k, k_group=1, group_count=1, group_select_mode=0, renorm=0, norm_type=SOFTMAX,
    out_flag=False, routed_scaling_factor=1.0, eps=1e-20, bias=None,
):  # fmt: skip
    scores = {SOFTMAX: x.float().softmax(-1), SIGMOID: x.float().sigmoid()}[norm_type]
    groups = (scores if bias is None else scores + bias).unflatten(1, (group_count, -1))
    merit = groups.topk(2).values.sum(-1) if group_select_mode else groups.amax(-1)
    dropped = merit.argsort(descending=True)[:, k_group:, None].expand(-1, -1, groups.shape[-1])
    ids = groups.scatter(1, dropped, -torch.inf).flatten(1).topk(k).indices
    weights = scores.gather(1, ids)
    if renorm or norm_type == SIGMOID:
        weights = weights / (weights.sum(-1, keepdim=True) + eps)
    return (weights * routed_scaling_factor).to(x.dtype), ids.int(), scores


def init_routing(
    x, ids, *, active_num, expert_num, expert_tokens_num_type, expert_tokens_num_flag,
    active_expert_range, quant_mode=-1,
):  # fmt: skip
    """The rows in this rank's experts' order, where each went or -1, and each expert's count."""
    assert active_num == ids.numel()
    assert (expert_tokens_num_type, expert_tokens_num_flag, quant_mode) == (COUNTS, True, -1)
    (first, end), chosen = active_expert_range, ids.flatten()
    elsewhere = (chosen < first) | (chosen >= end)
    order = chosen.masked_fill(elsewhere, expert_num).argsort(stable=True)
    places = order.argsort().int().masked_fill(elsewhere, -1)
    counts = chosen.bincount(minlength=expert_num)[first:end]
    return x[order // ids.shape[1]], places, counts, torch.empty(0)


def grouped_matmul(x, weight, *, group_list, split_item, group_type, group_list_type):
    assert (split_item, group_type, group_list_type) == (2, 0, COUNTS)
    (rows,), (matrices,) = x, weight
    *parts, unused = rows.tensor_split(group_list.cumsum(0).tolist())
    products = [part @ matrix for part, matrix in zip(parts, matrices, strict=True)]
    return [torch.cat([*products, unused.new_zeros(len(unused), matrices.shape[-1])])]


def token_unpermute(rows, places, probs):
    return (rows[places.long()].unflatten(0, probs.shape) * probs[..., None]).sum(1).to(rows.dtype)
