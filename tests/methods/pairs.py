"""Tiny targets with a draft of each method, and what a plain-torch draft proposes for them."""

import json
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tests.support.cache import built_once
from tests.support.targets import COMMON, CONFIGS, GQA, _python_with_transformers_5

LENGTH = 3
"""Draft tokens a step."""

_GDN = {
    **COMMON,
    **GQA,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "partial_rotary_factor": 0.5,
}
TARGETS = {
    "llama": CONFIGS["llama"],
    "deepseek-v3": CONFIGS["deepseek-v3"] | {"num_hidden_layers": 3, "num_nextn_predict_layers": 1},
    "glm4": {**COMMON, **GQA, "architectures": ["Glm4ForCausalLM"], "model_type": "glm4"}
    | {"partial_rotary_factor": 0.5, "attention_bias": False},
    "glm4-moe": {**COMMON, **GQA, "architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe"}
    | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1, "first_k_dense_replace": 1}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    | {"partial_rotary_factor": 1.0},
    "gpt2": {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "n_embd": 64,
        "n_head": 2,
        "n_layer": 6,
        "n_positions": 512,
        "vocab_size": 256,
        "bos_token_id": None,
        "eos_token_id": None,
        "torch_dtype": "float32",
    },
    "qwen3-next": {
        **_GDN,
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "qwen3.5": {
        **_GDN,
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "mtp_num_hidden_layers": 1,
    },
}
# By name: the target, and the function of `drafters` that makes its draft.
PAIRS = {
    "mtp": ("deepseek-v3", "deepseek_mtp"),
    "mtp on GLM": ("glm4-moe", "deepseek_mtp"),
    "mtp on Qwen3-Next": ("qwen3-next", "qwen_mtp"),
    "mtp on Qwen3.5": ("qwen3.5", "qwen_mtp"),
    "eagle": ("llama", "eagle"),
    "parallel eagle3": ("llama", "parallel_eagle3"),
    "draft_model": ("llama", "draft_model"),
    "dflash": ("glm4", "dflash"),
    "dflash, distilled": ("glm4", "distilled_dflash"),
    "dflash on Llama": ("llama", "dflash"),
    "dflash, windowed": ("llama", "windowed_dflash"),
    "dspark": ("gpt2", "dspark"),
    "dspark on Llama": ("llama", "dspark"),
    "lookup": ("llama", None),
    "lookup on Qwen3-Next": ("qwen3-next", None),
}
# A random model repeats itself only if it has so few tokens to choose from.
FEW_TOKENS = [3, 77, 150]


@dataclass(frozen=True)
class Pair:
    folder: Path

    @property
    def path(self):
        """Of the target."""
        return self.folder / "target"

    @property
    def draft(self):
        return self.folder / "draft"

    @property
    def engine_args(self):
        return {}

    @cached_property
    def reference(self):
        """`prompts` and `answers`; and `proposals`, by the text that they follow."""
        return json.loads((self.folder / "reference.json").read_text())

    def speculative_config(self, method, **others):
        model = {"model": str(self.draft)} if self.draft.exists() else {}
        others |= {"parallel_drafting": True} if "parallel" in self.folder.name else {}
        return {"method": method, **model, "num_speculative_tokens": LENGTH, **others}


def pair(name):
    """All are built once, and kept in the user's cache."""
    sources = [Path(__file__).with_name(file) for file in ("build.py", "drafters.py")]

    def build(folder):
        command = [_python_with_transformers_5(), "-m", "tests.methods.build", folder]
        subprocess.run(command, check=True, cwd=sources[0].parents[2])

    recipe = [*(each.read_text() for each in sources), TARGETS, PAIRS]
    return Pair(built_once("methods", recipe, build) / name)
