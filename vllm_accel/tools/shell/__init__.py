"""Reads a launch script as bash would, and runs none of its commands.

What only a run could tell, such as a command's output, is unknown. That is an error only if it
decides the `vllm serve` command.
"""


class UsageError(ValueError):
    """The command cannot be understood, or `vllm serve` would not take it."""
