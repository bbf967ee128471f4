"""The batch sizes for which vLLM captures decode graphs, in each release's way of listing them."""

from dataclasses import dataclass
from typing import Any

from vllm_accel.compat.configs import chosen

# Later releases list decode graphs by requests, and include the largest batch themselves.
_BY_REQUESTS = "decode_cudagraph_capture_request_sizes"
_SETTINGS = (
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    _BY_REQUESTS,
    "max_decode_cudagraph_capture_requests",
    "max_decode_cudagraph_capture_tokens",
)


@dataclass(frozen=True)
class DecodeGraphs:
    query_length: int
    requests: int
    """The most that a decode step can have."""
    covered: int
    """The most for which there is a full graph."""
    extensible: bool
    """Whether a size for `requests` can be added."""

    @property
    def tokens(self) -> int:
        return self.requests * self.query_length

    @classmethod
    def from_config(cls, config: Any) -> "DecodeGraphs | None":
        """Read the sizes once vLLM has filled them in. Return None without full graphs."""
        compilation, scheduler = config.compilation_config, config.scheduler_config
        mode, sizes = compilation.cudagraph_mode, compilation.cudagraph_capture_sizes
        if not sizes or not mode or not mode.has_full_cudagraphs():
            return None
        drafted = getattr(config.speculative_config, "num_speculative_tokens", None) or 0
        length = 1 + getattr(config, "num_spec_tokens_for_verification", drafted)
        requests = min(scheduler.max_num_seqs, scheduler.max_num_batched_tokens // length)
        if by_requests := getattr(compilation, _BY_REQUESTS, None):
            most = (compilation.max_decode_cudagraph_capture_tokens or max(sizes)) // length
            return cls(
                length, requests, max((n for n in by_requests if n <= most), default=0), False
            )
        # Each size is rounded up to whole requests, and dropped if it then passes either limit.
        most = max(sizes) // length
        if mode.separate_routine():
            most = min(most, scheduler.max_num_seqs)
        counts = (-(-size // length) for size in sizes)
        ranks = config.parallel_config.tensor_parallel_size
        divides = (
            not getattr(compilation.pass_config, "enable_sp", False)
            or requests * length % ranks == 0
        )
        return cls(length, requests, max((n for n in counts if n <= most), default=0), divides)


def sizes_are_chosen(config: Any) -> bool:
    """Tell whether the user has set any size. Call it before vLLM fills in its defaults."""
    compilation = config.compilation_config
    return any(chosen(getattr(compilation, name, None)) is not None for name in _SETTINGS)
