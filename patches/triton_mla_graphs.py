from types import ModuleType

from vllm_accel import methods
from vllm_accel.patching import Consequence, Edits, Fix, Span, Speculation


class TritonMLAGraphs(Fix):
    """Lets TRITON_MLA start under speculation. It offers full graphs for verify batches, but then
    asserts during their capture that each request has one token.

    With its offer cut to single tokens, vLLM itself falls back to piecewise graphs, and only
    when it speculates.
    """

    module = "vllm.v1.attention.backends.mla.triton_mla"
    upstream = "https://github.com/vllm-project/vllm/pull/47144"
    releases = Span("0.22", "0.26")
    without = Consequence.CRASH
    backends = ("TRITON_MLA",)

    def needed(self, module: ModuleType) -> bool:
        builder = module.TritonMLABackend.get_builder_cls()
        offer, takes = builder._cudagraph_support, builder.query_len_support
        return offer.name == "UNIFORM_BATCH" and takes.name == "SINGLE_ONLY"

    def apply(self, module: ModuleType, edits: Edits) -> None:
        single_tokens = module.AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
        edits.replace(module.TritonMLAMetadataBuilder, "_cudagraph_support", single_tokens)

    def required_by(self, speculation: Speculation) -> bool:
        return speculation.target.mla or methods.drafts_with_mla(speculation)
