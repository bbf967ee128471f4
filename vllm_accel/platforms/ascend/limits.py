"""Limits of Ascend's chips that vllm-ascend meets only after the weights have loaded, if at all."""

import os
from collections.abc import Iterator

from vllm_accel import methods, releases
from vllm_accel.compat.attention import Kind, Layer, Role
from vllm_accel.compat.configs import Model, Setup, Speculation
from vllm_accel.compat.version import Span, vllm_release, vllm_version
from vllm_accel.findings import Finding, refusal, warning
from vllm_accel.methods.eagle import fields

ISSUES = "https://github.com/vllm-project/vllm-ascend/issues"
# vllm-ascend's attention builders assert that a request has at most 16 query tokens.
MAX_SPECULATIVE_TOKENS = 15
WITHOUT_THAT_LIMIT = "ASCEND_FA3"
SPLITS_CONTEXT_BY_THE_DRAFTS_HEADS = Span("0.23", "0.24")
ASSUMES_ONE_CACHE_SHAPE = Span(fixed="0.24")
ZEROES_PAGES_OF_ONE_SIZE = Span("0.23", "0.24")
ROUNDS_GRAPH_SIZES = Span(fixed="0.24")
SHARD_TOKENS = {("Step3p5ForCausalLM", "0.35")}


def findings(arch: str, setup: Setup, backend: str | None) -> Iterator[Finding]:
    """`backend` is the target's."""
    speculation, has_draft = setup.speculation, methods.used_by(setup.speculation).has_draft
    roles: tuple[Role, ...] = ("target", "draft") if has_draft else ("target",)
    layers = [Layer.predicted(setup, role) for role in roles if speculation or arch == "310P"]
    if arch == "310P":
        yield from _of_a_310p(layers)
    if speculation is None:
        return
    if speculation.tokens > MAX_SPECULATIVE_TOKENS and backend != WITHOUT_THAT_LIMIT:
        yield refusal(
            "ascend-draft-length",
            f"num_speculative_tokens is {speculation.tokens}, but Ascend's fused attention "
            f"verifies at most {MAX_SPECULATIVE_TOKENS}. "
            f"Set it to {MAX_SPECULATIVE_TOKENS} or fewer.",
        )
    yield from _of_parallelism(speculation)
    yield from _of_flashcomm(setup, speculation)
    if speculation.adaptive and layers[0].kind is Kind.MLA:
        yield refusal(
            "ascend-adaptive-verification",
            "vllm-ascend's MLA backend has no graphs for requests of varying length, which "
            "adaptive verification needs. Leave out enable_adaptive_verification.",
            unconfirmed=True,
        )
    eagle3 = methods.used_by(speculation).has_eagle3_draft
    only_llama = vllm_release() in Span(fixed="0.19") and first_runner()
    if eagle3 and fields.is_mla(speculation.draft_fields) and only_llama:
        yield refusal(
            "ascend-mla-draft",
            "The draft uses MLA, but vllm-ascend 0.18 drafts only with a Llama-style class, and "
            "would fail on the first request. Use vllm-ascend 0.23, or a Llama-style draft.",
        )
    if eagle3 and speculation.draft and layers[1].kind is Kind.DENSE:
        yield from _of_the_cache(speculation, speculation.draft)
    latent = eagle3 and all(layer.kind is not Kind.DENSE for layer in layers)
    if latent and speculation.draft and _rope(speculation.draft) != _rope(setup.target):
        yield warning(
            "ascend-shared-rope",
            "The draft's RoPE parameters differ from the target's, but vllm-ascend keeps one "
            "rotary table for all MLA layers, so one of the two models gets the other's "
            f"({ISSUES}/6612). Use a Llama-style draft, or an MLA draft with the target's "
            "parameters.",
        )
    if speculation.scheduled and setup.full_graphs:
        yield warning(
            "ascend-missed-graphs",
            "With num_speculative_tokens_per_batch_size, steps on Ascend can miss their captured "
            f"graphs, and one report has throughput falling to a third ({ISSUES}/16637). "
            "Compare it with a fixed num_speculative_tokens.",
        )


def _of_a_310p(layers: list[Layer]) -> Iterator[Finding]:
    if in_bfloat16 := [layer.role for layer in layers if layer.dtype == "bfloat16"]:
        yield refusal(
            "ascend-310p-bfloat16",
            f"The {' and the '.join(in_bfloat16)} would run in bfloat16, which an Ascend 310P "
            "does not have. Pass --dtype float16.",
        )
    for layer in layers:
        if layer.kind is not Kind.DENSE:
            yield refusal(
                "ascend-310p-mla",
                f"The {layer.role} uses MLA, for which an Ascend 310P has no backend. "
                f"Use an A2 or a later chip, or a {layer.role} with ordinary attention.",
            )


def _of_the_cache(speculation: Speculation, draft: Model) -> Iterator[Finding]:
    """Of a dense draft, whose cache the older releases take to be shaped like the target's."""
    target, release = speculation.target, vllm_release()
    if release not in ASSUMES_ONE_CACHE_SHAPE or not first_runner():
        return
    if "index_topk" in target.text_fields and "compress_ratios" not in target.text_fields:
        yield refusal(
            "ascend-sparse-target",
            "The target uses sparse MLA, and this vllm-ascend cannot allocate a Llama-style "
            "draft's cache beside that. Use vllm-ascend 0.35, or the target's own MTP.",
        )
    if not target.recurrent or target.mla:
        return
    ranks = speculation.parallel.tensor
    targets = _key_width(target, ranks)
    drafts = _key_width(draft, speculation.draft_tensor_parallel or ranks)
    zeroed = speculation.tokens > 1 and release in ZEROES_PAGES_OF_ONE_SIZE
    if drafts > targets or (zeroed and drafts < targets):
        yield refusal(
            "ascend-hybrid-pages",
            f"On a rank, the hybrid target's keys are {targets} wide and the draft's are {drafts}, "
            "and this vllm-ascend cannot keep their caches in pages of one size. Use vllm-ascend "
            "0.35, or a draft with the target's KV heads.",
            unconfirmed=True,
        )


def _key_width(model: Model, ranks: int) -> int:
    return max(model.kv_heads // ranks, 1) * model.head_size


def _of_flashcomm(setup: Setup, speculation: Speculation) -> Iterator[Finding]:
    """It is sequence parallelism to vLLM, which finds no graph sizes once the weights are in."""
    by_variable = os.environ.get("VLLM_ASCEND_ENABLE_FLASHCOMM1", "0") not in ("", "0")
    shards = setup.additional.get("enable_flashcomm1", by_variable)
    length, ranks = speculation.tokens + 1, setup.parallel.tensor
    graphs = setup.graph_mode == "FULL_DECODE_ONLY" and vllm_release() in ROUNDS_GRAPH_SIZES
    if shards and graphs and first_runner() and length % ranks and ranks % length:
        lengths = range(2, MAX_SPECULATIVE_TOKENS + 2)
        fitting = ", ".join(str(n - 1) for n in lengths if not (n % ranks and ranks % n))
        yield refusal(
            "ascend-flashcomm-graphs",
            f"With FlashComm and full graphs, one of num_speculative_tokens + 1 ({length}) and the "
            f"tensor-parallel size ({ranks}) must divide the other ({ISSUES}/14260). Set "
            f"num_speculative_tokens to one of {fitting}, or switch FlashComm off.",
        )


def _of_parallelism(speculation: Speculation) -> Iterator[Finding]:
    parallel, draft, release = speculation.parallel, speculation.draft, vllm_release()
    eagle3, context = methods.used_by(speculation).has_eagle3_draft, parallel.decode_context
    dense = eagle3 and not fields.is_mla(speculation.draft_fields)
    if context > 1 and dense and draft and release in SPLITS_CONTEXT_BY_THE_DRAFTS_HEADS:
        copies = (speculation.draft_tensor_parallel or parallel.tensor) // draft.kv_heads
        if context > copies or (draft.heads or 0) // draft.kv_heads % context:
            yield refusal(
                "ascend-context-parallel",
                f"vllm-ascend splits a draft's context only among the ranks that hold the same KV "
                f"head, and its {draft.kv_heads} KV heads do not allow {context} parts. Use an MLA "
                "draft, or leave out --decode-context-parallel-size.",
            )
    if context > 1 and speculation.scheduled and release in Span("0.35"):
        yield refusal(
            "ascend-context-parallel",
            "vllm-ascend cannot vary the draft length under decode context parallelism. Leave out "
            "num_speculative_tokens_per_batch_size, or --decode-context-parallel-size.",
        )
    target = speculation.target.architecture
    sharded = parallel.expert and parallel.tensor > 1 and parallel.pipeline == 1
    if (
        sharded
        and methods.uses_aux_states(speculation)
        and (target, releases.line_of(vllm_version())) in SHARD_TOKENS
    ):
        yield refusal(
            "ascend-sharded-states",
            f"Under tensor and expert parallelism, vllm-ascend's layers for {target} pass on only "
            "one rank's tokens, which gives the draft no aux states. Leave out "
            "--enable-expert-parallel.",
            unconfirmed=True,
        )


def first_runner() -> bool:
    """Where vllm-ascend has two model runners, it goes by this variable alone."""
    from vllm import envs

    return not envs.VLLM_USE_V2_MODEL_RUNNER


def _rope(model: Model) -> dict[str, float]:
    """The numbers alone, because one kind of scaling goes by several names."""
    parameters = model.text_fields.get("rope_parameters") or {}
    return {name: each for name, each in parameters.items() if isinstance(each, int | float)}
