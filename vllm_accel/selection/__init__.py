"""Ranks attention backends. It knows no vendor, torch or vLLM."""
