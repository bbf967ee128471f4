"""Which of vLLM's rarer switches are on. Rules name them as the user does."""

from contextlib import suppress
from operator import attrgetter
from typing import Any

EPLB, ELASTIC, DBO = "--enable-eplb", "--enable-elastic-ep", "--enable-dbo"
LORA, SLEEP, FP64 = "--enable-lora", "--enable-sleep-mode", "--use-fp64-gumbel"
OFFLOAD, PREFETCH = "--cpu-offload-gb", "--offload-group-size"
BATCH_INVARIANT = "VLLM_BATCH_INVARIANT"

_FIELDS = {
    EPLB: "parallel_config.enable_eplb",
    ELASTIC: "parallel_config.enable_elastic_ep",
    DBO: "parallel_config.enable_dbo",
    LORA: "lora_config",
    SLEEP: "model_config.enable_sleep_mode",
    FP64: "model_config.use_fp64_gumbel",
    OFFLOAD: "offload_config.uva.cpu_offload_gb",
    PREFETCH: "offload_config.prefetch.offload_group_size",
}


def that_are_on(config: Any) -> frozenset[str]:
    from vllm import envs

    names = [BATCH_INVARIANT] if getattr(envs, BATCH_INVARIANT, False) else []
    for name, path in _FIELDS.items():
        with suppress(AttributeError):  # This release does not have the switch.
            names += [name] * bool(attrgetter(path)(config))
    return frozenset(names)
