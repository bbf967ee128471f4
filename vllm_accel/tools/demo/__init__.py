"""A real model with and without Eagle3, on whatever this machine has."""

from vllm_accel.compat.configs import Fields
from vllm_accel.methods import bundled

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFT = bundled.FOLDER
SPECULATIVE_TOKENS = 2
LOOKUP_TOKENS = 5
NGRAM: Fields = {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4}
