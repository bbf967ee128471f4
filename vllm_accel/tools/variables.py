"""Which of the user's environment variables belong in a `vllm serve` command."""

import re
from collections.abc import Mapping

_STEERS_AN_ENGINE = re.compile(
    r"(VLLM|PYTORCH|TORCH|TRITON|OMP|GLOO|NCCL|RAY|HIP|ROCR|HSA|RCCL|AITER|ASCEND|HCCL)_\w+"
    r"|CUDA_VISIBLE_DEVICES|TASK_QUEUE_ENABLE|MODELSCOPE_CACHE"
    r"|HF_(HOME|ENDPOINT|HUB_CACHE|HUB_OFFLINE)",
    re.ASCII,
)
_VENDORS = {
    "rocm": re.compile(r"(VLLM_ROCM|HIP|ROCR|HSA|RCCL|AITER|PYTORCH_(HIP|ROCM))_|PYTORCH_TUNABLE"),
    "ascend": re.compile(r"(VLLM_ASCEND|ASCEND|HCCL|PYTORCH_NPU|TASK_QUEUE)_"),
}
_OF_ONE_MACHINE = re.compile(
    r"_(PATH|DIR|ROOT|HOME|CACHE|IP|PORT|IFNAME|DEVICES?|KEY)$"
    r"|^VLLM_(CPU_|LOG|TRACE|CONFIGURE_LOGGING|PLUGINS|NO_USAGE|DO_NOT_TRACK|USE_PRECOMPILED"
    r"|ENABLE_V1_MULTIPROCESSING|WORKER_MULTIPROC|ACCEL_PLATFORM)"
)


def of_this_machine(environment: Mapping[str, str]) -> dict[str, str]:
    """Pick the variables that steer an engine. Call it before importing vLLM, which adds some."""
    return {
        name: value
        for name, value in sorted(environment.items())
        if _STEERS_AN_ENGINE.fullmatch(name)
    }


def for_a_card(variables: Mapping[str, str], vendor: str) -> dict[str, str]:
    """Pick those that mean the same on another machine: vLLM's switches, and the vendor's."""

    def applies(name: str) -> bool:
        owner = next((maker for maker, names in _VENDORS.items() if names.match(name)), None)
        return owner == vendor if owner else name.startswith("VLLM_")

    return {n: v for n, v in variables.items() if applies(n) and not _OF_ONE_MACHINE.search(n)}
