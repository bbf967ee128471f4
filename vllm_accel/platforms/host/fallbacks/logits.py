"""Applies a request's sampling parameters to its logits, in place. They are float32 by now."""

import numpy as np
import torch

from vllm_accel.platforms.host.fallbacks.registry import Array, replaces


def _bits(words: Array, count: int) -> Array:
    return np.unpackbits(words.view(np.uint8), count=count, bitorder="little").view(bool)


@replaces("worker.gpu.sample.gumbel.apply_temperature")
def divide_by_temperature(logits: Array, expanded_idx_mapping: Array, temperature: Array) -> None:
    for scores, divisor in zip(logits, temperature[expanded_idx_mapping], strict=True):
        if divisor:
            scores /= divisor


@replaces("worker.gpu.sample.min_p.apply_min_p")
def keep_likely(logits: Array, expanded_idx_mapping: Array, min_p: Array) -> None:
    for scores, share in zip(logits, min_p[expanded_idx_mapping], strict=True):
        if share:
            scores[scores < scores.max() + np.log(share)] = -np.inf


@replaces("sample.ops.topk_topp_sampler.apply_top_k_top_p", ignoring=["has_topp_only_rows"])
def keep_best(logits: torch.Tensor, k: Array | None, p: Array | None) -> torch.Tensor:
    """Tokens that tie with the last one kept are kept too."""
    if k is None and p is None:
        return logits
    logits = logits.float()
    for index, scores in enumerate(logits.numpy()):
        kept = scores
        if k is not None and k[index] < len(scores):
            kept = np.partition(scores, -k[index])[-k[index] :]
        if p is not None and p[index] < 1:
            kept = np.sort(kept)[::-1]
            mass = np.exp(kept - kept[0]).cumsum(dtype=np.float64)
            kept = kept[: mass.searchsorted(p[index] * mass[-1]) + 1]
        scores[scores < kept.min()] = -np.inf
    return logits


@replaces("worker.gpu.sample.penalties.bincount", ignoring=["max_prefill_len"])
def count_tokens(
    expanded_idx_mapping: Array,
    all_token_ids: Array,
    prompt_len: Array,
    prefill_len: Array,
    prompt_bin_mask: Array,
    output_bin_counts: Array,
) -> None:
    for row in expanded_idx_mapping.tolist():
        prompt, output = np.split(all_token_ids[row, : prefill_len[row]], [prompt_len[row]])
        seen = np.zeros(32 * prompt_bin_mask.shape[1], bool)
        seen[prompt] = True
        prompt_bin_mask[row] = np.packbits(seen, bitorder="little").view(np.int32)
        output_bin_counts[row] = np.bincount(output, minlength=output_bin_counts.shape[1])


@replaces("worker.gpu.sample.penalties.apply_penalties")
def penalise_repeats(
    logits: Array,
    expanded_idx_mapping: Array,
    token_ids: Array,
    expanded_local_pos: Array,
    repetition_penalty: Array,
    frequency_penalty: Array,
    presence_penalty: Array,
    prompt_bin_mask: Array,
    output_bin_counts: Array,
) -> None:
    for index, (scores, row) in enumerate(zip(logits, expanded_idx_mapping, strict=True)):
        repetition = repetition_penalty[row]
        if repetition == 1 and not frequency_penalty[row] and not presence_penalty[row]:
            continue
        counts = output_bin_counts[row, : len(scores)].copy()
        drafts = _drafts_before(index, token_ids, expanded_local_pos)
        np.add.at(counts, drafts[drafts >= 0], 1)
        seen = np.flatnonzero(_bits(prompt_bin_mask[row], len(scores)) | (counts > 0))
        scores[seen] *= np.where(scores[seen] > 0, 1 / repetition, repetition)
        scores[seen] -= frequency_penalty[row] * counts[seen]
        scores[seen] -= presence_penalty[row] * (counts[seen] > 0)


def _drafts_before(index: int, input_ids: Array, local_positions: Array) -> Array:
    """The draft tokens that must have been accepted for the logits at `index` to count."""
    return input_ids[index - local_positions[index] + 1 : index + 1]


@replaces("worker.gpu.sample.logit_bias.apply_logit_bias")
def bias_and_restrict(
    logits: Array,
    expanded_idx_mapping: Array,
    pos: Array,
    num_allowed_token_ids: Array,
    allowed_token_ids: Array,
    num_logit_bias: Array,
    logit_bias_token_ids: Array,
    logit_bias: Array,
    min_lens: Array,
    num_stop_token_ids: Array,
    restore_when_all_masked: Array,
    stop_token_ids: Array,
    check_all_masked_rows: bool,
) -> None:
    for scores, row, position in zip(logits, expanded_idx_mapping, pos, strict=True):
        if len(allowed := allowed_token_ids[row, : num_allowed_token_ids[row]]):
            kept = scores[allowed]
            scores[:] = -np.inf
            scores[allowed] = kept
        biased = slice(num_logit_bias[row])
        scores[logit_bias_token_ids[row, biased]] += logit_bias[row, biased]
        if position + 1 < min_lens[row]:
            stops = stop_token_ids[row, : num_stop_token_ids[row]]
            kept = scores[stops]
            scores[stops] = -np.inf
            if check_all_masked_rows and restore_when_all_masked[row] and scores.max() == -np.inf:
                scores[stops] = kept  # A grammar allows nothing else.


@replaces("worker.gpu.sample.bad_words.apply_bad_words", ignoring=["max_num_bad_words"])
def forbid_words(
    logits: Array,
    expanded_idx_mapping: Array,
    bad_word_token_ids: Array,
    bad_word_offsets: Array,
    num_bad_words: Array,
    all_token_ids: Array,
    prompt_len: Array,
    total_len: Array,
    input_ids: Array,
    expanded_local_pos: Array,
) -> None:
    for index, row in enumerate(expanded_idx_mapping.tolist()):
        written = all_token_ids[row, prompt_len[row] : total_len[row]].tolist()
        written += _drafts_before(index, input_ids, expanded_local_pos).tolist()
        for word in range(num_bad_words[row]):
            start, end = bad_word_offsets[row, word : word + 2]
            *prefix, last = bad_word_token_ids[row, start:end].tolist()
            if not prefix or written[-len(prefix) :] == prefix:
                logits[index, last] = -np.inf


@replaces("worker.gpu.structured_outputs._apply_grammar_bitmask_kernel")
def follow_grammar(
    logits: torch.Tensor,
    logits_indices: Array,
    cu_num_logits: Array,
    bitmask: Array,
    vocab_size: int,
    MASK_STRIDE: int,
) -> None:
    """Mask the tokens that a grammar forbids. Here the logits are still in the model's type."""
    for allowed, code in zip(bitmask, logits_indices.tolist(), strict=True):
        request, offset = divmod(code, MASK_STRIDE)
        index = cu_num_logits.item(request) + offset
        if index < cu_num_logits.item(request + 1):
            logits[index].masked_fill_(torch.from_numpy(~_bits(allowed, vocab_size)), -torch.inf)
