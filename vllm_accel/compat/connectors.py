"""What an engine's KV connector means for its cache."""

import re
from contextlib import suppress
from typing import Any

# These keep the cache to their own engine. Any other, a user's too, may pass it between nodes.
_LOCAL = re.compile("Offload|Bench|HiSparse|HiddenStates")


def shares_cache(config: Any) -> bool:
    """Tell whether the engine may send its KV cache to other engines, or receive theirs."""
    transfer = config.kv_transfer_config
    name = transfer and transfer.is_kv_transfer_instance and transfer.kv_connector
    return bool(name) and not _LOCAL.search(name)


def has_hybrid_cache(config: Any) -> bool:
    """Tell whether windowed layers keep only their window. vLLM settles that after our plan."""
    transfer = config.kv_transfer_config
    disabled = config.scheduler_config.disable_hybrid_kv_cache_manager
    if disabled is not None or not (transfer or config.kv_events_config):
        return not disabled
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    # Early releases switch it off for either, and ask no connector.
    if supports := getattr(KVConnectorFactory, "supports_hma_config", None):
        with suppress(Exception):  # vLLM is about to ask too, and then reports a bad connector.
            return transfer is None or supports(transfer)
    return False
