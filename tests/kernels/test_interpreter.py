"""The mended interpreter computes in bfloat16 as torch does."""

import pytest
import torch

from tests.support.isolated import isolated

pytestmark = pytest.mark.every_line


def interpreted(x, y):
    import triton
    import triton.language as tl

    from vllm_accel.platforms.host import interpreter

    interpreter.prepare()
    globals()["tl"] = tl  # The interpreter looks for it there.

    @triton.jit
    def kernel(xs, ys, out):
        at = tl.arange(0, 16)
        x, y = tl.load(xs + at), tl.load(ys + at)
        tl.store(out + at, x * y)
        tl.store(out + 16 + at, x + y)
        tl.store(out + 32 + at, -x)
        tl.store(out + 48 + at, x * 2.5)
        tl.store(out + 64 + at, tl.where(x < y, x, y))
        tl.store(out + 80 + at, (at - 8).to(tl.bfloat16))
        tl.store(out + 96 + at, tl.fma(x, y, x))
        tl.store(out + 112 + at, tl.sum(x))

    out = torch.empty(8, 16, dtype=torch.bfloat16)
    kernel[(1,)](x, y, out)
    return out.tolist()


def test_bfloat16_is_computed_on_values_and_not_on_bits():
    x, y = torch.randn(2, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    fused = (x.float() * y + x).bfloat16()
    wanted = x * y, x + y, -x, x * 2.5, x.minimum(y), torch.arange(-8, 8), fused, x.sum().expand(16)
    found = isolated(interpreted, x, y, env={"TRITON_INTERPRET": "1"})
    assert found == [row.tolist() for row in wanted]
