"""vLLM's compiled operators, in plain torch. An option that has no stand-in fails.

The schemas of `_C` are read from the installed wheel's libraries, so they are that release's own.
"""

import inspect
import mmap
import re
from importlib.util import find_spec
from pathlib import Path

import torch
from torch.nn import functional

from tests.simulated.any_card.memory import mapped_to_card
from tests.simulated.rocm_card.attention import as_stored, attend, quantised, read, spans, write
from tests.support.cache import built_once

# PyPI's wheel has no `_rocm_C`. These follow csrc/rocm/torch_bindings.cpp.
ROCM_SCHEMAS = (
    "LLMM1(Tensor in_a, Tensor in_b, int rows_per_block) -> Tensor",
    "wvSplitK(Tensor in_a, Tensor in_b, Tensor? in_bias, int CuCount) -> Tensor",
    "paged_attention(Tensor! out, Tensor exp_sums, Tensor max_logits, Tensor tmp_out, "
    "Tensor query, Tensor key_cache, Tensor value_cache, int num_kv_heads, float scale, "
    "Tensor block_tables, Tensor seq_lens, Tensor? query_start_loc, int block_size, "
    "int max_seq_len, Tensor? alibi_slopes, str kv_cache_dtype, Tensor k_scale, Tensor v_scale, "
    "Tensor? fp8_out_scale, str mfma_type, bool use_interleaved_v_cache=False) -> ()",
)
# These have only gained optional arguments over the releases.
MOE_SCHEMAS = (
    "moe_sum(Tensor input, Tensor! output, Tensor? ids=None, Tensor? expert_map=None) -> ()",
    "moe_align_block_size(Tensor ids, int experts, int block_size, Tensor! sorted_ids, "
    "Tensor! owners, Tensor! count, Tensor? expert_map=None, Tensor? scatter=None) -> ()",
    "topk_softmax(Tensor! weights, Tensor! ids, Tensor! sources, Tensor logits, bool renormalize, "
    "Tensor? bias=None, Tensor? is_padding=None) -> ()",
    "topk_sigmoid(Tensor! weights, Tensor! ids, Tensor! sources, Tensor logits, bool renormalize, "
    "Tensor? bias=None, float scale=1.0, Tensor? is_padding=None) -> ()",
)
_libraries = []  # An operator lasts as long as its library.


def install():
    compiled = _compiled_schemas()
    rocm = {schema.partition("(")[0]: schema for schema in (*ROCM_SCHEMAS, *MOE_SCHEMAS)}
    for namespace, bodies, schemas in (
        ("_C", Layers, compiled),
        ("_C_cache_ops", Caches, compiled),
        ("_rocm_C", Rocm, rocm),
        ("_moe_C", Experts, rocm),
    ):
        library = torch.library.Library(namespace, "FRAGMENT")
        _libraries.append(library)
        for name, body in inspect.getmembers(bodies, inspect.isfunction):
            if name in schemas:
                library.define(schemas[name])
                library.impl(name, body, "CPU")
    # vLLM looks up many others as it is imported. They have no body, so a call fails.
    for name, schema in compiled.items():
        if not hasattr(Layers, name):
            _libraries[0].define(schema)


def _compiled_schemas():
    libraries = sorted(Path(find_spec("vllm").origin).parent.glob("_C*.so"))

    def extract(listing):
        found = []
        for library in libraries:
            with (
                library.open("rb") as file,
                mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data,
            ):
                for arrow in re.finditer(rb"\) -> ", data):
                    found.append(
                        data[
                            data.rfind(b"\0", 0, arrow.start()) + 1 : data.find(b"\0", arrow.end())
                        ]
                    )
        listing.write_bytes(
            b"\n".join(each for each in found if re.match(rb"[\w.]+\( *Tensor", each))
        )

    listing = built_once("operators", [(each, each.stat().st_size) for each in libraries], extract)
    return {line.partition("(")[0]: line for line in listing.read_text().splitlines()}


def normed(x, weight, epsilon):
    weight = 1 if weight is None else weight
    return (functional.rms_norm(x.float(), x.shape[-1:], eps=epsilon) * weight).to(x.dtype)


class Layers:
    def get_cuda_view_from_cpu_tensor(tensor):
        return mapped_to_card(tensor)

    def weak_ref_tensor(tensor):
        return tensor.view_as(tensor)

    def rms_norm(result, x, weight, epsilon):
        result.copy_(normed(x, weight, epsilon))

    def fused_add_rms_norm(x, residual, weight, epsilon):
        x.copy_(normed(residual.add_(x), weight, epsilon))

    def silu_and_mul(result, x):
        gate, up = x.float().chunk(2, -1)
        result.copy_(functional.silu(gate) * up)

    def silu_and_mul_with_clamp(result, x, limit, alpha=1, beta=0):
        gate, up = x.float().clamp(max=limit).chunk(2, -1)
        result.copy_(gate * (alpha * gate).sigmoid() * (up.clamp(min=-limit) + beta))

    def relu_squared(result, x):
        result.copy_(x.relu().square())

    def rotary_embedding(positions, query, key, head_size, table, is_neox):
        cos, sin = table[positions.flatten()].float()[:, None].chunk(2, -1)
        for each in (query,) if key is None else (query, key):
            turning = each.view(len(cos), -1, head_size)[..., : table.shape[-1]]
            real, imaginary = (
                turning.chunk(2, -1) if is_neox else (turning[..., ::2], turning[..., 1::2])
            )
            turned = real * cos - imaginary * sin, imaginary * cos + real * sin
            real.copy_(turned[0])
            imaginary.copy_(turned[1])

    def merge_attn_states(output, total, prefix, prefix_total, suffix, suffix_total, merged=None):
        # FlashAttention marks an empty context with +inf. Tokens past `merged` have none either.
        prefix_total = prefix_total.masked_fill(prefix_total.isinf(), -torch.inf)
        prefix_total[:, len(output) if merged is None else merged :] = -torch.inf
        both = prefix_total.logaddexp(suffix_total)
        share = (prefix_total - both).exp().T[..., None]
        output.copy_(torch.where(share > 0, share * prefix + (1 - share) * suffix, suffix))
        if total is not None:
            total.copy_(both)

    def fused_kimi_k3_mla_kv_concat(plain, rotary, key):
        rotary = rotary.reshape(len(plain), 1, -1).expand(*plain.shape[:2], -1)
        key.copy_(torch.cat([plain, rotary], -1))

    def fused_minimax_m3_qknorm_rope_kv_insert(
        qkv, q_weight, k_weight, table, positions, heads, kv_heads, rotary_size, epsilon,
        index_q_weight=None, index_k_weight=None, index_heads=0, slots=None, index_slots=None,
        cache=None, index_cache=None, block_size=0, q_out=None, index_q_out=None,
        cache_dtype="auto",
    ):  # fmt: skip
        assert not cache_dtype.startswith("fp8")
        size, counts = len(q_weight), [heads, kv_heads, kv_heads, index_heads, min(index_heads, 1)]
        query, key, value, index_query, index_key = qkv.unflatten(1, (-1, size)).split(counts, 1)
        weights = q_weight, k_weight, index_q_weight, index_k_weight
        for each, weight in zip((query, key, index_query, index_key), weights, strict=True):
            if weight is not None:
                each.copy_(normed(each, 1 + weight.float(), epsilon))
                Layers.rotary_embedding(positions, each, None, size, table, True)
        for out, each in ((q_out, query), (index_q_out, index_query)):
            if out is not None:
                out.copy_(each.reshape_as(out))
        if cache is not None:
            write(cache.transpose(1, 2), slots, torch.cat([key, value], -1))
            write(
                index_cache,
                slots if index_slots is None else index_slots,
                index_key.to(index_cache.dtype),
            )

    def static_scaled_fp8_quant(result, x, scale, group_shape=None):
        result.copy_(quantised(x, result.dtype, scale.item()))


class Caches:
    def reshape_and_cache(key, value, keys, values, slots, cache_dtype, k_scale, v_scale):
        write(keys.movedim(3, 1), slots, as_stored(key, keys, cache_dtype, k_scale))
        write(values.movedim(3, 1), slots, as_stored(value, values, cache_dtype, v_scale))

    def reshape_and_cache_flash(key, value, keys, values, slots, cache_dtype, k_scale, v_scale):
        write(keys, slots, as_stored(key, keys, cache_dtype, k_scale))
        write(values, slots, as_stored(value, values, cache_dtype, v_scale))

    def concat_and_cache_mla(latent, rotary, cache, slots, cache_dtype, scale, skip_scale=False):
        scale = 1 if skip_scale else scale
        write(cache, slots, as_stored(torch.cat([latent, rotary], -1), cache, cache_dtype, scale))

    def gather_and_maybe_dequant_cache(
        cache, result, tables, starts, token_to_seq, count, cache_dtype, scale, skips
    ):
        for index, rows in enumerate(spans(starts)):
            skip = 0 if skips is None else int(skips[index])
            end = skip + rows.stop - rows.start
            result[rows] = read(cache, tables[index], end, scale, cache_dtype)[skip:]


class Experts:
    def topk_softmax(weights, ids, sources, logits, renormalize, bias=None, padding=None):
        _route(weights, ids, logits.float().softmax(1), renormalize, bias, padding)

    def topk_sigmoid(weights, ids, sources, logits, renormalize, bias=None, scale=1, padding=None):
        _route(weights, ids, logits.float().sigmoid(), renormalize, bias, padding)
        weights *= scale

    def moe_sum(each, total, ids=None, expert_map=None):
        if ids is not None:
            each = each.masked_fill(_local(ids, expert_map)[..., None] < 0, 0)
        total.copy_(each.sum(1))

    def moe_align_block_size(
        ids, experts, size, sorted_ids, owners, count, expert_map=None, scatter=None
    ):
        assert scatter is None
        ids = _local(ids, expert_map)
        sorted_ids.fill_(ids.numel())
        owners.fill_(-1)
        count.zero_()
        for expert in (each for each in range(experts) if each in ids):
            for block in (ids.flatten() == expert).nonzero().flatten().split(size):
                sorted_ids[int(count) :][: len(block)] = block
                owners[int(count) // size] = expert
                count += size


def _route(weights, ids, scores, renormalize, bias, padding):
    ids.copy_((scores + (0 if bias is None else bias)).topk(ids.shape[1]).indices)
    chosen = scores.gather(1, ids.long())
    weights.copy_(chosen / (chosen.sum(1, keepdim=True) if renormalize else 1))
    if padding is not None:
        ids[padding[: len(ids)]] = -1


def _local(ids, expert_map):
    """Number the experts as this rank does, with -1 for those of other ranks and for padding."""
    return ids if expert_map is None else expert_map[ids.long()].masked_fill(ids < 0, -1)


class Rocm:
    def LLMM1(weight, x, rows_per_block):
        return functional.linear(x, weight)

    def wvSplitK(weight, x, bias, compute_units):
        return functional.linear(x, weight, bias)

    def paged_attention(
        out, exp_sums, max_logits, tmp_out, query, keys, values, kv_heads, scale, tables, lengths,
        starts, block_size, longest, alibi, cache_dtype, k_scale, v_scale, out_scale, mfma_type,
    ):  # fmt: skip
        assert alibi is out_scale is None
        for rows, blocks, length in zip(spans(starts), tables, lengths, strict=False):
            if rows.stop - rows.start == 1:  # It leaves longer queries to the prefill kernel.
                key = read(keys.movedim(3, 1), blocks, length, k_scale, cache_dtype).flatten(2)
                value = read(values.movedim(3, 1), blocks, length, v_scale, cache_dtype)
                out[rows] = attend(query[rows], key, value, scale)[0]
