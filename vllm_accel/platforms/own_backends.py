"""The backends that we add. Each is imported only when someone names it."""

import logging

TRITON = {
    "ACCEL_VERIFY": "vllm_accel.platforms.attention.verify.AccelVerifyBackend",
    "ACCEL_MLA": "vllm_accel.platforms.attention.mla.AccelMLABackend",
}
HOST = {
    "HOST_ATTN": "vllm_accel.platforms.host.attention.HostAttentionBackend",
    "HOST_MLA": "vllm_accel.platforms.host.mla.HostMLABackend",
}


def offer_to_flag(paths: dict[str, str]) -> None:
    """Let `--attention-backend` take these names, on the releases whose list is open."""
    from vllm.v1.attention.backends import registry

    names = registry.AttentionBackendEnum
    if not hasattr(names, "register"):
        return
    announcer = logging.getLogger(registry.__name__)  # a line a name, in every process
    was_disabled, announcer.disabled = announcer.disabled, True
    try:
        for name in paths.keys() - names.__members__.keys():
            registry.register_backend(name, paths[name])
    finally:
        announcer.disabled = was_disabled
