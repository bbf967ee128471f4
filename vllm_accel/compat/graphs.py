"""The batch sizes for which vLLM captures decode graphs, in each release's way of listing them."""

from dataclasses import dataclass
from typing import Any

from vllm_accel.compat import lengths
from vllm_accel.compat.configs import chosen

# Later releases list decode graphs by requests, and include the largest batch themselves.
_BY_REQUESTS = "decode_cudagraph_capture_request_sizes"
MOST_REQUESTS = "max_decode_cudagraph_capture_requests"
_MOST_PREFILL_TOKENS = "max_prefill_cudagraph_capture_tokens"
_MOST_TOKENS = "max_cudagraph_capture_size"
_SETTINGS = (
    "cudagraph_capture_sizes",
    "prefill_cudagraph_capture_token_sizes",
    "max_decode_cudagraph_capture_tokens",
    _BY_REQUESTS,
    MOST_REQUESTS,
    _MOST_PREFILL_TOKENS,
    _MOST_TOKENS,
)


@dataclass(frozen=True)
class ChosenSizes:
    """What the user has said of the sizes."""

    settings: tuple[str, ...] = ()
    ceiling: int | None = None
    """In tokens, if the user has left the sizes below it to vLLM."""

    @classmethod
    def from_config(cls, config: Any) -> "ChosenSizes":
        """Call it before vLLM fills in its defaults."""
        values = {n: chosen(getattr(config.compilation_config, n, None)) for n in _SETTINGS}
        settings = tuple(name for name, value in values.items() if value is not None)
        return cls(settings, values[_MOST_TOKENS] if settings == (_MOST_TOKENS,) else None)


@dataclass(frozen=True)
class DecodeGraphs:
    query_length: int
    requests: int
    """The most that a decode step of that length can have."""
    covered: int
    """The most for which there is a graph."""
    extensible: bool
    """Whether a size for `requests` can be added."""
    setting: str = _MOST_TOKENS
    """The field of --compilation-config that says where these graphs end."""

    @property
    def tokens(self) -> int:
        return self.requests * self.query_length

    @classmethod
    def from_config(cls, config: Any) -> "DecodeGraphs | None":
        """Read the sizes once vLLM has filled them in. Return None if nothing decodes in a graph.

        Where the draft length varies with the batch, describe the first length that lacks a graph.
        """
        compilation, role = config.compilation_config, config.kv_transfer_config
        mode, sizes = compilation.cudagraph_mode, compilation.cudagraph_capture_sizes
        if not (sizes and mode) or (role and role.kv_role == "kv_producer"):
            return None
        graphs, earlier = None, 0
        for length, most in sorted(_query_lengths(config).items(), key=lambda pair: pair[1]):
            requests = min(most, config.scheduler_config.max_num_batched_tokens // length)
            covered, extensible, setting = _coverage(config, length, requests)
            graphs = cls(length, requests, max(covered, earlier), extensible, setting)
            if covered < requests:
                break
            earlier = requests
        return graphs


def _query_lengths(config: Any) -> dict[int, int]:
    """Map each query length of a decode step to the most requests that such a step can have.

    Under `auto` that is the ceiling, since each shorter length covers at least as many requests.
    """
    if hasattr(config, "get_decode_cudagraph_query_lens") and not lengths.in_config(config):
        return config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len)
    drafted = getattr(config.speculative_config, "num_speculative_tokens", None) or 0
    return {1 + drafted: config.scheduler_config.max_num_seqs}


def _coverage(config: Any, length: int, requests: int) -> tuple[int, bool, str]:
    compilation = config.compilation_config
    mode, most = compilation.cudagraph_mode, max(compilation.cudagraph_capture_sizes) // length
    if (counts := getattr(compilation, _BY_REQUESTS, None)) is not None:
        if not mode.separate_routine():
            tokens = max(compilation.prefill_cudagraph_capture_token_sizes, default=0)
            return tokens // length, False, _MOST_PREFILL_TOKENS
        budget = compilation.max_decode_cudagraph_capture_tokens or most * length
        return min(max(counts, default=0), most, budget // length), False, MOST_REQUESTS
    splits = getattr(compilation.pass_config, "enable_sp", False)
    divides = not splits or requests * length % config.parallel_config.tensor_parallel_size == 0
    if not mode.has_full_cudagraphs():
        return most, divides, _MOST_TOKENS
    # Each size is rounded up to whole requests, and dropped if it then passes either limit.
    if mode.separate_routine():
        most = min(most, config.scheduler_config.max_num_seqs)
    counts = [-(-size // length) for size in compilation.cudagraph_capture_sizes]
    return max((n for n in counts if n <= most), default=0), divides, _MOST_TOKENS
