"""Our kernel and vLLM's, each set up as its backend would set it up.

All preparation comes first, so that `run` launches kernels and nothing else.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch

from benchmarks.verify.cases import Case
from vllm_accel.kernels.verify import peers
from vllm_accel.kernels.verify.launch import Gpu
from vllm_accel.kernels.verify.problems import Problem

OURS = "ours"
ROCM_ATTN = "ROCM_ATTN"


@dataclass(frozen=True)
class Launch:
    run: Callable[[], object]
    out: torch.Tensor
    cache: list[torch.Tensor]  # every tensor from which it reads keys or values


@dataclass(frozen=True)
class Contest:
    case: Case
    problem: Problem
    card: Gpu
    vllm: SimpleNamespace

    def contenders(self) -> dict[str, Callable[[], Launch]]:
        """A function that prepares each, so that only one holds memory at a time."""
        if self.case.shape.rope:
            return {
                OURS: self._ours,
                "TRITON_MLA": self._triton_mla,
                "MLA folded": self._folded_mla,
            }
        # TRITON_ATTN takes one of its two paths, by release and batch size. Both are measured.
        found: dict[str, Callable[[], Launch]] = {
            OURS: self._ours,
            "TRITON_ATTN unsplit": partial(self._triton_attn, split=False),
            "TRITON_ATTN split": partial(self._triton_attn, split=True),
        }
        # For one token, ROCM_ATTN has a HIP kernel, which is not in the source that we load.
        return found | ({ROCM_ATTN: self._rocm_attn} if self.case.tokens > 1 else {})

    @property
    def _cache(self) -> list[torch.Tensor]:
        layer = self.problem.layer
        return [layer.keys] if layer.values is None else [layer.keys, layer.values]

    def _floats(self, *size: int) -> torch.Tensor:
        return self.problem.query.new_ones(size, dtype=torch.float32)

    def _ours(self) -> Launch:
        out = self.problem.blank_output()
        lse = self._floats(*out.shape[:2]) if self.case.shape.rope else None
        run = partial(self.problem.solve, self.problem.scratch(self.card), out, lse)
        return Launch(run, out, self._cache)

    def _triton_attn(self, split: bool) -> Launch:
        out = self.problem.blank_output()
        run = peers.triton_attn(self.vllm.unified.unified_attention, self.problem, out, split)
        return Launch(run, out, self._cache)

    def _rocm_attn(self) -> Launch:
        """Its prefill kernel, on its own cache layout, with the new keys and values beside it."""
        case, query, layer, batch = (
            self.case,
            self.problem.query,
            self.problem.layer,
            self.problem.batch,
        )
        keys, values = self._cache
        new = torch.arange(case.context - case.tokens, case.context, device=query.device)
        slots = batch.block_table[:, new // keys.shape[1]].long(), new % keys.shape[1]
        new_keys, new_values = keys[slots].flatten(0, 1), values[slots].flatten(0, 1)
        vector = 16 // keys.element_size()
        keys = keys.unflatten(3, (-1, vector)).permute(0, 2, 3, 1, 4).contiguous()
        values = values.permute(0, 2, 3, 1).contiguous()
        out = self.problem.blank_output()
        run = partial(
            self.vllm.prefill.context_attention_fwd,
            q=query,
            k=new_keys,
            v=new_values,
            o=out,
            kv_cache_dtype="auto",
            k_cache=keys,
            v_cache=values,
            b_loc=batch.block_table,
            b_start_loc=batch.query_starts,
            b_seq_len=batch.seq_lens,
            max_seq_len=case.context,
            max_input_len=case.tokens,
            k_scale=self._floats(),
            v_scale=self._floats(),
            sliding_window=layer.window,
            sm_scale=layer.scale,
            skip_decode=True,
            sinks=layer.sinks,
        )
        return Launch(run, out, [keys, values, new_keys, new_values])

    def _triton_mla(self) -> Launch:
        out = self.problem.blank_output()
        run = peers.triton_mla(self.vllm.decode.decode_attention_fwd, self.problem, out, self.card)
        return Launch(run, out, self._cache)

    def _folded_mla(self) -> Launch:
        """The verify kernel that ROCM_AITER_MLA falls back on, tuned on an MI300X."""
        case, batch = self.case, self.problem.batch
        splits = self.vllm.decode.verify_num_kv_splits(
            case.context, case.batch, case.tokens, case.shape.heads, self.card.compute_units
        )
        out = self.problem.blank_output()
        run = partial(
            self.vllm.decode.decode_attention_fwd_verify,
            req_to_token=batch.block_table,
            seq_lens=batch.seq_lens,
            real_seq_lens=None,
            qlen=case.tokens,
            **peers.mla_arguments(self.problem, out, splits),
        )
        return Launch(run, out, self._cache)
