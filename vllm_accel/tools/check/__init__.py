"""`vllm-accel check`: what would happen at start-up, without the card or the weights."""
