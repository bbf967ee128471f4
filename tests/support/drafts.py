"""Tiny Eagle3 drafts for the tiny targets, in the formats that are published."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.eagle3 import Eagle3
from tests.support.targets import COMMON, DEPTH, GQA, MLA, VOCABULARY, WIDTH

DEFAULT_IDS = (2, DEPTH // 2, DEPTH - 3)
# Places in each answer, spaced so that steps differ in how many tokens they accept.
_NOT_LEARNT = (5, 7, 10)

_DRAFT = {**COMMON, "num_hidden_layers": 1, "draft_vocab_size": 192}
_LLAMA = {**_DRAFT, **GQA, "model_type": "llama"}
_MLA = {**_DRAFT, **MLA, "model_type": "kimi_k2", "draft_vocab_size": VOCABULARY}
STYLES = {
    "llama": {**_LLAMA, "architectures": ["LlamaForCausalLMEagle3"]},
    "minimax": {**_LLAMA, "architectures": ["Eagle3MiniMaxM2ForCausalLM"]},
    # The last two are copied from the target. The draft has its own head, and no QK norm.
    "angelslim": {
        **_LLAMA,
        "architectures": ["Eagle3LlamaForCausalLM"],
        "target_model_type": "hunyuan_v1_dense",
        "tie_word_embeddings": True,
        "use_qk_norm": True,
    },
    "mla-v2": {**_MLA, "architectures": ["Eagle3DeepseekV2ForCausalLM"]},
    "mla-v3": {**_MLA, "architectures": ["Eagle3DeepseekV3ForCausalLM"]},
}


@dataclass(frozen=True)
class Draft:
    path: Path
    ids: tuple  # the target's layers that it was fitted to

    def speculative_config(self, tokens=3, **others):
        config = {"method": "eagle3", "model": str(self.path), "num_speculative_tokens": tokens}
        return config | others


def draft(folder, target, style="llama", ids=None, **overrides):
    """Write a draft that guesses many of the target's reference tokens, but not all.

    `ids` go into its config; without them it has none, and expects vLLM's default. `overrides`
    change only the config that is written, so they can describe a draft that does not fit.
    """
    config = dict(STYLES[style])
    if ids is not None:
        config["eagle_aux_hidden_state_layer_ids"] = list(ids)
    ids = tuple(ids or DEFAULT_IDS)
    model = Eagle3(config, random_weights(config, len(ids)), target.embeddings())
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine, threads make these tiny products slow.
    _fit_head(model, target, ids)
    torch.set_num_threads(threads)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | overrides, indent=2))
    save_file(model.weights, folder / "model.safetensors")
    return Draft(folder, ids)


def random_weights(config, state_count):
    """All but the head and the embeddings."""
    width, inner = config["hidden_size"], config["intermediate_size"]
    layer = {
        "hidden_norm": [width],
        "input_layernorm": [width],
        "post_attention_layernorm": [width],
        "mlp.gate_proj": [inner, width],
        "mlp.up_proj": [inner, width],
        "mlp.down_proj": [width, inner],
        **{f"self_attn.{name}": shape for name, shape in _attention_shapes(config).items()},
    }
    shapes = {f"midlayer.{name}": shape for name, shape in layer.items()}
    shapes |= {"fc": [width, state_count * WIDTH], "norm": [width]}
    if config.get("norm_before_fc"):
        shapes["input_norm"] = [state_count * WIDTH]
    if config.get("fc_norm"):
        shapes |= {f"fc_norm.{index}": [WIDTH] for index in range(state_count)}
    seeded = torch.Generator().manual_seed(1)
    weights = {
        f"{name}.weight": torch.normal(float("norm" in name), 0.1, shape, generator=seeded)
        for name, shape in shapes.items()
    }
    if (size := config["draft_vocab_size"]) < VOCABULARY:
        kept = torch.randperm(VOCABULARY, generator=seeded)[:size].sort().values
        weights["d2t"] = kept - torch.arange(size)
        weights["t2d"] = torch.isin(torch.arange(VOCABULARY), kept)
    return weights


def _attention_shapes(config):
    width, heads = config["hidden_size"], config["num_attention_heads"]
    if "kv_lora_rank" not in config:
        query, key = (
            count * config["head_dim"] for count in (heads, config["num_key_value_heads"])
        )
        return {
            "q_proj": [query, 2 * width],
            "k_proj": [key, 2 * width],
            "v_proj": [key, 2 * width],
            "o_proj": [width, query],
        }
    query_rank, rank = config["q_lora_rank"], config["kv_lora_rank"]
    plain, rotary, value = (config[f"{part}_head_dim"] for part in ("qk_nope", "qk_rope", "v"))
    return {
        "q_a_proj": [query_rank, 2 * width],
        "q_a_layernorm": [query_rank],
        "q_b_proj": [heads * (plain + rotary), query_rank],
        "kv_a_proj_with_mqa": [rank + rotary, 2 * width],
        "kv_a_layernorm": [rank],
        "kv_b_proj": [heads * (plain + value), rank],
        "o_proj": [width, heads * value],
    }


def _fit_head(model, target, ids, steps=3):
    """Ridge regression on the reference answers, so that an engine accepts and rejects tokens."""
    outputs, wanted = [], []
    for index, prompt in enumerate(target.prompts):
        tokens, combined = target.tokens(index), model.combine(target.states(index, ids))
        for known in range(len(prompt) + 1, len(tokens)):
            hidden = combined[: known - 1]
            for end in range(known, min(known + steps, len(tokens))):
                hidden = torch.cat([hidden, model.step(tokens[:end], hidden)[-1:]])
                if end - len(prompt) not in _NOT_LEARNT:
                    outputs.append(hidden[-1])
                    wanted.append(model.target_ids() == tokens[end])
    x, y = model.norm("norm", torch.stack(outputs)), torch.stack(wanted).float()
    head = torch.linalg.solve(x.T @ x + torch.eye(WIDTH), x.T @ y).T
    # With noise, so that tokens which it never saw do not tie.
    noise = torch.normal(0.0, 1e-3, head.shape, generator=torch.Generator().manual_seed(2))
    model.weights["lm_head.weight"] = (head + noise).contiguous()
