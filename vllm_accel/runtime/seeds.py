"""A sampled token depends on what was proposed, and a seed must give the same answer again.

So nothing that is learnt from other requests may change what a seeded request is proposed.
"""

from typing import Any


def is_seeded(sampling: Any) -> bool:
    """Tell whether a request with these SamplingParams, if it has any, samples from a seed."""
    return bool(sampling and sampling.temperature and sampling.seed is not None)
