"""Loggers that write where vLLM's do."""

import logging


def get_logger(module: str) -> logging.Logger:
    """A child of vLLM's logger, so that its level, format and handlers apply."""
    return logging.getLogger(f"vllm.{module}")
