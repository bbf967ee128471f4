"""Makes a draft's table of rotary positions as long as the target's requests.

vLLM gives a draft the target's positions. Past the table's end the engine dies, or else vLLM
shortens the whole server to fit.
"""

import math
from typing import Any

from vllm_accel.compat.configs import Fields

LENGTH, ORIGINAL = "max_position_embeddings", "original_max_position_embeddings"
_LEAST_DEFAULT = 2048  # of transformers' config classes
_YARN = ("yarn", "deepseek_yarn", "deepseek_llama_scaling")


def stretched(config: Fields, length: int) -> Fields:
    """Return a config of at least that length, in which each old position keeps its rotation."""
    result, saved = dict(config), _positive(config.get(LENGTH)) or _LEAST_DEFAULT
    if saved < length:
        result[LENGTH] = length
    for key in ("rope_scaling", "rope_parameters"):
        rope = config.get(key)
        if not isinstance(rope, dict) or rope.get("rope_type", rope.get("type")) not in _YARN:
            continue
        # YaRN's table has original * factor rows, and its frequencies depend on original / beta.
        original, factor = _positive(rope.get(ORIGINAL)) or saved, _positive(rope.get("factor"))
        times = math.ceil(length / (original * factor)) if factor else 1
        if times > 1 or (saved < length and ORIGINAL not in rope):
            result[key] = rope | {ORIGINAL: original * times}
        if times > 1:
            betas = {"beta_fast": 32.0, "beta_slow": 1.0}
            result[key] |= {k: (_positive(rope.get(k)) or v) * times for k, v in betas.items()}
            result[LENGTH] = max(saved, math.ceil(original * times * factor))
            result.pop(ORIGINAL, None)  # transformers would prefer it to the one above.
    return result


def long_enough(saved: Fields, length: int) -> Fields | None:
    """Stretch a config that states a length. Return None if it needs no change."""
    longer = stretched(saved, length)
    return longer if LENGTH in saved and longer != saved else None


def _positive(value: Any) -> Any:
    return value if isinstance(value, int | float) and 0 < value < math.inf else 0
