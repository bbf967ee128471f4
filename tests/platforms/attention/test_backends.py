"""What the backends tell vLLM about themselves, and the self-test on its own."""

import pytest
import torch

from tests.support.isolated import isolated

CPU = torch.device("cpu")


def declarations():
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    from vllm_accel.platforms.attention.mla import AccelMLABackend
    from vllm_accel.platforms.attention.verify import AccelVerifyBackend

    for backend in (AccelVerifyBackend, AccelMLABackend):
        assert issubclass(backend, AttentionBackendEnum[backend.get_name()].get_class())
        assert backend.get_builder_cls().get_cudagraph_support(None, None).name == "UNIFORM_BATCH"
        assert backend.supports_kv_cache_dtype("fp8")
        assert not backend.supports_kv_cache_dtype("int8_per_token_head")
        assert not backend.supports_mm_prefix()
        assert backend.supports_block_size(544)
        assert getattr(backend, "supports_device_cpu_query_lens_mismatch", lambda: True)()
    return [size for size in (16, 64, 80, 256, 512) if AccelVerifyBackend.supports_head_size(size)]


@pytest.mark.every_line
def test_the_backends_offer_only_what_the_kernels_do():
    assert isolated(declarations) == [64, 80, 256]


def test_the_self_test_reaches_every_tile_that_the_layer_can():
    def batches():
        from vllm_accel.kernels.verify.launch import Gpu
        from vllm_accel.kernels.verify.problems import Shape
        from vllm_accel.platforms.attention.self_test import _batches

        found = _batches(Shape(heads=8, kv_heads=1, size=128), Gpu("gfx942", 304), 6, 64)
        return [(max(tokens for tokens, _ in batch), len(batch) - 1) for batch in found]

    assert isolated(batches) == [(tokens, size) for tokens in (2, 4, 6) for size in (2, 32, 64)]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nan", "differs from torch by inf"),
        ("lse", "its log-sum-exp differs"),
        ("crash", r"did not run \(RuntimeError\('out of LDS'\)\)"),
    ],
)
def test_the_self_test_names_the_fault_and_the_way_out(fault, message):
    def check():
        from vllm_accel.kernels.verify.launch import Gpu
        from vllm_accel.kernels.verify.problems import Problem, Shape
        from vllm_accel.platforms.attention.self_test import SelfTestError, self_test

        def faulty(problem, scratch, out, lse):
            if fault == "crash":
                raise RuntimeError("out of LDS")
            for result, right in zip((out, lse), problem.reference(), strict=True):
                result.copy_(right)
            (out if fault == "nan" else lse)[-1, -1] += torch.nan if fault == "nan" else 0.1

        Problem.solve = faulty
        with pytest.raises(SelfTestError, match=f"ACCEL_MLA .*{message}(.|\n)*choose TRITON_MLA"):
            self_test(
                Shape(heads=8, kv_heads=1, size=512, rope=64), 4, 2, CPU, Gpu.from_device(CPU)
            )

    isolated(check)
