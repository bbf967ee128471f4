"""Combinations that upstream's validation lets through, and that crash or give wrong output."""

from collections.abc import Callable
from dataclasses import dataclass

from packaging.version import Version

from vllm_accel.compat.attention import Layer
from vllm_accel.compat.configs import Heads
from vllm_accel.compat.version import EVERY_RELEASE, Span
from vllm_accel.methods import EAGLE3, Method

VLLM = "https://github.com/vllm-project/vllm"
AITER = "https://github.com/ROCm/aiter"
BACKENDS = f"{VLLM}/blob/v{{}}/vllm/v1/attention/backends"

READ = Span("0.18", "0.36")

AITER_FA = ("ROCM_AITER_FA",)
AITER_UNIFIED = ("ROCM_AITER_UNIFIED_ATTN",)
AITER_MLA = ("ROCM_AITER_MLA", "ROCM_AITER_TRITON_MLA")  # They share their decode kernels.


@dataclass(frozen=True)
class Aiter:
    """AMD's kernel library, and vLLM's switches for it."""

    installed: bool = False
    version: Version | None = None
    enabled: bool = False
    unified_attention: bool | None = None
    """None where the user has not set that switch."""
    shuffled_cache: bool = False


@dataclass(frozen=True)
class Conditions:
    """All that a rule sees beside the layer."""

    arch: str
    vllm: Version | None
    aiter: Aiter = Aiter()
    has_draft: bool = False
    """Whether each step verifies draft tokens."""
    verify_length: int = 1
    decode_context_parallel: bool = False
    target: Heads | None = None
    draft: Heads | None = None
    shared_cache: bool = False
    """Whether the two models' backends must agree on a layout."""
    method: Method = EAGLE3
    adaptive: bool = False
    runner_v2: bool = False


@dataclass(frozen=True)
class Fault:
    backends: tuple[str, ...]
    effect: str
    """Completes a sentence that starts with the backend's name."""
    link: str
    when: Callable[[Conditions, Layer], bool]
    archs: tuple[str, ...] = ()
    """Empty for every AMD architecture."""
    vllm: Span = EVERY_RELEASE
    aiter: Span = EVERY_RELEASE
    fatal: bool = False
    """True where upstream stops on an assertion, in each release up to READ that has the fault."""

    def __str__(self) -> str:
        return f"{self.effect} ({self.link})"


def _heads(wrong: Callable[[int], bool]) -> Callable[[Conditions, Layer], bool]:
    return lambda _, layer: layer.heads is not None and wrong(layer.heads)


def _long_verify_on_few_heads(given: Conditions, layer: Layer) -> bool:
    return given.verify_length > 4 and layer.heads is not None and layer.heads <= 16


def _draft(exceeds: Callable[[Heads, Heads], bool]) -> Callable[[Conditions, Layer], bool]:
    """For a backend whose scratch memory is sized from the target, whichever model it serves."""

    def holds(given: Conditions, layer: Layer) -> bool:
        if layer.role != "draft" or given.draft is None or given.target is None:
            return False
        return exceeds(given.draft, given.target)

    return holds


def _padded(size: int) -> int:
    return 1 << (size - 1).bit_length()


FAULTS = (
    Fault(
        (*AITER_FA, *AITER_UNIFIED, *AITER_MLA),
        "needs AITER, which is not installed",
        f"{VLLM}/blob/v0.18.0/vllm/platforms/rocm.py",
        lambda given, _: not given.aiter.installed,
    ),
    Fault(
        AITER_MLA,
        "needs AITER kernels that are not built for this architecture",
        f"{VLLM}/pull/36702",
        lambda *_: True,
        archs=("gfx90a",),
    ),
    Fault(
        AITER_FA,
        "cannot verify draft tokens with VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT=1",
        f"{BACKENDS.format('0.35.0')}/rocm_aiter_fa.py",
        lambda given, _: given.aiter.shuffled_cache and given.verify_length > 1,
        fatal=True,
    ),
    Fault(
        AITER_FA,
        "has no sinks or sliding window with VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT=1",
        f"{BACKENDS.format('0.35.0')}/rocm_aiter_fa.py",
        lambda given, layer: given.aiter.shuffled_cache and (layer.sinks or layer.sliding_window),
        vllm=Span(began="0.23"),
    ),
    Fault(
        AITER_FA,
        "is right only for a head size of 128 with VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT=1",
        f"{AITER}/pull/2273",
        lambda given, layer: given.aiter.shuffled_cache and layer.head_size not in (None, 128),
        aiter=Span(fixed="0.1.12"),
    ),
    Fault(
        AITER_FA,
        "fails on the first chunked prefill or prefix hit of a draft whose KV heads or head size "
        "are not the target's",
        f"{BACKENDS.format('0.35.0')}/rocm_aiter_fa.py",
        _draft(lambda draft, target: (draft.kv, draft.size) != (target.kv, target.size)),
    ),
    Fault(
        AITER_FA,
        "stops on an assertion in a draft's second step under the second model runner",
        f"{VLLM}/pull/44936",
        lambda given, layer: layer.role == "draft" and given.runner_v2 and given.verify_length > 2,
        vllm=Span("0.20", "0.24"),
        fatal=True,
    ),
    *(
        Fault(
            ("TRITON_ATTN",),
            "writes past its buffers for a draft with more heads than the target",
            f"{BACKENDS.format('0.23.0')}/triton_attn.py",
            _draft(lambda draft, target: draft.queries > target.queries),
            vllm=span,
        )
        for span in (Span(fixed="0.22"), Span("0.23", "0.25"))
    ),
    Fault(
        ("TRITON_ATTN",),
        "writes past its buffers for a draft with wider heads than the target",
        f"{BACKENDS.format('0.23.0')}/triton_attn.py",
        _draft(lambda draft, target: _padded(draft.size) > _padded(target.size)),
        vllm=Span(fixed="0.34"),
    ),
    Fault(
        (*AITER_FA, "TRITON_MLA"),
        "has no graphs for requests of varying length, which adaptive verification needs",
        f"{VLLM}/blob/v0.35.0/vllm/v1/worker/gpu/spec_decode/adaptive_verification.py",
        lambda given, layer: given.adaptive and layer.role == "target",
        vllm=Span(began="0.35"),
        fatal=True,
    ),
    Fault(
        ("ROCM_ATTN",),
        "is reported to read stale blocks outside a block draft's window, in batches",
        f"{VLLM}/issues/53323",
        lambda given, layer: (
            given.method.drafts_blocks and layer.role == "draft" and layer.sliding_window
        ),
    ),
    Fault(
        AITER_UNIFIED,
        "can overflow RDNA4's LDS, so it waits for VLLM_ROCM_USE_AITER_UNIFIED_ATTENTION=1",
        f"{VLLM}/issues/56021",
        lambda given, _: not given.aiter.unified_attention,
        archs=("gfx1201",),
    ),
    Fault(
        AITER_UNIFIED,
        "quantises its queries, which vLLM refuses with an fp8_e5m2 cache",
        f"{BACKENDS.format('0.23.0')}/rocm_aiter_unified_attn.py",
        lambda _, layer: layer.cache_dtype == "fp8_e5m2",
        archs=("gfx942", "gfx950", "gfx1201"),
        vllm=Span(began="0.23"),
    ),
    Fault(
        ("TRITON_ATTN",),
        "quantises its queries, which vLLM refuses with an fp8_e5m2 cache",
        f"{BACKENDS.format('0.35.0')}/triton_attn.py",
        lambda _, layer: layer.cache_dtype == "fp8_e5m2",
        archs=("gfx942", "gfx950", "gfx1201"),
        vllm=Span(began="0.24"),
    ),
    Fault(
        AITER_MLA,
        "gives every draft position the same output unless there are 1, 3, 7 or 15 draft tokens",
        f"{AITER}/issues/2720",
        lambda given, _: given.verify_length.bit_count() != 1,
        archs=("gfx950",),
        vllm=Span(fixed="0.35"),  # which verifies with another kernel
    ),
    Fault(
        AITER_MLA,
        "verifies more than 3 draft tokens wrongly with up to 16 heads a rank and a 16-bit cache",
        f"{AITER}/issues/5679",
        lambda given, layer: _long_verify_on_few_heads(given, layer) and not layer.fp8_cache,
        archs=("gfx942",),
        vllm=Span(fixed="0.35"),  # which hands such steps to a Triton kernel
        aiter=Span(began="0.1.21"),
    ),
    Fault(
        AITER_MLA,
        "aborts on a non-causal draft of more than 3 tokens with an fp8 cache",
        f"{AITER}/issues/4752",
        lambda given, layer: (
            _long_verify_on_few_heads(given, layer) and layer.fp8_cache and not layer.causal
        ),
        archs=("gfx950",),
        vllm=Span(fixed="0.35"),  # which quantises the queries
    ),
    Fault(
        AITER_MLA,
        "gives wrong output with an fp8 cache unless a rank has up to 16, 64 or 128 heads",
        f"{VLLM}/pull/46952",
        lambda _, layer: layer.fp8_cache and (layer.heads or 0) not in (*range(17), 64, 128),
        archs=("gfx950",),
        aiter=Span("0.1.16.post2", "0.1.16.post3"),  # the one release that was reported
    ),
    Fault(
        AITER_MLA,
        "needs 4 or 8 heads a rank, or a multiple of 16 up to 128: try another parallel size",
        f"{VLLM}/issues/35641",
        _heads(lambda heads: heads not in (4, 8, *range(16, 129, 16))),
        vllm=Span(fixed="0.19"),
    ),
    Fault(
        AITER_MLA,
        "needs the heads of a rank to be a multiple or a divisor of 16: try another parallel size",
        f"{BACKENDS.format('0.23.0')}/mla/rocm_aiter_mla.py",
        _heads(lambda heads: heads % 16 != 0 and 16 % heads != 0),
        vllm=Span("0.19", "0.35"),
    ),
    Fault(
        AITER_MLA,
        "does not return the log-sum-exp that decode context parallelism needs",
        f"{BACKENDS.format('0.23.0')}/mla/rocm_aiter_mla.py",
        lambda given, _: given.decode_context_parallel,
        vllm=Span(fixed="0.24"),
    ),
)


def known_faults(backend: str, given: Conditions, layer: Layer) -> list[Fault]:
    return [
        fault
        for fault in FAULTS
        if backend in fault.backends
        and (not fault.archs or given.arch in fault.archs)
        and given.vllm in fault.vllm
        and given.aiter.version in fault.aiter
        and fault.when(given, layer)
    ]
