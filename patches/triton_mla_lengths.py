from dataclasses import replace
from types import ModuleType
from typing import Any

from vllm_accel import methods
from vllm_accel.patching import Consequence, Edits, Fix, Span, Speculation, probes


class TritonMLALengths(Fix):
    """Keeps TRITON_MLA from attending to rejected tokens under async scheduling, which gives wrong
    output. It verifies as a prefill, by lengths that assume the last draft was accepted whole.

    The true lengths are on the card, so each such step waits for them.
    """

    module = "vllm.v1.attention.backends.mla.triton_mla"
    upstream = "https://github.com/vllm-project/vllm/issues/29134"
    releases = Span("0.20", "0.31")
    without = Consequence.WRONG_OUTPUT
    backends = ("TRITON_MLA",)

    def needed(self, module: ModuleType) -> bool:
        builder = module.TritonMLABackend.get_builder_cls()
        guesses = "seq_lens_cpu_upper_bound" in probes.names_used(builder.build)
        return guesses and builder.query_len_support.name == "SINGLE_ONLY"

    def apply(self, module: ModuleType, edits: Edits) -> None:
        builder = module.TritonMLABackend.get_builder_cls()
        if builder.__module__ != module.__name__:  # Before 0.22 it is the base of all the others.
            builder = type("TritonMLAMetadataBuilder", (builder,), {})
            edits.replace(module.TritonMLABackend, "get_builder_cls", staticmethod(lambda: builder))
        probes.expect_parameters(builder.build, "common_prefix_len", "common_attn_metadata")
        edits.wrap(builder, "build", _with_true_lengths)

    def required_by(self, speculation: Speculation) -> bool:
        return speculation.target.mla or methods.drafts_with_mla(speculation)


def _with_true_lengths(
    build: Any,
    builder: Any,
    common_prefix_len: int,
    common_attn_metadata: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    config, batch = builder.vllm_config, common_attn_metadata
    ahead = config.speculative_config and config.scheduler_config.async_scheduling
    if ahead and batch.max_query_len > 1:
        batch = replace(batch, seq_lens_cpu_upper_bound=batch.seq_lens.cpu())
    return build(builder, common_prefix_len, batch, *args, **kwargs)
