"""Tiny targets and drafts in shapes that AMD's kernels take, with what transformers answers.

Those kernels compute in 16 bits or fewer, so each prompt is one whose tokens win by a wide margin.
"""

import copy
import inspect
import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

from tests.support import drafts, targets
from tests.support.cache import built_once
from tests.support.targets import COMMON, MLA, VOCABULARY, Target

DEPTH, AUX_IDS = 4, (1, 2, 3)
# The first is verified while the second is prefilled in chunks, and crosses the end of a block.
PROMPT_LENGTHS, NEW_TOKENS = (11, 21), 9

_HEADS = {"num_key_value_heads": 2, "head_dim": 64}
_LATENT = MLA | {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
_SHALLOW = COMMON | {"num_hidden_layers": DEPTH}
# In float16 vLLM divides DeepSeek's residual stream, and so the draft's input, by this factor.
_UNSCALED = {"first_k_dense_replace": DEPTH, "routed_scaling_factor": 1.0}
_LLAMA = _SHALLOW | _HEADS | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
_WINDOWED = _LLAMA | {"layer_types": ["full_attention"] + ["sliding_attention"] * 3}
TARGETS = {
    "dense": _LLAMA,
    # With a draft, vLLM makes three groups, and the draft shares a windowed layer's tensor.
    "windows": _WINDOWED | {"sliding_window": 48},
    # The only one whose texts outgrow the window.
    "short windows": _WINDOWED | {"sliding_window": 8},
    "mla": targets.CONFIGS["deepseek-v3"] | _SHALLOW | _LATENT | _UNSCALED,
    "hybrid": _SHALLOW
    | _HEADS
    | {
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        "auto_map": {"AutoConfig": "configuration.NemotronHConfig"},
        "hybrid_override_pattern": "M*-*",
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "n_groups": 1,
        "ssm_state_size": 16,
        "chunk_size": 16,
    },
    # Its sparse layer and that layer's indexer bring backends of their own.
    "minimax-m3": _SHALLOW
    | {
        "architectures": ["MiniMaxM3SparseForCausalLM"],
        "model_type": "minimax_m3_vl_text",
        "num_key_value_heads": 1,
        "head_dim": 128,
        "partial_rotary_factor": 0.5,
        "index_n_heads": 1,
        "dense_intermediate_size": 96,
        "mlp_layer_types": ["dense"] * DEPTH,
        "layer_types": ["full_attention"] * 3 + ["minimax_m3_sparse"],
    },
}
_ONE_WINDOW = {"layer_types": ["sliding_attention"]}
DRAFTS = {
    "dense": ("llama", _HEADS),
    "narrow": ("llama", _HEADS | {"num_key_value_heads": 1}),
    "wide": ("llama", {"num_key_value_heads": 1, "head_dim": 128}),
    "mla": ("mla-v2", _LATENT),
    "windowed": ("llama", _HEADS | _ONE_WINDOW | {"sliding_window": 48}),
    "narrow, short window": (
        "llama",
        _HEADS | _ONE_WINDOW | {"num_key_value_heads": 1, "sliding_window": 8},
    ),
}


class _Target(Target):
    @property
    def engine_args(self):
        return {"trust_remote_code": self.name == "hybrid" and version("transformers") < "5"}

    def embeddings(self):
        return torch.load(self.path / "embeddings.pt")


def target(name):
    def build(folder):
        if (python := targets._python_with_transformers_5()) == sys.executable:
            _build(TARGETS[name], folder)
        else:
            command = [python, "-m", __name__, name, folder]
            subprocess.run(command, check=True, cwd=Path(__file__).parents[3])

    recipe = [*map(inspect.getsource, (_build, _published, _clearest)), TARGETS[name]]
    return _Target(name, built_once("rocm-target", [*recipe, PROMPT_LENGTHS, NEW_TOKENS], build))


def draft(folder, target, name):
    style, shape = DRAFTS[name]
    with mock.patch.dict(drafts.STYLES, {style: drafts.STYLES[style] | shape}):
        return drafts.draft(folder, target, style, AUX_IDS)


@torch.no_grad()
@torch.random.fork_rng(devices=[])
def _build(config, folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    folder.mkdir(parents=True)
    # transformers' Llama has no windows. Its Ministral is the same model with them.
    fields = copy.deepcopy(config)
    if "sliding_window" in fields:
        fields["model_type"] = "ministral"
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields)).eval()
    for name, weight in model.state_dict().items():
        weight.normal_(mean=1.0 if "norm" in name else 0.0, std=0.1)
    model.get_input_embeddings().weight.normal_()
    model.get_output_embeddings().weight.normal_(std=0.2)
    torch.save(model.get_input_embeddings().weight.data, folder / "embeddings.pt")
    model.save_pretrained(folder)
    if "index_n_heads" in config:
        save_file(dict(_published(model.state_dict())), folder / "model.safetensors")
    if "auto_map" in config:  # transformers 4 lacks the class, and vLLM has one.
        source = "from vllm.transformers_utils.configs.nemotron_h import NemotronHConfig\n"
        (folder / "configuration.py").write_text(source)
    (folder / "generation_config.json").unlink()
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    texts = [_clearest(model, torch.randint(VOCABULARY, (128, n))) for n in PROMPT_LENGTHS]
    reference = {
        "prompts": [text[:-NEW_TOKENS] for text in texts],
        "answers": [text[-NEW_TOKENS:] for text in texts],
    }
    (folder / "reference.json").write_text(json.dumps(reference))
    outputs = [model(torch.tensor([text]), output_hidden_states=True) for text in texts]
    states = [torch.stack(output.hidden_states[:-1], dim=2)[0] for output in outputs]
    torch.save(states, folder / "states.pt")


def _published(weights):
    """MiniMax-M3's tensors by the names in its checkpoint, which transformers changes."""
    for name, weight in weights.items():
        if "gate_up" in name:
            for part, half in zip(("gate", "up"), weight.chunk(2), strict=True):
                yield name.replace("gate_up", part), half.clone()
        else:
            yield name.replace("indexer.", "index_"), weight


def _clearest(model, prompts):
    """Of these prompts, the one whose closest call is the widest, with its greedy answer."""
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    mask = torch.ones_like(prompts)
    output = model.generate(prompts, attention_mask=mask, max_new_tokens=NEW_TOKENS, **options)
    first, second = torch.stack(output.logits).topk(2).values.unbind(-1)
    # The widest of all repeat one token, as almost any bug would too.
    varied = [len(set(text[-NEW_TOKENS:])) >= NEW_TOKENS - 1 for text in output.sequences.tolist()]
    return output.sequences[((first - second).amin(0) * torch.tensor(varied)).argmax()].tolist()


if __name__ == "__main__":
    _build(TARGETS[sys.argv[1]], Path(sys.argv[2]))
