"""Whether a target architecture can give aux hidden states, asked before any model is built."""

import functools
import sys
from typing import Any

# These spare the start of a process. MiMo inherits the interface, but its loop captures nothing.
KNOWN = {"MiniMaxM2ForCausalLM": True, "HunYuanMoEV1ForCausalLM": True, "MiMoForCausalLM": False}


@functools.cache
def gives_aux_states(architecture: str) -> bool:
    from vllm.model_executor.models import registry

    entry = registry.ModelRegistry.models.get(architecture)
    if entry is None or architecture in KNOWN:
        return KNOWN.get(architecture, False)
    if not hasattr(entry, "module_name") or entry.module_name in sys.modules:
        return _has_working_interface(entry)
    # Importing a model here could initialise the device, or run ahead of a vendor's own patches.
    return registry._run_in_subprocess(functools.partial(_has_working_interface, entry))


def _has_working_interface(entry: Any) -> bool:
    from vllm.model_executor.models.interfaces import supports_eagle3

    model_class = entry.load_model_cls()
    if hasattr(model_class, "check_version"):  # vLLM's Transformers backend
        try:
            model_class.check_version("5.2.0", "Eagle3")
        except ImportError:
            return False
    return supports_eagle3(model_class)
