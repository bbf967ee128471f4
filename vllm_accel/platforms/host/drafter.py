"""Drives an Eagle3 draft's passes, each as one graph.

vLLM's own loop launches dozens of small operations between passes. A GPU hides them in a captured
graph, but here they would cost more than the draft does.
"""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.forward_context import set_forward_context
from vllm.model_executor.models.llama_eagle3 import Eagle3LlamaForCausalLM

from vllm_accel.kernels.host import ops
from vllm_accel.kernels.host.paged import RaggedBatch
from vllm_accel.platforms.host.attention import HostAttentionImpl
from vllm_accel.platforms.host.fallbacks.inputs import spans
from vllm_accel.platforms.host.fallbacks.registry import Array
from vllm_accel.platforms.host.graphs.replay import with_graphs


def take_over(speculator: Any) -> None:
    """Drive this speculator's draft, if it is an ordinary one. Otherwise vLLM goes on doing so."""
    if type(getattr(speculator, "model", None)) is not Eagle3LlamaForCausalLM:
        return
    config = speculator.vllm_config
    attention = config.compilation_config.static_forward_context
    layers = {name: attention[name] for name in speculator.draft_attn_layer_names}
    if (
        config.parallel_config.world_size_across_dp == 1
        and speculator.can_reuse_target_attn_metadata
        and speculator.draft_watermarker is None
        and not speculator.enable_adaptive_verification
        and not speculator.supports_mm_inputs
        and speculator.model.model.use_aux_hidden_state
        and all(type(layer.impl) is HostAttentionImpl for layer in layers.values())
    ):
        speculator.propose = Drafter(speculator, layers).propose


class Drafter:
    def __init__(self, speculator: Any, layers: dict[str, Any]) -> None:
        self._speculator = speculator
        self._stock_propose = speculator.propose
        self._layers = layers
        self._model = speculator.model
        self._cache = speculator.draft_logits  # None for a greedy draft
        self._forward = inspect.unwrap(self._model.forward)
        self._first_pass = with_graphs(self._from_target, for_each_request=["last_rows"])
        self._fill_cache = with_graphs(self._into_the_cache)
        self._next_pass = with_graphs(self._from_draft)

    @torch.inference_mode()
    def propose(self, *step: Any, **options: Any) -> Tensor:
        # The passes below skip `compute_logits`, which is sound only while that is vLLM's own.
        if options.get("dummy_run") or "compute_logits" in vars(self._model):
            return self._stock_propose(*step, **options)
        batch, metadata, _, _, aux_states, *outcome, temperature, seeds = step[:11]
        count = options["num_speculative_tokens"]
        drafts = np.full((batch.num_reqs, self._speculator.num_speculative_steps), -1)
        ids, last_rows = _first_inputs(batch, *(tensor.numpy() for tensor in outcome))
        positions = batch.positions.numpy()[last_rows]
        metadata = {name: metadata[name] for name in self._layers}

        with set_forward_context(metadata, self._speculator.vllm_config):
            inputs = {"ids": torch.from_numpy(ids), "positions": batch.positions}
            inputs["aux_states"] = torch.cat(aux_states, dim=-1)
            if not count:
                self._fill_cache(**inputs)
                return torch.from_numpy(drafts)
            head, hidden = self._first_pass(last_rows=torch.from_numpy(last_rows), **inputs)
            for index in range(count):
                if self._cache is None:
                    drafts[:, index] = self._in_target_vocabulary(head.numpy())
                else:
                    keys = torch.from_numpy(positions + 1), batch.idx_mapping, temperature, seeds
                    drawn = self._speculator.sample_draft(
                        head, *keys, torch.tensor(index), self._cache
                    )
                    drafts[:, index] = drawn.numpy()
                if index + 1 == count:
                    break
                positions = np.minimum(positions + 1, self._speculator.max_model_len - 1)
                for name, layer in self._layers.items():
                    metadata[name] = _one_token_each(metadata[name], positions, layer.kv_cache)
                head, hidden = self._next_pass(
                    ids=torch.from_numpy(drafts[:, index]),
                    positions=torch.from_numpy(positions),
                    hidden=hidden,
                )
        return torch.from_numpy(drafts)

    def _into_the_cache(self, ids: Tensor, positions: Tensor, aux_states: Tensor) -> tuple[()]:
        self._forward(ids, positions, self._model.combine_hidden_states(aux_states))
        return ()

    def _from_target(
        self, ids: Tensor, positions: Tensor, last_rows: Tensor, aux_states: Tensor
    ) -> tuple[Tensor, Tensor]:
        outputs = self._forward(ids, positions, self._model.combine_hidden_states(aux_states))
        normed, hidden = (output.index_select(0, last_rows) for output in outputs)
        return self._head(normed), hidden

    def _from_draft(self, ids: Tensor, positions: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        normed, hidden = self._forward(ids, positions, hidden)
        return self._head(normed), hidden

    def _head(self, normed: Tensor) -> Tensor:
        """Return a greedy draft's best tokens. A probabilistic one samples outside the graph."""
        if self._cache is not None:
            return normed
        return ops.argmax(self._model.logits_processor(self._model.lm_head, normed))

    def _in_target_vocabulary(self, ids: Array) -> Array:
        offsets = self._model.draft_id_to_target_id
        return ids if offsets is None else ids + offsets.numpy()[ids]


def _first_inputs(
    batch: Any, sampled: Array, rejected: Array, last_sampled: Array, next_in_prompt: Array
) -> tuple[Array, Array]:
    """The token after each of the target's, and the row of each request's last accepted one."""
    ids = np.zeros(batch.num_tokens, np.int64)
    ids[:-1] = batch.input_ids.numpy()[1:]
    last_rows = np.empty(batch.num_reqs, np.int64)
    for request, row, _, end in spans(batch.idx_mapping_np, batch.query_start_loc_np):
        last = last_rows[request] = end - rejected.item(request) - 1
        # Rows after it were rejected, and may hold padding that is no token.
        ids[last:end] = (last_sampled if sampled.item(request) else next_in_prompt).item(row)
    return ids, last_rows


def _one_token_each(previous: RaggedBatch, positions: Array, cache: Tensor) -> RaggedBatch:
    size, table = cache.shape[2], previous.block_table.numpy()
    slots = [
        table.item(request, at // size) * size + at % size
        for request, at in enumerate(positions.tolist())
    ]
    return RaggedBatch(
        torch.from_numpy(np.arange(len(slots) + 1, dtype=np.int32)),
        torch.from_numpy(positions.astype(np.int32) + 1),
        previous.block_table,
        torch.from_numpy(np.array(slots)),
    )
