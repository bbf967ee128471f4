"""A random Llama of ten tokens, with random drafts.

With so few tokens the text repeats and any draft is often right, whatever the sampling parameters.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.runtime.lookup.reference import copied
from tests.support import drafts, engines
from tests.support.line import LINE
from tests.support.targets import CONFIGS, WIDTH

WORDS = [*(f"t{token}" for token in range(8)), "<s>", "</s>"]
SIZE, LENGTH = len(WORDS), 3
# Greedy answers: 0 7 7 4 2 5 7 4 2 5 7 4 2 5 7 7, and 3 8 3 0 3 0 9 3 6 0 3 6 3 6 0 3.
PROMPTS = [[5, 4, 4, 5, 5, 2, 7, 3, 5, 7, 7, 6], [1, 1, 7, 3, 6, 2, 2, 4, 3, 7, 1, 6]]
LOOKUP = {"VLLM_ACCEL_DRAFT_LOOKUP": "on"}
RUNNERS = {"V2": {}}
"""The variables that choose each model runner of this line."""
if LINE < "0.35":
    RUNNERS = {f"V{v2 + 1}": {"VLLM_USE_V2_MODEL_RUNNER": str(v2)} for v2 in (0, 1)}

_TARGET = CONFIGS["llama"] | {"vocab_size": SIZE, "num_hidden_layers": 3, "eos_token_id": SIZE - 1}


@dataclass(frozen=True)
class Models:
    folder: Path

    @property
    def path(self):
        return self.folder / "target"

    @property
    def engine_args(self):
        return {"max_num_seqs": 16, "max_num_batched_tokens": 512, "skip_tokenizer_init": False}

    def eagle3(self, **settings):
        """Write a draft, and return the speculative config."""
        config = drafts.STYLES["llama"] | {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
        weights = drafts.random_weights(config | {"draft_vocab_size": 1 << 20}, 3)
        seeded = torch.Generator().manual_seed(2)
        weights["lm_head.weight"] = torch.randn(SIZE, WIDTH, generator=seeded)
        config |= {"vocab_size": SIZE, "draft_vocab_size": SIZE}
        folder = _save(self.folder / "eagle3", config, weights)
        return _speculative("eagle3", folder) | settings

    def dflash2(self, candidates):
        own = {"target_layer_ids": [0, 1], "mask_token_id": 8, "selector_top_k": candidates}
        own |= {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 16}
        config = _TARGET | {"architectures": ["DFlash2DraftModel"], "model_type": "qwen3"}
        config |= {"num_hidden_layers": 1, "block_size": LENGTH + 1, "dflash_config": own}
        dummy = {"draft_load_config": {"load_format": "dummy"}}
        return _speculative("dflash", _save(self.folder / "dflash2", config)) | dummy

    @cached_property
    def _reference(self):
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(self.path).requires_grad_(False)

    def logits(self, prompt, answer):
        """What transformers computes before each token of the answer."""
        return self._reference(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]

    def departure(self, texts, shape=lambda logits: logits):
        """Return by how many standard deviations sampled texts depart from the target.

        `shape` applies the sampling parameters to logits. Every token is a sample. The statistics
        are its log probability, and whether lookup would have proposed it.
        """
        chances, tokens, copies = [], [], []
        for prompt, answer in texts:
            chances.append(shape(self.logits(prompt, answer)).double().softmax(1))
            tokens += answer
            copies += [copied(prompt + answer[:end], 1) or [SIZE] for end in range(len(answer))]
        chances, tokens = torch.cat(chances), torch.tensor(tokens)[:, None]
        if not chances.gather(1, tokens).all():
            return torch.inf
        departures = []
        for values in (
            chances.log().nan_to_num(neginf=0),
            torch.tensor(copies) == torch.arange(SIZE),
        ):
            centred = values.double() - (chances * values).sum(1, keepdim=True)
            departures.append(centred.gather(1, tokens).sum() / (chances * centred**2).sum().sqrt())
        return max(abs(departure.item()) for departure in departures)


def build(folder):
    inner, query, key = 96, 4 * 32, 2 * 32
    layer = {"mlp.gate_proj": [inner, WIDTH], "mlp.up_proj": [inner, WIDTH]}
    layer |= {"mlp.down_proj": [WIDTH, inner], "self_attn.o_proj": [WIDTH, query]}
    layer |= {"self_attn.q_proj": [query, WIDTH], "input_layernorm": [WIDTH]}
    layer |= {"self_attn.k_proj": [key, WIDTH], "self_attn.v_proj": [key, WIDTH]}
    layer |= {"post_attention_layernorm": [WIDTH]}
    shapes = {f"model.layers.{n}.{name}": shape for n in range(3) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": [SIZE, WIDTH], "model.norm": [WIDTH], "lm_head": [SIZE, WIDTH]}
    seeded = torch.Generator().manual_seed(0)
    weights = {
        f"{name}.weight": torch.normal(float("norm" in name), 0.15, shape, generator=seeded)
        for name, shape in shapes.items()
    }
    target = _save(folder / "target", _TARGET, weights)
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(WORDS[-2:])
    tokenizer.save(str(target / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": WORDS[-1]}
    (target / "tokenizer_config.json").write_text(json.dumps(settings))
    return Models(folder)


def start(models, speculative_config=None, **engine_args):
    if LINE == "0.18":  # Its sampling pins memory without asking the platform, which takes a card.
        tensor = torch.tensor
        torch.tensor = lambda *args, pin_memory=False, **kwargs: tensor(*args, **kwargs)
    return engines.start(models, speculative_config, disable_log_stats=False, **engine_args)


def generate(llm, count, prompts=PROMPTS, first_seed=0, **parameters):
    """Return `count` pairs of a prompt and its answer, which is seeded unless told not to be."""
    from vllm import SamplingParams

    parameters = {"max_tokens": 24, "ignore_eos": True} | parameters
    seeded = [SamplingParams(**{"seed": first_seed + n} | parameters) for n in range(count)]
    requests = [{"prompt_token_ids": prompts[n % len(prompts)]} for n in range(count)]
    outputs = llm.generate(requests, seeded, use_tqdm=False)
    return [(output.prompt_token_ids, list(output.outputs[0].token_ids)) for output in outputs]


def accepted_tokens():
    """Return lookup's counters of accepted tokens in this process, by source."""
    from prometheus_client import REGISTRY

    samples = (sample for family in REGISTRY.collect() for sample in family.samples)
    name = "vllm:accel_accepted_tokens_total"
    return {sample.labels["source"]: sample.value for sample in samples if sample.name == name}


def _speculative(method, folder):
    return {"method": method, "model": str(folder), "num_speculative_tokens": LENGTH}


def _save(folder, config, weights=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if weights:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
