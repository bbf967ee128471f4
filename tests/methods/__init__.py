"""Each speculative method in the real engine, against references that use no vLLM."""
