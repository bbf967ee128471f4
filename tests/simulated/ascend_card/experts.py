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
    """The rows in the experts' order, where each went, and how many each expert has."""
    assert (active_num, list(active_expert_range)) == (ids.numel(), [0, expert_num])
    assert (expert_tokens_num_type, expert_tokens_num_flag, quant_mode) == (COUNTS, True, -1)
    order = ids.flatten().argsort(stable=True)
    counts = ids.flatten().bincount(minlength=expert_num)
    return x[order // ids.shape[1]], order.argsort().int(), counts, torch.empty(0)


def grouped_matmul(x, weight, *, group_list, split_item, group_type, group_list_type):
    assert (split_item, group_type, group_list_type) == (2, 0, COUNTS)
    (rows,), (matrices,) = x, weight
    pairs = zip(rows.split(group_list.tolist()), matrices, strict=True)
    return [torch.cat([part @ matrix for part, matrix in pairs])]


def token_unpermute(rows, places, probs):
    return (rows[places.long()].unflatten(0, probs.shape) * probs[..., None]).sum(1).to(rows.dtype)
