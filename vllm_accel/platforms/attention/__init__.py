"""Our Triton attention backends. vLLM imports one only when it is chosen."""
