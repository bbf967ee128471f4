"""A real model with and without Eagle3, on whatever this machine has."""

from pathlib import Path

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFT = Path(__file__).parents[2] / "demo_draft"
SPECULATIVE_TOKENS = 2
