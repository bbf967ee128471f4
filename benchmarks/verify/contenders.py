"""Our kernel and vLLM's, each set up as its backend would set it up.

All preparation comes first, so that `run` launches kernels and nothing else.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
import triton

from benchmarks.verify.cases import Case
from vllm_accel.kernels.verify.launch import Card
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
    card: Card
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
        query, layer, batch = self.problem.query, self.problem.layer, self.problem.batch
        out, segments = self.problem.blank_output(), 16
        rows = (*query.shape[:2], segments)
        descale = self._floats(1).expand(self.case.batch, self.case.shape.kv_heads)
        run = partial(
            self.vllm.unified.unified_attention,
            q=query,
            k=layer.keys,
            v=layer.values,
            out=out,
            cu_seqlens_q=batch.query_starts,
            max_seqlen_q=self.case.tokens,
            seqused_k=batch.seq_lens,
            max_seqlen_k=self.case.context,
            softmax_scale=layer.scale,
            causal=True,
            window_size=(layer.window - 1, 0) if layer.window else (-1, -1),
            block_table=batch.block_table,
            softcap=layer.soft_cap,
            q_descale=None,
            k_descale=descale,
            v_descale=descale,
            sinks=layer.sinks,
            seq_threshold_3D=2**30 if split else None,
            num_par_softmax_segments=segments,
            softmax_segm_output=self._floats(*rows, triton.next_power_of_2(query.shape[2])),
            softmax_segm_max=self._floats(*rows),
            softmax_segm_expsum=self._floats(*rows),
        )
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
        """Each query token is a decode request of its own."""
        batch, tokens = self.problem.batch, self.case.tokens
        splits = triton.next_power_of_2(max(self.case.context // 512, 1))
        behind = torch.arange(1 - tokens, 1, dtype=torch.int32, device=batch.seq_lens.device)
        return self._mla(
            self.vllm.decode.decode_attention_fwd,
            min(splits, 2 * self.card.compute_units),
            req_to_token=batch.block_table.repeat_interleave(tokens, dim=0),
            b_seq_len=(batch.seq_lens[:, None] + behind).flatten(),
            v_scale=self._floats(),
            is_mla=True,
        )

    def _folded_mla(self) -> Launch:
        """The verify kernel that ROCM_AITER_MLA falls back on, tuned on an MI300X."""
        case, batch = self.case, self.problem.batch
        splits = self.vllm.decode.verify_num_kv_splits(
            case.context, case.batch, case.tokens, case.shape.heads, self.card.compute_units
        )
        return self._mla(
            self.vllm.decode.decode_attention_fwd_verify,
            splits,
            req_to_token=batch.block_table,
            seq_lens=batch.seq_lens,
            real_seq_lens=None,
            qlen=case.tokens,
        )

    def _mla(self, kernel: Callable[..., object], splits: int, **arguments: object) -> Launch:
        problem, size = self.problem, self.case.shape.size
        assert problem.query_rope is not None
        keys, out = problem.layer.keys, problem.blank_output()
        run = partial(
            kernel,
            q=torch.cat([problem.query, problem.query_rope], dim=2),
            k_buffer=keys,
            v_buffer=keys[..., :size],
            o=out,
            lse=self._floats(*out.shape[:2]),
            attn_logits=self._floats(*out.shape[:2], splits, size + 1),
            num_kv_splits=splits,
            sm_scale=problem.layer.scale,
            page_size=keys.shape[1],
            k_scale=self._floats(),
            **arguments,
        )
        return Launch(run, out, self._cache)
