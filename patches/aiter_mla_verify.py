from types import ModuleType
from typing import Any

from vllm_accel import methods
from vllm_accel.patching import Consequence, Fix, Span, Speculation, probes, wraps


class AiterMLAVerify(Fix):
    """Makes ROCM_AITER_MLA verify every draft token in eager mode and under piecewise graphs. It
    tells the kernel there that each request has one token, and the output is garbage.

    The kernel gets the query offsets that it gets under full graphs.
    """

    module = "vllm.v1.attention.backends.mla.rocm_aiter_mla"
    upstream = "https://github.com/vllm-project/vllm/pull/45227"
    releases = Span(fixed="0.29")
    without = Consequence.WRONG_OUTPUT
    backends = ("ROCM_AITER_MLA", "ROCM_AITER_TRITON_MLA")

    def needed(self, module: ModuleType) -> bool:
        return "arange" in probes.names_used(module.AiterMLAMetadataBuilder._build_decode)

    def required_by(self, speculation: Speculation) -> bool:
        return speculation.target.mla or methods.drafts_with_mla(speculation)

    @wraps("AiterMLAMetadataBuilder._build_decode", "query_start_loc_device")
    def with_real_offsets(self, build: Any, builder: Any, *args: Any, **kwargs: Any) -> Any:
        decode = build(builder, *args, **kwargs)
        if (
            decode.max_qo_len > 1
            and not builder.compilation_config.cudagraph_mode.has_full_cudagraphs()
        ):
            decode.qo_indptr = kwargs["query_start_loc_device"]
        return decode
