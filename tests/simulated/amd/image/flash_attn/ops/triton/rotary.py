"""vLLM imports this wherever FlashAttention is installed, for vision towers to call."""


def apply_rotary(*_, **__):
    raise NotImplementedError("FlashAttention's rotary kernel has no stand-in")
