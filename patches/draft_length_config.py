from typing import Any

from vllm_accel.compat import lengths
from vllm_accel.patching import Feature, Original, wraps
from vllm_accel.patching.auto_length import ForAutoLength


class DraftLengthConfig(ForAutoLength, Feature):
    """Captures the target's decode graphs for each draft length at every batch size, and keeps the
    length free to vary under data parallelism.
    """

    module = "vllm.config.vllm"
    upstream = "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/config/vllm.py"

    @wraps("VllmConfig.get_decode_cudagraph_query_lens", "decode_query_len")
    def _for_each_length(self, get: Original, config: Any, *args: Any, **kwargs: Any) -> Any:
        requests = get(config, *args, **kwargs)
        candidates, widest = lengths.in_config(config), max(requests)
        if not candidates or widest <= candidates[-1]:
            return requests
        return {widest - candidates[-1] + length: requests[widest] for length in candidates}

    @wraps("VllmConfig._split_cudagraph_capture_sizes", "legacy_sizes", "target_query_lens")
    def _with_few_sizes(
        self, split: Original, config: Any, legacy_sizes: bool, query_lens: dict[int, int]
    ) -> None:
        """vLLM would divide each size by each length, and capture every result at every length."""
        graphs = config.compilation_config
        if lengths.in_config(config) and not (
            graphs.decode_cudagraph_capture_request_sizes is not None
            or graphs.max_decode_cudagraph_capture_requests is not None
        ):
            if legacy_sizes:  # The user's sizes are for the ceiling, and give the request counts.
                split(config, True, dict([max(query_lens.items())]))
            else:  # Shorter lengths cover more requests, in graphs of no more tokens.
                tokens = (
                    graphs.max_decode_cudagraph_capture_tokens or graphs.max_cudagraph_capture_size
                )
                graphs.max_decode_cudagraph_capture_tokens = tokens
                graphs.max_decode_cudagraph_capture_requests = tokens
            legacy_sizes = False
        split(config, legacy_sizes, query_lens)

    @wraps("VllmConfig._maybe_disable_dynamic_sd_for_data_parallel")
    def _unless_ranks_agree(self, disable: Original, config: Any) -> None:
        if not lengths.in_config(config):
            disable(config)
