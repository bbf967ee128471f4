"""Shows a draft the target's embeddings and head, wherever the target keeps them.

Every drafter, vllm-ascend's included, looks only at `model.embed_tokens` and `lm_head`.
"""

from typing import Any

from torch import nn
from transformers import PreTrainedModel
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models import utils

from vllm_accel.runtime.capture.decoder import find_decoder, language_model_of

_NAMES_OF_EMBEDDINGS = ("embed_tokens", "word_embeddings", "tok_embeddings", "wte")


def expose(model: Any) -> None:
    language_model, decoder = language_model_of(model), find_decoder(model)
    table = _token_embeddings(language_model)
    _alias(language_model, "model", decoder and decoder.module)
    inner = getattr(language_model, "model", None)
    if inner is not None and not hasattr(inner, "embedding"):
        _alias(inner, "embed_tokens", table)
    if not hasattr(model, "lm_head"):
        heads = (
            module for module in language_model.modules() if isinstance(module, ParallelLMHead)
        )
        _alias(language_model, "lm_head", next(heads, table))


def keep_on_last_stage(model: Any, vllm_config: Any) -> None:
    """Give the last stage, where the draft runs, a table for the embeddings to load into."""
    if not utils.spec_decode_needs_target_embed(vllm_config):
        return
    if isinstance(getattr(language_model_of(model), "model", None), PreTrainedModel):
        return  # vLLM's Transformers backend sees to it.
    for path, module in list(model.named_modules()):
        owner, _, name = path.rpartition(".")
        if name in _NAMES_OF_EMBEDDINGS and isinstance(module, utils.PPMissingLayer):
            table = VocabParallelEmbedding(
                vllm_config.model_config.get_vocab_size(),
                vllm_config.model_config.get_hidden_size(),
                quant_config=vllm_config.quant_config,
                prefix=path,
            )
            setattr(model.get_submodule(owner), name, table)


def _alias(owner: Any, name: str, value: Any) -> None:
    # Past nn.Module's own bookkeeping, so that no weight gains a second name.
    if value is not None and not hasattr(owner, name):
        vars(owner)[name] = value


def _token_embeddings(language_model: Any) -> nn.Module | None:
    """Tables of positions, n-grams and per-layer inputs come after it."""
    inner = getattr(language_model, "model", None)
    within = inner.get_input_embeddings() if isinstance(inner, PreTrainedModel) else language_model
    for module in within.modules():
        if isinstance(module, VocabParallelEmbedding) and not isinstance(module, ParallelLMHead):
            return module
    return None
