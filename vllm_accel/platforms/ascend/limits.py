"""Limits of Ascend's chips that vllm-ascend meets only after the weights have loaded, if at all."""

from collections.abc import Iterator

from vllm_accel.compat.attention import Kind, Layer, Role
from vllm_accel.compat.configs import Model, Setup
from vllm_accel.compat.version import Span, vllm_release
from vllm_accel.findings import Finding, refusal, warning
from vllm_accel.spec_decode import methods
from vllm_accel.spec_decode.draft import fields

ISSUES = "https://github.com/vllm-project/vllm-ascend/issues"
# vllm-ascend's attention builders assert that a request has at most 16 query tokens.
MAX_SPECULATIVE_TOKENS = 15
WITHOUT_THAT_LIMIT = "ASCEND_FA3"


def findings(arch: str, setup: Setup, backend: str | None) -> Iterator[Finding]:
    """`backend` is the target's."""
    speculation, has_draft = setup.speculation, methods.of(setup.speculation).has_draft
    roles: tuple[Role, ...] = ("target", "draft") if has_draft else ("target",)
    layers = [Layer.foreseen(setup, role) for role in roles if speculation or arch == "310P"]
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
    if has_draft and fields.is_latent(speculation.draft_fields) and _drafts_only_with_llama():
        yield refusal(
            "ascend-mla-draft",
            "The draft uses MLA, but vllm-ascend 0.18 drafts only with a Llama-style class, and "
            "would fail on the first request. Use vllm-ascend 0.23, or a Llama-style draft.",
        )
    latent = has_draft and all(layer.kind is not Kind.DENSE for layer in layers)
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


def _drafts_only_with_llama() -> bool:
    from vllm import envs

    return vllm_release() in Span(fixed="0.19") and not envs.VLLM_USE_V2_MODEL_RUNNER


def _rope(model: Model) -> dict[str, float]:
    """The numbers alone, because one kind of scaling goes by several names."""
    parameters = model.text_fields.get("rope_parameters") or {}
    return {name: each for name, each in parameters.items() if isinstance(each, int | float)}
