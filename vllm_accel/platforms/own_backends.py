"""The backends that we add. Each is imported only when someone names it."""

TRITON = {
    "ACCEL_VERIFY": "vllm_accel.platforms.attention.verify.AccelVerifyBackend",
    "ACCEL_MLA": "vllm_accel.platforms.attention.mla.AccelMLABackend",
}
HOST = {
    "HOST_ATTN": "vllm_accel.platforms.host.attention.HostAttentionBackend",
    "HOST_MLA": "vllm_accel.platforms.host.mla.HostMLABackend",
}
