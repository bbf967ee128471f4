"""One tiny draft for each way in which drafts are published, with that trainer's habits.

Each is a plain-torch model first, and is then saved. The reference never reads what was saved.
"""

import json
from dataclasses import dataclass, replace

import torch
from safetensors.torch import load_file, save_file

from tests.support.drafts import DEFAULT_IDS, STYLES, random_weights
from tests.support.eagle3 import Eagle3
from tests.support.targets import DEPTH, VOCABULARY, WIDTH, tiny

IDS = "eagle_aux_hidden_state_layer_ids"
LLAMA = STYLES["llama"]
EAGLE_3_1 = {"fc_norm": True, "norm_output": True}
MODELOPT = {"use_last_layernorm": True, "next_layer_regular": True, "parallel_draft_step": 1}
APPLE_DOUBLE = b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X".ljust(4096, b"\x00")
SHORT_YARN = {
    "max_position_embeddings": 16,
    "rope_scaling": {
        "type": "yarn",
        "factor": 2.0,
        "original_max_position_embeddings": 8,
        "beta_fast": 1.0,
        "beta_slow": 0.05,
    },
}


@dataclass
class Published:
    dialect: str
    model: Eagle3
    ids: tuple
    """The inputs that it was made for. None of them, if it takes the final state."""
    target: str = "llama"

    def reference(self):
        """With the target's head and embeddings, where it has none of its own."""
        targets = load_file(tiny(self.target).path / "model.safetensors")
        weights = {"lm_head.weight": targets.get("lm_head.weight")} | self.model.weights
        embeddings = weights.get("embed_tokens.weight", targets["model.embed_tokens.weight"])
        return replace(self.model, weights=weights, embeddings=embeddings)

    def states(self, prompt):
        target = tiny(self.target)
        if self.ids:
            return target.states(prompt, self.ids)
        weight = load_file(target.path / "model.safetensors")["model.norm.weight"]
        return torch.rms_norm(target.states(prompt, [DEPTH]), [WIDTH], weight, 1e-5)


def eagle(folder):
    """A pickle. Its config has the target's depth, and it has a map though nothing is pruned."""
    model = _model(LLAMA | {"draft_vocab_size": VOCABULARY})
    whole = {"d2t": torch.zeros(VOCABULARY).long(), "t2d": torch.ones(VOCABULARY).bool()}
    torch.save(model.weights | whole, folder / "pytorch_model.bin")
    write(folder, model.config | {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 40})
    return Published("EAGLE", model, DEFAULT_IDS)


def specforge(folder):
    """In shards, saved by transformers 5, and then edited on Windows."""
    model = _model(LLAMA)
    files = {name: f"model-{len(name) % 2}.safetensors" for name in model.weights}
    for file in set(files.values()):
        save_file({n: t for n, t in model.weights.items() if files[n] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config = _without(model.config, "rope_theta") | {
        "rope_parameters": {"rope_type": "default", "rope_theta": LLAMA["rope_theta"]},
        "eagle_config": {IDS: ["2", "3", "6"], "use_aux_hidden_state": "true"},
        "hidden_size": str(WIDTH),
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2), "utf-8-sig", newline="\r\n")
    return Published("SpecForge", model, (2, 3, 6))


def speculators(folder, qk_norms=False):
    """Eagle 3.1 with four states, and narrower than its target."""
    ids, flags = (1, 3, 6, 8), EAGLE_3_1 | {"norm_before_residual": True, "norm_before_fc": True}
    layer = _without(LLAMA, "architectures", "draft_vocab_size") | {"hidden_size": 32}
    own = {"embed_tokens.weight": _random(VOCABULARY, 32)}
    if qk_norms:
        layer["model_type"] = "qwen3"
        own |= {f"midlayer.self_attn.{part}_norm.weight": 1 + _random(32) for part in "qk"}
    model = _model(LLAMA | layer | flags, len(ids), own)
    config = {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"name_or_path": "some/target", "architectures": []},
        },
        "transformer_layer_config": layer,
        "draft_vocab_size": LLAMA["draft_vocab_size"],
        "target_hidden_size": None,
        IDS: ids,
    }
    write(folder, config | flags, _numbered(model.weights))
    return Published("speculators", model, ids)


def speculators_qwen3(folder):
    return speculators(folder, qk_norms=True)


def angelslim(folder):
    """Its config claims a tied head, QK norms and another head size."""
    model = _model(STYLES["angelslim"])
    write(folder, model.config | {"head_dim": 16}, model.weights)
    return Published("AngelSlim", model, DEFAULT_IDS, "hunyuan-dense")


def modelopt(folder):
    """Its ids mean outputs, a flag is nested, the head is the target's, and it has Medusa heads."""
    model = _model(LLAMA | {"draft_vocab_size": VOCABULARY, "norm_before_fc": True})
    del model.weights["lm_head.weight"]
    nested = MODELOPT | {IDS: [1, 2, 6], "norm_before_fc": True}
    config = _without(model.config, "norm_before_fc") | {"eagle_config": nested}
    medusa = {"parallel_draft_heads.0.medusa_layers.0.linear.weight": _random(WIDTH, WIDTH)}
    write(folder, config, _numbered(model.weights) | medusa)
    return Published("ModelOpt", model, (2, 3, 7))


def modelopt_final_state(folder):
    model = _model(LLAMA)
    del model.weights["fc.weight"]
    nested = MODELOPT | {IDS: [], "use_aux_hidden_state": False}
    write(folder, model.config | {"eagle_config": nested}, _numbered(model.weights))
    return Published("ModelOpt", model, ())


def torchspec(folder):
    """MLA with plain RoPE and two states, under the model type that vLLM takes for an MTP head."""
    model = _model(STYLES["mla-v2"] | EAGLE_3_1 | {"rope_scaling": None}, state_count=2)
    changes = {"model_type": "deepseek_v3", "eagle_config": {IDS: [3, DEPTH]}}
    write(folder, model.config | changes, _numbered(model.weights))
    return Published("TorchSpec", model, (3, DEPTH), "deepseek-v3")


def nemo(folder):
    """Under `model.`, with Gemma's activation, and too short for the prompt."""
    short = {"hidden_act": "gelu_pytorch_tanh", "max_position_embeddings": 8}
    model = _model(LLAMA | short, own={"embed_tokens.weight": _random(VOCABULARY, WIDTH)})
    outside = ("lm_head.weight", "d2t", "t2d")
    weights = {n if n in outside else f"model.{n}": t for n, t in _numbered(model.weights).items()}
    write(folder, model.config | {"architectures": ["LlamaEagle3DraftModel"]}, weights)
    (folder / "._model.safetensors").write_bytes(APPLE_DOUBLE)
    return Published("NeMo", model, DEFAULT_IDS)


def specforge_odd_heads(folder):
    """Its heads do not divide its width, its YaRN is too short, and its head lacks the padding."""
    model = _model(LLAMA | SHORT_YARN | {"num_attention_heads": 6, "draft_vocab_size": 250})
    del model.weights["d2t"], model.weights["t2d"]
    write(folder, model.config, model.weights)
    return Published("SpecForge", model, DEFAULT_IDS)


def torchspec_short(folder):
    """MLA with GELU, whose YaRN ends before the prompt does."""
    config = STYLES["mla-v2"] | {"hidden_act": "gelu", "max_position_embeddings": 16}
    model = _model(config | {"rope_scaling": config["rope_scaling"] | SHORT_YARN["rope_scaling"]})
    write(folder, model.config, _numbered(model.weights))
    return Published("TorchSpec", model, DEFAULT_IDS, "deepseek-v3")


# The one with a MoE target is first: only a process's first engine makes vLLM's group of experts.
ALL = (
    *(torchspec, eagle, specforge, speculators, speculators_qwen3),
    *(angelslim, modelopt, modelopt_final_state),
    *(nemo, specforge_odd_heads, torchspec_short),
)


def plain(folder, config=None, tensors=None, state_count=3):
    """SpecForge's usual draft, with those entries changed. None removes a tensor."""
    weights = _weights(LLAMA, state_count) | (tensors or {})
    kept = {name: tensor for name, tensor in weights.items() if tensor is not None}
    return write(folder, LLAMA | (config or {}), kept)


def eagle_1(folder, config=None):
    """Its fc reads the embedding beside one state, and its layer is a plain one."""
    weights = _numbered(random_weights(LLAMA | {"draft_vocab_size": VOCABULARY}, 2))
    names = (f"layers.0.self_attn.{part}_proj.weight" for part in "qkv")
    narrowed = {name: weights[name][:, :WIDTH].clone() for name in names}
    kept = _without(weights | narrowed, "layers.0.hidden_norm.weight", "norm.weight")
    plain_llama = _without(LLAMA, "draft_vocab_size") | {"architectures": ["LlamaForCausalLM"]}
    return write(folder, plain_llama | (config or {}), kept)


def write(folder, config, weights=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if weights:
        save_file(weights, folder / "model.safetensors")
    return str(folder)


def _model(config, state_count=3, own=None):
    return Eagle3(config, _weights(config, state_count) | (own or {}), embeddings=None)


def _weights(config, state_count):
    head = _random(config["draft_vocab_size"], config["hidden_size"])
    return random_weights(config, state_count) | {"lm_head.weight": head}


def _random(*shape):
    return torch.normal(0.0, 0.1, shape, generator=torch.Generator().manual_seed(3))


def _numbered(weights):
    return {name.replace("midlayer", "layers.0"): tensor for name, tensor in weights.items()}


def _without(mapping, *keys):
    return {key: value for key, value in mapping.items() if key not in keys}
