"""Random problems with known answers, for the start-up self-test, the tests and the benchmarks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch

from vllm_accel.kernels.verify.inputs import Batch, CachedLayer
from vllm_accel.kernels.verify.launch import Gpu, Scratch, verify_attention
from vllm_accel.kernels.verify.reference import reference_attention

# The largest `relative_error` that rounding explains: a few units in the type's last place.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


@dataclass(frozen=True)
class Shape:
    """One rank's share of an attention layer. With `rope` it is MLA, and `size` is the latent's."""

    heads: int
    kv_heads: int
    size: int
    rope: int = 0
    block_size: int = 16
    window: int = 0
    soft_cap: float = 0.0
    sinks: bool = False
    dtype: torch.dtype = torch.bfloat16
    fp8: torch.dtype | None = None  # the cache's type, if it is not `dtype`
    causal: bool = True

    def __str__(self) -> str:
        window = f", with a window of {self.window}" * bool(self.window)
        return f"{self.heads} query heads and {self.kv_heads} KV heads of size {self.size}{window}"


@dataclass(frozen=True)
class Problem:
    query: torch.Tensor
    query_rope: torch.Tensor | None
    layer: CachedLayer
    batch: Batch

    def reference(self) -> tuple[torch.Tensor, torch.Tensor]:
        return reference_attention(self.query, self.layer, self.batch, self.query_rope)

    def scratch(self, card: Gpu) -> Scratch:
        query = self.query
        return Scratch(card, query.shape[2], len(self.batch.seq_lens), query.dtype, query.device)

    def solve(self, scratch: Scratch, out: torch.Tensor, lse: torch.Tensor | None = None) -> None:
        verify_attention(
            self.query, self.layer, self.batch, scratch, out, query_rope=self.query_rope, lse=lse
        )

    def launcher(self, card: Gpu) -> Callable[[], None]:
        return partial(self.solve, self.scratch(card), self.blank_output())

    def error(self, card: Gpu) -> float:
        self.solve(self.scratch(card), out := self.blank_output())
        return relative_error(out, self.reference()[0])

    def blank_output(self) -> torch.Tensor:
        """Make an output full of NaN, so that an element which nothing writes is noticed."""
        return self.query.new_full(self.query.shape, torch.nan)


def random_problem(
    shape: Shape,
    lengths: Sequence[tuple[int, int]],
    device: torch.device,
    unseen_value: float = torch.nan,
) -> Problem:
    """Make a batch with these (query, sequence) lengths, in shuffled blocks.

    Every slot that no token may see holds `unseen_value`, as does block 0, which pads the table.
    """
    generator = torch.Generator(device).manual_seed(0)

    def normal(*size: int) -> torch.Tensor:
        return torch.randn(size, generator=generator, device=device, dtype=shape.dtype)

    block_size, key_size = shape.block_size, shape.size + shape.rope
    counts = [-(-seq_len // block_size) for _, seq_len in lengths]
    shuffled = torch.randperm(sum(counts), generator=generator, device=device) + 1
    table = torch.zeros(len(lengths), max(counts) + 1, dtype=torch.int32, device=device)
    unseen = torch.ones(sum(counts) + 1, block_size, dtype=torch.bool, device=device)
    for row, blocks, (query_len, seq_len) in zip(
        table, shuffled.split(counts), lengths, strict=True
    ):
        row[: len(blocks)] = blocks
        first = max(seq_len - query_len + 1 - shape.window, 0) if shape.window else 0
        seen = torch.arange(first, seq_len, device=device)
        unseen[blocks[seen // block_size], seen % block_size] = False

    def cache() -> torch.Tensor:
        slots = normal(*unseen.shape, shape.kv_heads, key_size)
        return slots.masked_fill_(unseen[..., None, None], unseen_value).to(
            shape.fp8 or shape.dtype
        )

    def fp8_scale(value: float) -> torch.Tensor | None:
        return torch.tensor(value, dtype=torch.float32, device=device) if shape.fp8 else None

    query_lens = [query_len for query_len, _ in lengths]
    query = normal(sum(query_lens), shape.heads, key_size)
    layer = CachedLayer(
        keys=cache(),
        values=None if shape.rope else cache(),
        scale=2 * key_size**-0.5,  # Sharper than usual, so that a single wrong key shows.
        window=shape.window,
        soft_cap=shape.soft_cap,
        sinks=normal(shape.heads) + 3 if shape.sinks else None,
        key_scale=fp8_scale(0.75),
        value_scale=fp8_scale(0.75 if shape.rope else 1.5),
    )
    batch = Batch(
        query_starts=torch.tensor([0, *accumulate(query_lens)], dtype=torch.int32, device=device),
        seq_lens=torch.tensor([length for _, length in lengths], dtype=torch.int32, device=device),
        block_table=table,
        max_query_len=max(query_lens),
        causal=shape.causal,
    )
    query_rope = query[..., shape.size :] if shape.rope else None
    return Problem(query[..., : shape.size], query_rope, layer, batch)


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Find the largest error of a token's head, as a share of its length. NaN counts as inf."""
    errors = (actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-2)
    return errors.nan_to_num(torch.inf, torch.inf).max().item() if errors.numel() else 0.0
