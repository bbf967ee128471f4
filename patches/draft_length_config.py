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

    @wraps("VllmConfig._set_cudagraph_sizes")
    def _with_few_sizes(self, set_sizes: Original, config: Any) -> None:
        """vLLM would divide each size by each length, and capture every result at every length."""
        graphs, candidates = config.compilation_config, lengths.in_config(config)
        if (
            not candidates
            or graphs.decode_cudagraph_capture_request_sizes is not None
            or graphs.max_decode_cudagraph_capture_requests is not None
        ):
            return set_sizes(config)
        # vllm-ascend comes again with a list of its own, and leaves the budget that is set below.
        budget = graphs.max_decode_cudagraph_capture_tokens
        listed = graphs.cudagraph_capture_sizes is not None and budget is None
        setattr(config.speculative_config, lengths.TABLE, None)
        try:
            set_sizes(config)
        finally:
            setattr(config.speculative_config, lengths.TABLE, lengths.table_for(candidates))
        if not graphs.cudagraph_capture_sizes:
            return None
        if not listed:  # Shorter lengths cover more requests, in graphs of no more tokens.
            tokens = max(
                graphs.max_cudagraph_capture_size, graphs.max_prefill_cudagraph_capture_tokens
            )
            graphs.decode_cudagraph_capture_request_sizes = None
            graphs.max_decode_cudagraph_capture_requests = tokens
            graphs.max_decode_cudagraph_capture_tokens = budget or tokens
        query_lens = config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len)
        config._split_cudagraph_capture_sizes(False, query_lens)
        return graphs.post_init_cudagraph_sizes()

    @wraps("VllmConfig._maybe_disable_dynamic_sd_for_data_parallel")
    def _unless_ranks_agree(self, disable: Original, config: Any) -> None:
        if not lengths.in_config(config):
            disable(config)
