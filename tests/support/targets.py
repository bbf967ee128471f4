"""Tiny random checkpoints of real architectures, with what transformers computes from them."""

import json
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from tests.support.cache import built_once, cache_folder
from vllm_accel.releases import LINES

VOCABULARY, WIDTH, DEPTH = 256, 64, 8
PROMPT_LENGTHS, NEW_TOKENS = (5, 19, 40), 12

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 4,
    "hidden_act": "silu",
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "float32",
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
GQA = {"num_key_value_heads": 2, "head_dim": 32}
MLA = {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 256,  # With the rotary part, the least that vLLM's MLA backends take.
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 64,
    "v_head_dim": 16,
    "rope_scaling": {
        "type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 128,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
_HUNYUAN = {**COMMON, **GQA, "use_qk_norm": True, "tie_word_embeddings": True}
_DEEPSEEK = {
    **COMMON,
    **MLA,
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "first_k_dense_replace": 2,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}

# Written as the published config.json files are, which transformers 4 and 5 both read.
CONFIGS = {
    "llama": {**COMMON, **GQA, "architectures": ["LlamaForCausalLM"], "model_type": "llama"},
    "minimax-m2": {
        **COMMON,
        **GQA,
        "architectures": ["MiniMaxM2ForCausalLM"],
        "model_type": "minimax_m2",
        "auto_map": {"AutoConfig": "configuration_minimax_m2.MiniMaxM2Config"},
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rotary_dim": 16,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
    },
    "hunyuan-dense": {
        **_HUNYUAN,
        "architectures": ["HunYuanDenseV1ForCausalLM"],
        "model_type": "hunyuan_v1_dense",
    },
    "hunyuan-moe": {
        **_HUNYUAN,
        "architectures": ["HunYuanMoEV1ForCausalLM"],
        "model_type": "hunyuan_v1_moe",
        "num_experts": 4,
        "moe_topk": [2] * DEPTH,
        "moe_intermediate_size": [96] * DEPTH,
        "num_shared_expert": [1] * DEPTH,
        "use_mixed_mlp_moe": True,
    },
    "deepseek-v3": _DEEPSEEK,
    "kimi-k25": {
        "architectures": ["KimiK25ForConditionalGeneration"],
        "model_type": "kimi_k25",
        "torch_dtype": "float32",
        "tie_word_embeddings": False,
        "media_placeholder_token_id": 1,
        "image_token_id": 1,
        "text_config": {**_DEEPSEEK, "model_type": "kimi_k2", "n_group": 1},
        "vision_config": {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1},
    },
}


@dataclass(frozen=True)
class Target:
    name: str
    path: Path

    @cached_property
    def _reference(self):
        return json.loads((self.path / "reference.json").read_text())

    @property
    def prompts(self):
        return self._reference["prompts"]

    @property
    def answers(self):
        """transformers' greedy tokens for each prompt."""
        return self._reference["answers"]

    def tokens(self, prompt):
        return self.prompts[prompt] + self.answers[prompt]

    def states(self, prompt, ids):
        """transformers' residual stream entering those layers: [tokens, ids, width]."""
        import torch

        return torch.load(self.path / "states.pt")[prompt][:, list(ids)]

    def embeddings(self):
        from safetensors.torch import load_file

        weights = load_file(self.path / "model.safetensors")
        return next(weights[key] for key in weights if key.endswith("embed_tokens.weight"))

    @property
    def engine_args(self):
        return {
            "minimax-m2": {"trust_remote_code": True},  # transformers 4 lacks its config class
            "kimi-k25": {
                "language_model_only": True,
                "trust_remote_code": True,
                "skip_tokenizer_init": False,
            },
        }.get(self.name, {})


def tiny(name):
    """The checkpoint of that name in CONFIGS. All are built once, and kept in the user's cache."""
    builder = Path(__file__).with_name("build_targets.py")

    def build(folder):
        command = [_python_with_transformers_5(), "-m", "tests.support.build_targets", folder]
        subprocess.run(command, check=True, cwd=builder.parents[2])

    recipe = [builder.read_text(), CONFIGS, PROMPT_LENGTHS, NEW_TOKENS]
    return Target(name, built_once("targets", recipe, build) / name)


def _python_with_transformers_5():
    if not version("transformers").startswith("4."):
        return sys.executable
    default_line = cache_folder().with_name("envs") / LINES[0] / "bin/python"
    if not default_line.exists():
        raise RuntimeError("The tiny checkpoints need transformers 5. Run ./dev quick first.")
    return default_line
