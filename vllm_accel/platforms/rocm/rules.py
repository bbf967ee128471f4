"""What vLLM's validation accepts on ROCm, and then gives wrong output, crashes or runs slowly."""

from dataclasses import dataclass

from packaging.version import Version

from vllm_accel import methods
from vllm_accel.compat.attention import Layer
from vllm_accel.compat.configs import Heads, Setup
from vllm_accel.compat.version import EVERY_RELEASE, Span
from vllm_accel.findings import Consequence
from vllm_accel.methods.block import config as block
from vllm_accel.plan.rules import Rule

WRONG_OUTPUT, CRASH, LESS_SPEED = (
    Consequence.WRONG_OUTPUT,
    Consequence.CRASH,
    Consequence.LESS_SPEED,
)

VLLM = "https://github.com/vllm-project/vllm"
AITER = "https://github.com/ROCm/aiter"
BACKENDS = f"{VLLM}/blob/v{{}}/vllm/v1/attention/backends"

AITER_FA = ("ROCM_AITER_FA",)
AITER_UNIFIED = ("ROCM_AITER_UNIFIED_ATTN",)
AITER_MLA = ("ROCM_AITER_MLA", "ROCM_AITER_TRITON_MLA")  # They share their decode kernels.
WITH_AN_INDEXER = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")
# The starts of the names of the architectures whose class for ROCm keeps its aux states to itself.
WITHOUT_A_RELAY = ("DeepseekV4", "KimiK3", "KimiLinear")
SHUFFLED = "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT=1"


@dataclass(frozen=True)
class Aiter:
    """AMD's kernel library, and vLLM's switches for it."""

    installed: bool = False
    version: Version | None = None
    enabled: bool = False
    unified_attention: bool | None = None
    """None where the user has not set that switch."""
    shuffled_cache: bool = False
    fuses_shared_experts: bool = False


@dataclass(frozen=True)
class Attention:
    """One attention layer, in its engine."""

    layer: Layer
    setup: Setup
    aiter: Aiter
    modelslim: bool = False
    """Whether the target's weights were quantised for Ascend."""

    @property
    def method(self) -> methods.Method:
        return methods.used_by(self.setup.speculation)

    @property
    def verify_length(self) -> int:
        speculation = self.setup.speculation
        return speculation.tokens + 1 if speculation else 1

    @property
    def always_verifies(self) -> bool:
        """Before vLLM 0.35, a text search that finds nothing leaves a plain decode step."""
        searches = self.method in methods.NGRAMS
        return self.method.has_draft or (searches and self.setup.release in Span(began="0.35"))

    @property
    def shaped_like_a_verify(self) -> bool:
        """A block draft's one pass has many tokens. Other drafts' later passes have one."""
        return self.always_verifies and (
            self.layer.role == "target" or self.method in methods.BLOCK
        )

    @property
    def in_small_draft(self) -> bool:
        small = self.method.has_draft and self.method is not methods.DRAFT_MODEL
        return small and self.layer.role == "draft"

    @property
    def block_length(self) -> int:
        """Count the query tokens of a block draft's pass, or return 0 for any other layer."""
        speculation = self.setup.speculation
        if not (speculation and self.method in methods.BLOCK and self.layer.role == "draft"):
            return 0
        return self.verify_length - block.anchor_first(speculation.draft_fields, self.method.name)

    @property
    def long_verify_on_few_heads(self) -> bool:
        return self.verify_length > 4 and self.layer.heads in range(17)

    @property
    def target_heads(self) -> Heads:
        """Some backends size their scratch memory by these, whichever model they serve."""
        return self.setup.target.heads_on_a_rank(self.setup.parallel)

    @property
    def own_heads(self) -> Heads:
        speculation = self.setup.speculation
        draft = speculation.draft if speculation and self.layer.role == "draft" else None
        return draft.heads_on_a_rank(self.setup.parallel) if draft else self.target_heads


def priority(backend: str, arch: str, case: Attention) -> int:
    """Rank a backend among the default's replacements: the lowest wins, and 0 keeps vLLM's order.

    vLLM lists AITER's unified attention wherever AITER is installed, even if it is switched off.
    """
    wanted = case.aiter.unified_attention
    if backend not in AITER_UNIFIED or not (case.always_verifies or wanted is False):
        return 0
    if wanted is False or not (case.aiter.enabled and (wanted or arch.startswith("gfx9"))):
        return 1  # Without AITER, and on RDNA, the evidence for a move is TRITON_ATTN's alone.
    # A draft is reported to be faster on it: https://github.com/vllm-project/vllm/pull/47882
    return -1 if case.layer.role == "draft" else 0


def _padded(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _fuses_deepseek_v4s_experts_in_vain(case: Attention) -> bool:
    """vLLM leaves them apart under expert parallelism, and wherever their formats differ."""
    target, parallel = case.setup.target, case.setup.parallel
    asked = case.aiter.enabled and case.aiter.fuses_shared_experts and not parallel.expert
    if not (asked and target.architecture == "DeepseekV4ForCausalLM"):
        return False
    return parallel.data > 1 or (case.method is methods.MTP and not target.quantization)


RULES: tuple[Rule[Attention], ...] = (
    Rule(
        "This vLLM does not load Qwen3.5's shared experts if they are fused, so output is wrong.",
        WRONG_OUTPUT,
        lambda case: (
            case.aiter.enabled
            and case.aiter.fuses_shared_experts
            and case.setup.target.architecture.startswith("Qwen3_5Moe")
        ),
        f"{VLLM}/pull/44434",
        "Unset VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS.",
        id="rocm-fused-shared-experts",
        archs=("gfx942", "gfx950"),
        vllm=Span("0.21", "0.25"),
    ),
    Rule(
        "DeepSeek-V4's shared experts cannot be fused under data parallelism, or in its MTP head.",
        CRASH,
        _fuses_deepseek_v4s_experts_in_vain,
        f"{VLLM}/tree/v0.36.0/vllm/models/deepseek_v4/amd",
        "Unset VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS.",
        id="rocm-fused-shared-experts",
        archs=("gfx942", "gfx950"),
        vllm=Span(began="0.35"),
        certain=True,
    ),
    *(
        Rule[Attention](
            "The target's sparse MLA indexer fails without AITER, once the weights have loaded.",
            CRASH,
            lambda case: (
                case.setup.target.architecture in WITH_AN_INDEXER and not case.aiter.enabled
            ),
            f"{VLLM}/issues/51530",
            "Set VLLM_ROCM_USE_AITER=1.",
            id="rocm-sparse-without-aiter",
            archs=(arch,),
            vllm=releases,
            certain=True,
        )
        for arch, releases in (("gfx942", EVERY_RELEASE), ("gfx950", Span(fixed="0.26")))
    ),
    Rule(
        "vLLM's class for this target on ROCm cannot pass aux hidden states between pipeline "
        "stages.",
        CRASH,
        lambda case: (
            case.setup.parallel.pipeline > 1
            and case.setup.target.architecture.startswith(WITHOUT_A_RELAY)
            and case.setup.speculation
            and methods.uses_aux_states(case.setup.speculation)
        ),
        f"{VLLM}/tree/v0.36.0/vllm/models",
        "Use --pipeline-parallel-size 1.",
        id="rocm-target-pipeline",
        vllm=Span(began="0.35"),
    ),
    Rule(
        "The target was quantised by ModelSlim, whose format only vllm-ascend can read.",
        WRONG_OUTPUT,  # Some loaders skip the scales, and take the integers for weights.
        lambda case: (
            case.modelslim and not (case.setup.target.quantization or case.setup.dummy_weights)
        ),
        "https://github.com/vllm-project/vllm-ascend/tree/main/vllm_ascend/quantization",
        "Use the original checkpoint, or one in FP8 or Quark's format.",
        id="rocm-modelslim",
    ),
    Rule(
        "No ROCm backend verifies draft tokens if context parallelism interleaves several tokens "
        "at a time, as NIXL does by default.",
        CRASH,
        lambda case: case.setup.speculation and case.setup.interleaved_cache,
        f"{VLLM}/blob/v0.36.0/vllm/v1/worker/cp_utils.py",
        "Pass --cp-kv-cache-interleave-size 1, on prefill and decode nodes alike.",
        id="rocm-interleaved-cache",
        certain=True,
    ),
    Rule(
        "This vLLM has no full graphs for sparse MLA under speculation, so FULL_DECODE_ONLY leaves "
        "every step outside the graphs.",
        LESS_SPEED,
        lambda case: (
            case.verify_length > 1
            and case.setup.target.architecture in WITH_AN_INDEXER
            and case.setup.graph_mode == "FULL_DECODE_ONLY"
        ),
        f"{BACKENDS.format('0.23.0')}/mla/rocm_aiter_mla_sparse.py",
        'Set "cudagraph_mode": "PIECEWISE", or use vLLM 0.35 or later.',
        id="rocm-sparse-graphs",
        vllm=Span(fixed="0.24"),
    ),
    Rule(
        "needs AITER, which is not installed",
        CRASH,
        lambda case: not case.aiter.installed,
        f"{VLLM}/blob/v0.18.0/vllm/platforms/rocm.py",
        "Install AITER, or unset VLLM_ROCM_USE_AITER.",
        backends=(*AITER_FA, *AITER_UNIFIED, *AITER_MLA),
    ),
    Rule(
        f"cannot verify draft tokens with {SHUFFLED}",
        CRASH,
        lambda case: case.aiter.shuffled_cache and case.verify_length > 1,
        f"{BACKENDS.format('0.36.0')}/rocm_aiter_fa.py",
        backends=AITER_FA,
        certain=True,
    ),
    Rule(
        f"has no sinks or sliding window with {SHUFFLED}",
        CRASH,
        lambda case: case.aiter.shuffled_cache and (case.layer.sinks or case.layer.sliding_window),
        f"{BACKENDS.format('0.36.0')}/rocm_aiter_fa.py",
        backends=AITER_FA,
        vllm=Span(began="0.23"),
    ),
    Rule(
        f"is right only for a head size of 128 with {SHUFFLED}",
        WRONG_OUTPUT,
        lambda case: case.aiter.shuffled_cache and case.layer.head_size not in (None, 128),
        f"{AITER}/pull/2273",
        backends=AITER_FA,
        aiter=Span(fixed="0.1.12"),
    ),
    Rule(
        "misreads a cache that it shares with Mamba layers, on a chunked prefill or a prefix hit",
        WRONG_OUTPUT,
        lambda case: (
            case.setup.target.recurrent
            and (case.setup.chunked_prefill or case.setup.prefix_caching)
        ),
        f"{BACKENDS.format('0.18.0')}/rocm_aiter_fa.py",
        backends=AITER_FA,
        vllm=Span(fixed="0.19"),
    ),
    Rule(
        "can ignore cached tokens under model runner V2 without the patch aiter-fa-order",
        WRONG_OUTPUT,
        lambda case: "aiter-fa-order" in case.setup.missing_fixes and case.setup.runner_v2,
        f"{BACKENDS.format('0.34.0')}/utils.py",
        backends=AITER_FA,
    ),
    Rule(
        "counts a sink twice after cached tokens without the patch aiter-fa-sinks",
        WRONG_OUTPUT,
        lambda case: "aiter-fa-sinks" in case.setup.missing_fixes and case.layer.sinks,
        f"{BACKENDS.format('0.33.0')}/rocm_aiter_fa.py",
        backends=AITER_FA,
    ),
    Rule(
        "fails on a chunked prefill or a prefix hit of a draft whose KV heads or head size are not "
        "the target's",
        CRASH,
        lambda case: (
            case.own_heads.kv != case.target_heads.kv
            or case.own_heads.size != case.target_heads.size
        ),
        f"{BACKENDS.format('0.36.0')}/rocm_aiter_fa.py",
        backends=AITER_FA,
    ),
    Rule(
        "stops on an assertion in a draft's second step under model runner V2",
        CRASH,
        lambda case: case.layer.role == "draft" and case.setup.runner_v2 and case.verify_length > 2,
        f"{VLLM}/pull/44936",
        backends=AITER_FA,
        vllm=Span("0.20", "0.24"),
        certain=True,
    ),
    Rule(
        "is refused in a draft's second step under model runner V1",
        CRASH,
        lambda case: (
            case.layer.role == "draft"
            and not case.setup.runner_v2
            and case.verify_length > 2
            and not (case.setup.speculation and case.setup.speculation.parallel_drafting)
        ),
        f"{VLLM}/blob/v0.23.0/vllm/v1/spec_decode/llm_base_proposer.py",
        "Draft one token, or use another --kv-cache-dtype.",
        backends=("TURBOQUANT",),
        vllm=Span(fixed="0.24"),
        certain=True,
    ),
    Rule(
        "has no graphs for requests of varying length, which adaptive verification needs",
        CRASH,
        lambda case: (
            case.layer.role == "target"
            and case.setup.speculation
            and case.setup.speculation.adaptive
        ),
        f"{VLLM}/blob/v0.36.0/vllm/v1/worker/gpu/spec_decode/adaptive_verification.py",
        backends=(*AITER_FA, "TRITON_MLA"),
        vllm=Span(began="0.35"),
        certain=True,
    ),
    *(
        Rule[Attention](
            "writes past its buffers for a draft with more heads than the target",
            WRONG_OUTPUT,
            lambda case: case.own_heads.queries > case.target_heads.queries,
            f"{BACKENDS.format('0.23.0')}/triton_attn.py",
            "Use vLLM 0.25 or later.",
            backends=("TRITON_ATTN",),
            vllm=releases,
        )
        for releases in (Span(fixed="0.22"), Span("0.23", "0.25"))
    ),
    Rule(
        "writes past its buffers for a draft with wider heads than the target",
        WRONG_OUTPUT,
        lambda case: _padded(case.own_heads.size) > _padded(case.target_heads.size),
        f"{BACKENDS.format('0.23.0')}/triton_attn.py",
        "Use vLLM 0.34 or later.",
        backends=("TRITON_ATTN",),
        vllm=Span(fixed="0.34"),
    ),
    *(
        Rule[Attention](
            "quantises its queries, which vLLM refuses with an fp8_e5m2 cache",
            CRASH,
            lambda case: case.layer.cache_dtype == "fp8_e5m2",
            f"{VLLM}/blob/v0.36.0/vllm/model_executor/layers/attention/attention.py",
            "Use --kv-cache-dtype fp8.",
            backends=backends,
            archs=("gfx942", "gfx950", "gfx1201"),
            vllm=Span(began),
        )
        for backends, began in ((AITER_UNIFIED, "0.23"), (("TRITON_ATTN",), "0.24"))
    ),
    Rule(
        "can overflow RDNA4's LDS, so it is used only with VLLM_ROCM_USE_AITER_UNIFIED_ATTENTION=1",
        CRASH,
        lambda case: not case.aiter.unified_attention,
        f"{VLLM}/issues/56021",
        backends=AITER_UNIFIED,
        archs=("gfx1201",),
    ),
    Rule(
        "writes blocks of 16 or 32 tokens to the wrong place in a cache shared with Mamba layers",
        WRONG_OUTPUT,
        lambda case: case.setup.target.recurrent and (case.setup.block_size or 16) <= 32,
        f"{BACKENDS.format('0.21.0')}/rocm_attn.py",
        "Pass --block-size 64.",
        backends=("ROCM_ATTN",),
        vllm=Span(fixed="0.21"),
    ),
    Rule(
        "attends to one token too few in a sliding window without the patch rocm-attn-window",
        WRONG_OUTPUT,
        lambda case: (
            "rocm-attn-window" in case.setup.missing_fixes
            and case.layer.role == "target"
            and (case.layer.sliding_window or case.setup.target.window)
        ),
        f"{BACKENDS.format('0.23.0')}/rocm_attn.py",
        backends=("ROCM_ATTN",),
    ),
    Rule(
        "is reported to read stale blocks outside a block draft's window, so fewer are accepted",
        LESS_SPEED,
        lambda case: (
            case.method in methods.BLOCK
            and case.layer.role == "draft"
            and case.layer.sliding_window
        ),
        f"{VLLM}/issues/53323",
        backends=("ROCM_ATTN",),
    ),
    *(
        Rule[Attention](
            "verifies draft tokens through a prefill kernel",
            LESS_SPEED,
            lambda case: case.shaped_like_a_verify or (case.in_small_draft and case.aiter.enabled),
            f"{VLLM}/issues/46596",
            backends=(backend,),
            vllm=releases,
        )
        for backend, releases in (("ROCM_ATTN", EVERY_RELEASE), ("TRITON_MLA", Span(fixed="0.35")))
    ),
    # A draft that moves loses the decode kernel. Without AITER, that was first timed after 0.23.
    *(
        Rule[Attention](
            "verifies draft tokens through a prefill kernel",
            LESS_SPEED,
            lambda case: case.in_small_draft,
            "https://github.com/vllm-project/recipes/pull/615",
            backends=(backend,),
            vllm=Span("0.24", fixed),
        )
        for backend, fixed in (("ROCM_ATTN", None), ("TRITON_MLA", "0.35"))
    ),
    Rule(
        "attends to rejected tokens under async scheduling without the patch triton-mla-lengths",
        WRONG_OUTPUT,
        lambda case: (
            "triton-mla-lengths" in case.setup.missing_fixes
            and case.verify_length > 1
            and case.setup.async_scheduling
        ),
        f"{VLLM}/issues/29134",
        "Pass --no-async-scheduling.",
        backends=("TRITON_MLA",),
    ),
    Rule(
        "verifies wrongly outside full graphs without the patch aiter-mla-verify",
        WRONG_OUTPUT,
        # In any graph mode, since a worker may still fall back to piecewise graphs.
        lambda case: "aiter-mla-verify" in case.setup.missing_fixes and case.verify_length > 1,
        f"{VLLM}/pull/45227",
        backends=AITER_MLA,
    ),
    Rule(
        "needs AITER kernels that are not built for this architecture",
        CRASH,
        lambda _: True,
        f"{VLLM}/pull/36702",
        backends=AITER_MLA,
        archs=("gfx90a",),
    ),
    Rule(
        "gives every draft position the same output unless there are 1, 3, 7 or 15 draft tokens",
        WRONG_OUTPUT,
        lambda case: case.verify_length.bit_count() != 1,
        f"{AITER}/issues/2720",
        backends=AITER_MLA,
        archs=("gfx950",),
        vllm=Span(fixed="0.35"),  # which verifies with another kernel
    ),
    Rule(
        "verifies more than 3 draft tokens wrongly with up to 16 heads a rank and a 16-bit cache",
        WRONG_OUTPUT,
        lambda case: case.long_verify_on_few_heads and not case.layer.fp8_cache,
        f"{AITER}/issues/5679",
        backends=AITER_MLA,
        archs=("gfx942",),
        vllm=Span(fixed="0.35"),  # which hands such steps to a Triton kernel
        aiter=Span(began="0.1.21"),
    ),
    Rule(
        "aborts on a non-causal draft of more than 3 tokens with an fp8 cache",
        CRASH,
        lambda case: (
            case.long_verify_on_few_heads and case.layer.fp8_cache and not case.layer.causal
        ),
        f"{AITER}/issues/4752",
        backends=AITER_MLA,
        archs=("gfx950",),
        vllm=Span(fixed="0.35"),  # which quantises the queries
    ),
    Rule(
        "fails on a non-causal block of 2 tokens with an fp8 cache and up to 16 heads a rank",
        CRASH,
        lambda case: (
            case.block_length == 2
            and case.layer.fp8_cache
            and not case.layer.causal
            and case.layer.heads in range(17)
        ),
        f"{BACKENDS.format('0.36.0')}/mla/rocm_aiter_mla.py",
        "Draft more tokens.",
        backends=AITER_MLA,
        vllm=Span(began="0.35"),
    ),
    Rule(
        "gives wrong output with an fp8 cache unless a rank has up to 16, 64 or 128 heads",
        WRONG_OUTPUT,
        lambda case: case.layer.fp8_cache and case.layer.heads not in (None, *range(17), 64, 128),
        f"{VLLM}/pull/46952",
        backends=AITER_MLA,
        archs=("gfx950",),
        aiter=Span("0.1.16.post2", "0.1.16.post3"),  # the one release that was reported
    ),
    Rule(
        "needs 4 or 8 heads a rank, or a multiple of 16 up to 128",
        CRASH,
        lambda case: case.layer.heads not in (None, 4, 8, *range(16, 129, 16)),
        f"{VLLM}/issues/35641",
        "Try another --tensor-parallel-size.",
        backends=AITER_MLA,
        vllm=Span(fixed="0.19"),
    ),
    Rule(
        "needs the heads of a rank to be a multiple or a divisor of 16",
        CRASH,
        lambda case: case.layer.heads and case.layer.heads % 16 and 16 % case.layer.heads,
        f"{BACKENDS.format('0.23.0')}/mla/rocm_aiter_mla.py",
        "Try another --tensor-parallel-size.",
        backends=AITER_MLA,
        vllm=Span("0.19", "0.35"),
    ),
    Rule(
        "does not return the log-sum-exp that decode context parallelism needs",
        CRASH,
        lambda case: case.setup.parallel.decode_context > 1,
        f"{BACKENDS.format('0.23.0')}/mla/rocm_aiter_mla.py",
        backends=AITER_MLA,
        vllm=Span(fixed="0.24"),
    ),
)
