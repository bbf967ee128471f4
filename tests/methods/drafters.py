"""Each method's draft in plain torch or transformers' layers, and its published file format."""

import copy
import json
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, silu
from transformers import AutoConfig, AutoModelForCausalLM

from tests.methods.pairs import LENGTH
from tests.support import drafts
from tests.support.eagle3 import Eagle3
from tests.support.targets import COMMON, GQA, VOCABULARY, WIDTH

EPS, MASK = COMMON["rms_norm_eps"], VOCABULARY - 1


def random_model(config, sureness=1):
    fields = copy.deepcopy(config)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(fields.pop("model_type"), **fields)
    ).eval()
    for name, weight in model.state_dict().items():
        weight.normal_(
            mean=float("norm" in name or ("ln_" in name and "bias" not in name)), std=0.1
        )
    if config["model_type"] != "gpt2":  # Its head is its embeddings, and would repeat its input.
        model.get_input_embeddings().weight.data.normal_()
    body = model.base_model
    # So that it is as sure of its tokens as a trained model, which cross-entropy needs.
    (getattr(body, "norm", None) or body.ln_f).weight.data.normal_(std=sureness)
    return model


def weights_of(model):
    """By the names that published checkpoints have."""
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return load_file(f"{folder}/model.safetensors")


def save(folder, config, weights):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file({k: v.detach().clone() for k, v in weights.items()}, folder / "model.safetensors")


def norm(width=WIDTH):
    made = nn.RMSNorm(width, EPS)
    made.weight.data.normal_(1, 0.1)
    return made


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class OnTheFinalState(nn.Module):
    """MTP and EAGLE: one layer over each token's embedding and the state that gave that token."""

    variants = ("normed",)

    def __init__(self, target, config, **layer):
        super().__init__()
        self.config, self.embed, self.head = config, target.model.embed_tokens, target.lm_head
        self.block = random_model(config | {"num_hidden_layers": 1} | layer)
        self.enorm, self.hnorm, self.fc = norm(), norm(), linear(2 * WIDTH, WIDTH)

    def embedded(self, tokens):
        return self.embed(tokens)

    def step(self, tokens, hidden):
        """The states after and before the final norm."""
        joined = torch.cat([self.enorm(self.embedded(tokens[1:])), self.hnorm(hidden)], dim=-1)
        raw, body = [], self.block.model
        with body.norm.register_forward_pre_hook(lambda _, args: raw.append(args[0])):
            normed = body(inputs_embeds=self.fc(joined)[None], use_cache=False).last_hidden_state
        return {"normed": normed[0], "raw": raw[0][0]}

    def loss(self, text):
        """For two steps, the second on the first's own states."""
        first = self.step(text.tokens[:-1], text.final[:-2])["normed"]
        second = self.step(text.tokens[:-1], torch.cat([text.final[:1], first[:-1]]))["normed"]
        guesses = sum(cross_entropy(self.head(each), text.labels[2:]) for each in (first, second))
        return guesses + mse_loss(first, text.final[1:-1])

    def propose(self, text, known, count, variant):
        tokens, hidden, logits = text.tokens[:known], text.final[: known - 1], []
        for _ in range(count):
            states = self.step(tokens, hidden)
            logits.append(self.head(states["normed"][-1]))
            tokens = torch.cat([tokens, logits[-1].argmax()[None]])
            hidden = torch.cat([hidden, states[variant][-1:]])
        return torch.stack(logits)

    def layer(self, prefix):
        weights = weights_of(self.block).items()
        return {k.replace("model.layers.0.", prefix): v for k, v in weights if ".layers." in k}

    def add_to_target(self, folder, weights):
        own = load_file(folder / "target/model.safetensors")
        save(folder / "target", self.config, own | weights)


class DeepSeekHead(OnTheFinalState):
    variants = ("normed", "raw")  # Releases differ in the state that they give the next step.

    def embedded(self, tokens):
        return self.embed(tokens) * (torch.arange(len(tokens)) > 0)[:, None]

    def save(self, folder):
        prefix = f"model.layers.{self.config['num_hidden_layers']}."
        own = {"enorm": self.enorm, "hnorm": self.hnorm, "eh_proj": self.fc}
        own |= {"shared_head.norm": self.block.model.norm, "shared_head.head": self.head}
        own |= {"embed_tokens": self.embed}
        around = {f"{prefix}{name}.weight": each.weight for name, each in own.items()}
        self.add_to_target(folder, self.layer(prefix) | around)


class QwenHead(OnTheFinalState):
    def save(self, folder):
        # This family's norms multiply by one more than their weights.
        around = {
            "mtp.pre_fc_norm_embedding.weight": self.enorm.weight - 1,
            "mtp.pre_fc_norm_hidden.weight": self.hnorm.weight - 1,
            "mtp.fc.weight": self.fc.weight,
            "mtp.norm.weight": self.block.model.norm.weight,
        }
        self.add_to_target(folder, self.layer("mtp.layers.0.") | around)


class Eagle(OnTheFinalState):
    def __init__(self, target, config):
        super().__init__(target, config)
        body = self.block.model
        self.enorm = self.hnorm = nn.Identity()
        body.layers[0].input_layernorm, body.norm = nn.Identity(), nn.Identity()

    def save(self, folder):
        weights = self.layer("layers.0.") | {"fc.weight": self.fc.weight}
        save(folder / "draft", self.config | {"num_hidden_layers": 1}, weights)


class DraftModel(nn.Module):
    variants = ("normed",)

    def __init__(self, config):
        super().__init__()
        self.config = config | {"num_hidden_layers": 2}
        self.model = random_model(self.config)

    def loss(self, text):
        return self.model(text.tokens[None], labels=text.labels[None], use_cache=False).loss

    def propose(self, text, known, count, _):
        tokens, logits = text.tokens[:known], []
        for _ in range(count):
            logits.append(self.model(tokens[None], use_cache=False).logits[0, -1])
            tokens = torch.cat([tokens, logits[-1].argmax()[None]])
        return torch.stack(logits)

    def save(self, folder):
        save(folder / "draft", self.config, weights_of(self.model))


class ParallelEagle3(nn.Module):
    """P-EAGLE: one pass, in which a mask token and a learnt state stand for each later step's."""

    variants = ("normed",)

    def __init__(self, target, _):
        super().__init__()
        self.config = drafts.STYLES["llama"] | {"draft_vocab_size": VOCABULARY, "pard_token": MASK}
        weights = drafts.random_weights(self.config, 3)
        weights["lm_head.weight"] = torch.randn(VOCABULARY, WIDTH) / 10
        weights["mask_hidden"] = torch.randn(1, 3 * WIDTH)
        self.own = nn.ParameterList(weights.values())
        weights = dict(zip(weights, self.own, strict=True))
        self.model = Eagle3(self.config, weights, target.model.embed_tokens.weight)

    def loss(self, text):
        places = range(text.start + 1, len(text.tokens))
        logits = [self.propose(text, n, LENGTH, None)[: len(text.tokens) - n] for n in places]
        labels = [text.labels[n : n + LENGTH] for n in places]
        return cross_entropy(torch.cat(logits), torch.cat(labels))

    def propose(self, text, known, count, _):
        model, states = self.model, text.states[list(drafts.DEFAULT_IDS), : known - 1]
        masks = model.weights["mask_hidden"].view(1, 3, WIDTH).expand(count - 1, -1, -1)
        hidden = model.combine(torch.cat([states.transpose(0, 1), masks]))
        output = model.step(text.tokens[:known].tolist() + [MASK] * (count - 1), hidden)[-count:]
        return model.norm("norm", output) @ model.weights["lm_head.weight"].T

    def save(self, folder):
        save(folder / "draft", self.config, self.model.weights)


class BlockLayer(nn.Module):
    """Qwen3's, with keys and values from the target's states before those of the block."""

    def __init__(self, window):
        super().__init__()
        size, inner, self.window = GQA["head_dim"], COMMON["intermediate_size"], window
        queries, keys = COMMON["num_attention_heads"] * size, GQA["num_key_value_heads"] * size
        self.input_layernorm, self.post_attention_layernorm = norm(), norm()
        self.self_attn = nn.ModuleDict(
            {"q_proj": linear(WIDTH, queries), "o_proj": linear(queries, WIDTH)}
            | {f"{part}_proj": linear(WIDTH, keys) for part in "kv"}
            | {f"{part}_norm": norm(size) for part in "qk"}
        )
        widening = {f"{part}_proj": linear(WIDTH, inner) for part in ("gate", "up")}
        self.mlp = nn.ModuleDict(widening | {"down_proj": linear(inner, WIDTH)})

    def forward(self, x, context, positions, blocks):
        """`blocks` has each row's anchor, as a position. A windowed layer is causal."""
        parts, size, normed = self.self_attn, GQA["head_dim"], self.input_layernorm(x)
        sources = torch.cat([context, normed])
        everywhere = torch.cat([torch.arange(len(context)), positions])
        query = _rotated(parts.q_norm(parts.q_proj(normed).unflatten(1, (-1, size))), positions)
        key = _rotated(parts.k_norm(parts.k_proj(sources).unflatten(1, (-1, size))), everywhere)
        value = parts.v_proj(sources).unflatten(1, (-1, size))
        before = torch.arange(len(context)) < blocks[:, None]
        seen = torch.cat([before, blocks == blocks[:, None]], dim=1)
        if self.window:
            distance = positions[:, None] - everywhere
            seen &= (distance >= 0) & (distance < self.window)
        attended = nn.functional.scaled_dot_product_attention(
            *(each.transpose(0, 1) for each in (query, key, value)), seen, enable_gqa=True
        )
        x = x + parts.o_proj(attended.transpose(0, 1).flatten(1))
        normed = self.post_attention_layernorm(x)
        return x + self.mlp.down_proj(silu(self.mlp.gate_proj(normed)) * self.mlp.up_proj(normed))


def _rotated(x, positions):
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * COMMON["rope_theta"] ** (-torch.arange(half) / half)
    low, high = x.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


class BlockDraft(nn.Module):
    """With `rank` it is DSpark: anchor-first, and each token biases the logits of the next."""

    variants = ("normed",)

    def __init__(self, target, ids, config, windows=(0, 0), rank=0):
        super().__init__()
        self.borrowed = target.get_input_embeddings(), target.lm_head
        self.ids, self.config, self.anchor_first = ids, config, bool(rank)
        self.fc, self.hidden_norm, self.norm = linear(len(ids) * WIDTH, WIDTH), norm(), norm()
        self.layers = nn.ModuleList(map(BlockLayer, windows))
        if rank:
            markov = nn.Embedding(VOCABULARY, rank), linear(rank, VOCABULARY)
            self.markov_head = nn.ModuleDict(zip(("markov_w1", "markov_w2"), markov, strict=True))

    def logits(self, text, anchors, count):
        """[anchors, count, vocabulary], before any bias."""
        (embed, head), size = self.borrowed, count + (not self.anchor_first)
        tokens = torch.full((len(anchors), size), MASK)
        tokens[:, 0] = text.tokens[anchors]
        context = self.hidden_norm(self.fc(torch.cat(list(text.states[self.ids]), dim=-1)))
        positions = (anchors[:, None] + torch.arange(size)).flatten()
        x = embed(tokens.flatten())
        for layer in self.layers:
            x = layer(x, context, positions, anchors.repeat_interleave(size))
        return head(self.norm(x)).unflatten(0, (-1, size))[:, -count:]

    def bias(self, previous):
        markov = getattr(self, "markov_head", None)
        return markov.markov_w2(markov.markov_w1(previous)) if markov else 0

    def loss(self, text):
        anchors = torch.arange(text.start, len(text.tokens) - 1)
        places = (anchors[:, None] + torch.arange(LENGTH)).clamp(max=len(text.tokens) - 2)
        logits = self.logits(text, anchors, LENGTH) + self.bias(text.tokens[places])
        return cross_entropy(logits.flatten(0, 1), text.labels[places + 1].flatten())

    def propose(self, text, known, count, _):
        previous, logits = text.tokens[known - 1], []
        for row in self.logits(text, torch.tensor([known - 1]), count)[0]:
            logits.append(row + self.bias(previous))
            previous = logits[-1].argmax()
        return torch.stack(logits)

    def save(self, folder):
        save(folder / "draft", self.config, self.state_dict())


class DistilledBlockDraft(BlockDraft):
    """Learns the target's whole distribution, so that no other layers can score better."""

    def loss(self, text):
        anchors = torch.arange(text.start, len(text.tokens) - 1)
        wanted = self.borrowed[1](text.final[anchors]).softmax(-1)
        return cross_entropy(self.logits(text, anchors, LENGTH)[:, 0], wanted)


_BLOCK_LAYERS = {**COMMON, **GQA, "model_type": "qwen3", "num_hidden_layers": 2}


def deepseek_mtp(target, config):
    return DeepSeekHead(target, config, first_k_dense_replace=0)


def qwen_mtp(target, config):
    return QwenHead(target, config, layer_types=["full_attention"])


eagle, parallel_eagle3 = Eagle, ParallelEagle3


def draft_model(_, config):
    return DraftModel(config)


def dflash(target, _, kind=BlockDraft):
    """As z-lab saves it. Its ids name outputs, here out of order and with the last layer's."""
    own = {"target_layer_ids": [5, 1, 7], "mask_token_id": MASK}
    config = {"architectures": ["DFlashDraftModel"], "block_size": LENGTH + 1, "dflash_config": own}
    return kind(target, [6, 2, 8], _BLOCK_LAYERS | config)


def distilled_dflash(target, config):
    return dflash(target, config, DistilledBlockDraft)


def windowed_dflash(target, _):
    """As speculators saves it. Its ids name inputs, and only its windowed layer is causal."""
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
    proposal = {"proposal_type": "greedy", "speculative_tokens": LENGTH}
    config = {
        "architectures": ["DFlashDraftModel"],
        "speculators_model_type": "dflash",
        "speculators_config": {
            "algorithm": "dflash",
            "proposal_methods": [proposal],
            "default_proposal_method": "greedy",
            "verifier": {"name_or_path": "tiny", "architectures": ["LlamaForCausalLM"]},
        },
        "transformer_layer_config": _BLOCK_LAYERS | layers | {"use_sliding_window": True},
        "aux_hidden_state_layer_ids": [2, 5],
        "draft_vocab_size": VOCABULARY,
        "block_size": LENGTH + 1,
        "mask_token_id": MASK,
        "sliding_window_non_causal": False,
    }
    return BlockDraft(target, [2, 5], config, windows=(8, 0))


def dspark(target, _):
    """As SpecForge saves it, with the Markov head's settings nested. -1 names the embeddings."""
    own = {"target_layer_ids": [-1, 3], "mask_token_id": MASK, "markov_rank": 8}
    config = {"architectures": ["DSparkDraftModel"], "block_size": LENGTH, "dflash_config": own}
    return BlockDraft(target, [0, 4], _BLOCK_LAYERS | config, rank=8)
