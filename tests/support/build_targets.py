"""Writes the tiny checkpoints and their references. Needs transformers 5, and uses no vLLM."""

import copy
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.targets import CONFIGS, NEW_TOKENS, PROMPT_LENGTHS, VOCABULARY

# Published checkpoints bring these classes with them. Ours hold only what vLLM asks for.
MINIMAX_CONFIG = """from transformers import PretrainedConfig


class MiniMaxM2Config(PretrainedConfig):
    model_type = "minimax_m2"
"""
KIMI_PROCESSOR = """from transformers import BaseImageProcessor


class TextOnlyProcessor(BaseImageProcessor):
    num_frames_per_chunk = 4

    def media_tokens_calculator(self, media):
        raise NotImplementedError("This checkpoint has no vision weights.")
"""


def build(config, folder):
    torch.manual_seed(0)
    model = _random_model(config.get("text_config", config))
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if config["model_type"] == "kimi_k25":
        _wrap_as_kimi(folder)
    if config["model_type"] == "minimax_m2":
        (folder / "configuration_minimax_m2.py").write_text(MINIMAX_CONFIG)
    _write_tokenizer(folder)

    prompts = [torch.randint(VOCABULARY, (length,)).tolist() for length in PROMPT_LENGTHS]
    answers = [_greedy(model, prompt) for prompt in prompts]
    (folder / "reference.json").write_text(json.dumps({"prompts": prompts, "answers": answers}))
    states = [_states(model, p + a) for p, a in zip(prompts, answers, strict=True)]
    torch.save(states, folder / "states.pt")


def _random_model(config):
    fields = copy.deepcopy(config)
    fields.pop("auto_map", None)
    model_type = fields.pop("model_type").replace("kimi_k2", "deepseek_v3")
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **fields)).eval()
    # Norms and routing biases too: left at one and zero, a mix-up of them would not show.
    for name, weight in model.state_dict().items():
        weight.normal_(mean=1.0 if "norm" in name else 0.0, std=0.1)
    # Otherwise the answers soon repeat one token, which almost any bug would do too.
    model.model.embed_tokens.weight.normal_()
    model.model.norm.weight.normal_()
    return model


def _wrap_as_kimi(folder):
    weights = load_file(folder / "model.safetensors")
    weights = {f"language_model.{key}": value for key, value in weights.items()}
    save_file(weights, folder / "model.safetensors")
    (folder / "processor.py").write_text(KIMI_PROCESSOR)
    settings = {
        "auto_map": {"AutoImageProcessor": "processor.TextOnlyProcessor"},
        "media_proc_cfg": {
            "patch_size": 14,
            "merge_kernel_size": 2,
            "temporal_merge_kernel_size": 4,
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        },
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))


def _greedy(model, prompt):
    tokens = list(prompt)
    for _ in range(NEW_TOKENS):
        best = model(torch.tensor([tokens]), use_cache=False).logits[0, -1].topk(2)
        assert best.values[0] - best.values[1] > 2e-4, "rounding could change this token"
        tokens.append(best.indices[0].item())
    return tokens[len(prompt) :]


def _states(model, tokens):
    """[tokens, boundaries, width]. transformers gives the last one after the final norm."""
    last = []
    with model.model.norm.register_forward_pre_hook(lambda _, args: last.append(args[0])):
        output = model(torch.tensor([tokens]), use_cache=False, output_hidden_states=True)
    return torch.stack([*output.hidden_states[:-1], *last], dim=2)[0]


def _write_tokenizer(folder):
    """Token 7 is the word `t7`."""
    tokenizer = Tokenizer(models.WordLevel({f"t{i}": i for i in range(VOCABULARY)}, "t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": "{% for message in messages %}{{ message.content }} {% endfor %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    for name, config in CONFIGS.items():
        build(config, Path(sys.argv[1], name))
