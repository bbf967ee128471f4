"""An Eagle3 draft in plain torch, with no cache: the reference for what an engine computes."""

import json
import math
from dataclasses import dataclass
from functools import partial

import torch
from safetensors.torch import load_file
from torch.nn.functional import gelu, linear, rms_norm, scaled_dot_product_attention, silu

_ACTIVATIONS = {"silu": silu, "gelu": gelu, "gelu_pytorch_tanh": partial(gelu, approximate="tanh")}


@dataclass
class Eagle3:
    config: dict
    weights: dict
    embeddings: torch.Tensor

    @classmethod
    def load(cls, folder, target):
        config = json.loads((folder / "config.json").read_text())
        weights = load_file(folder / "model.safetensors")
        return cls(config, weights, weights.get("embed_tokens.weight", target.embeddings()))

    def propose(self, tokens, states, count):
        """Logits over the target's vocabulary, [count, vocabulary], for what follows `tokens`.

        `states` are the target's, [tokens - 1, ids, width]: it has not yet read the last token.
        """
        tokens, hidden, rows = list(tokens), self.combine(states), []
        for _ in range(count):
            output = self.step(tokens, hidden)[-1:]
            rows.append(self._logits(output[0]))
            tokens.append(rows[-1].argmax().item())
            hidden = torch.cat([hidden, self.handed_on(output)])
        return torch.stack(rows)

    def speculate(self, tokens, states, prompt_length, count):
        """Decode a known answer greedily. Yield each step's logits, and how many were right."""
        known = prompt_length + 1
        while known < len(tokens):
            logits = self.propose(tokens[:known], states[: known - 1], count)
            guesses = zip(logits.argmax(-1).tolist(), tokens[known:], strict=False)
            accepted = [*(guess == token for guess, token in guesses), False].index(False)
            yield logits, accepted
            known += accepted + 1

    def combine(self, states):
        if "fc.weight" not in self.weights:  # It takes the target's final state alone.
            return states.flatten(1)
        if self.config.get("norm_before_fc"):
            states = self.norm("input_norm", states.flatten(1)).view_as(states)
        if self.config.get("fc_norm"):
            each = [self.norm(f"fc_norm.{i}", state) for i, state in enumerate(states.unbind(1))]
            states = torch.stack(each, dim=1)
        return self._linear("fc", states.flatten(1))

    def handed_on(self, output):
        """The state that the next step starts from."""
        return self.norm("norm", output) if self.config.get("norm_output") else output

    def step(self, tokens, hidden):
        """The layer's output at each position, from the state there and the token after it."""
        embedded = self.norm("midlayer.input_layernorm", self.embeddings[tokens[1:]])
        normed = self.norm("midlayer.hidden_norm", hidden)
        both = torch.cat([embedded, normed], dim=-1)
        hidden = normed if self.config.get("norm_before_residual") else hidden
        attend = self._latent_attention if "kv_lora_rank" in self.config else self._attention
        hidden = hidden + self._linear("midlayer.self_attn.o_proj", attend(both))
        normed = self.norm("midlayer.post_attention_layernorm", hidden)
        gate, up = (self._linear(f"midlayer.mlp.{part}_proj", normed) for part in ("gate", "up"))
        activation = _ACTIVATIONS[self.config.get("hidden_act", "silu")]
        return hidden + self._linear("midlayer.mlp.down_proj", activation(gate) * up)

    def attend(self, query, key, value, scale):
        return _causal(query, key, value, scale)

    def positions(self, count):
        return torch.arange(count)

    def norm(self, name, x):
        weight = self.weights[f"{name}.weight"]
        return rms_norm(x, weight.shape, weight, self.config["rms_norm_eps"])

    def target_ids(self):
        """The target's id for each row of the head."""
        return torch.arange(self.config["draft_vocab_size"]) + self.weights.get("d2t", 0)

    def _logits(self, output):
        logits = torch.full([self.config["vocab_size"]], -torch.inf)
        logits[self.target_ids()] = self._linear("lm_head", self.norm("norm", output))
        return logits

    def _linear(self, name, x):
        return linear(x, self.weights[f"{name}.weight"])

    def _attention(self, x):
        size = self.config["head_dim"]
        query, key, value = (
            self._linear(f"midlayer.self_attn.{part}_proj", x).unflatten(1, (-1, size))
            for part in "qkv"
        )
        if "midlayer.self_attn.q_norm.weight" in self.weights:
            query = self.norm("midlayer.self_attn.q_norm", query)
            key = self.norm("midlayer.self_attn.k_norm", key)
        query, key = (self._rotate(*each.chunk(2, dim=-1)) for each in (query, key))
        yarn = self.config.get("rope_scaling")
        sharpening = (1 + 0.1 * math.log(yarn["factor"])) ** 2 if yarn else 1
        return self.attend(query, key, value, sharpening * size**-0.5)

    def _latent_attention(self, x):
        config, name = self.config, "midlayer.self_attn.{}".format
        heads, plain = config["num_attention_heads"], config["qk_nope_head_dim"]
        query = self.norm(name("q_a_layernorm"), self._linear(name("q_a_proj"), x))
        query = self._linear(name("q_b_proj"), query).unflatten(1, (heads, -1))
        latent, shared = self._linear(name("kv_a_proj_with_mqa"), x).tensor_split(
            [config["kv_lora_rank"]], dim=-1
        )
        expanded = self._linear(name("kv_b_proj"), self.norm(name("kv_a_layernorm"), latent))
        key, value = expanded.unflatten(1, (heads, -1)).tensor_split([plain], dim=-1)
        query, key = (
            torch.cat([fixed, self._rotate(turning[..., 0::2], turning[..., 1::2])], dim=-1)
            for fixed, turning in (
                query.tensor_split([plain], dim=-1),
                (key, shared[:, None].expand(-1, heads, -1)),
            )
        )
        sharpening = 1
        if yarn := config["rope_scaling"]:
            sharpening = (1 + 0.1 * yarn["mscale_all_dim"] * math.log(yarn["factor"])) ** 2
        return self.attend(query, key, value, sharpening * query.shape[-1] ** -0.5)

    def _rotate(self, real, imaginary):
        angles = self.positions(len(real))[:, None, None] * self._frequencies(real.shape[-1])
        turned = torch.complex(real, imaginary) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], dim=-1)

    def _frequencies(self, pairs):
        theta = self.config["rope_theta"]
        frequencies = theta ** -(torch.arange(pairs) / pairs)
        if not (yarn := self.config.get("rope_scaling")):
            return frequencies

        def pair_that_makes(turns):
            length = yarn["original_max_position_embeddings"]
            return pairs * math.log(length / (turns * 2 * math.pi), theta)

        low = max(0, math.floor(pair_that_makes(yarn["beta_fast"])))
        high = math.ceil(pair_that_makes(yarn["beta_slow"]))
        stretched = ((torch.arange(pairs) - low) / (high - low)).clamp(0, 1)
        return frequencies.lerp(frequencies / yarn["factor"], stretched)


def _causal(query, key, value, scale):
    by_head = (each.transpose(0, 1) for each in (query, key, value))
    output = scaled_dot_product_attention(*by_head, is_causal=True, scale=scale, enable_gqa=True)
    return output.transpose(0, 1).flatten(1)
