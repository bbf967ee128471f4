"""The `vllm-accel` command: one module a subcommand, for parsing and printing only."""
