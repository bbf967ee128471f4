"""`vllm serve` commands for each method, sound and unsound, over checkpoints that take no room.

The published ones keep their flags and variables. Their checkpoints are stand-ins of the same kind.
"""

import json
from dataclasses import dataclass, field

from tests.methods.eagle import published, sparse
from tests.support.line import LINE
from tests.tools.check.models import KIMI_K2, LLAMA_8B

WIDTH, DEPTH = 4096, 12
_DENSE = LLAMA_8B | {"num_hidden_layers": DEPTH}
_MLA = KIMI_K2 | {"model_type": "deepseek_v3", "hidden_size": WIDTH, "vocab_size": 128256}
_MLA |= {"num_hidden_layers": DEPTH, "n_routed_experts": 16, "num_nextn_predict_layers": 1}
_MLA |= {"num_attention_heads": 128, "num_key_value_heads": 128}
_MOE = _DENSE | {"architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe"}
_MOE |= {"n_routed_experts": 16, "num_nextn_predict_layers": 1}
_HYBRID = _DENSE | {"architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next"}
_HYBRID |= {"num_experts": 16, "linear_num_value_heads": 32, "num_nextn_predict_layers": 1}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_HEAD = f"model.layers.{DEPTH}"


def _layer(prefix, packed=False):
    module = f"{prefix}.mlp.down_proj"
    scales = {f"{module}.weight_scale": ("F32", [1])} if packed else {}
    return {f"{module}.weight": ("F8_E4M3" if packed else "BF16", [WIDTH, 1 << 18]), **scales}


def _quantised(**settings):
    return _MLA | {"quantization_config": _FP8 | settings}


_PLAIN, _PACKED = _layer("model.layers.0"), _layer("model.layers.0", packed=True)
TARGETS = {
    "dense": (_DENSE, _PLAIN),
    "mla": (_MLA, _PLAIN | _layer(_HEAD)),
    "moe": (_MOE, _PLAIN | _layer(_HEAD)),
    "hybrid": (_HYBRID, _PLAIN | _layer("mtp.layers.0")),
    "head dropped": (_quantised(), _PACKED),
    "head in bf16": (_quantised(), _PACKED | _layer(_HEAD)),
    "head spared": (_quantised(ignored_layers=[f"{_HEAD}.mlp.down_proj"]), _PACKED | _layer(_HEAD)),
    "head in fp8": (_quantised(), _PACKED | _layer(_HEAD, packed=True)),
    "rotated": (_DENSE, _PLAIN),
}
_BLOCK = _DENSE | {"model_type": "qwen3", "num_hidden_layers": 2, "draft_vocab_size": None}
_OWN = {"target_layer_ids": [1, 9], "mask_token_id": 128002}
_DFLASH = _BLOCK | {"architectures": ["DFlashDraftModel"], "block_size": 16, "dflash_config": _OWN}
_DSPARK = _BLOCK | _OWN | {"architectures": ["Qwen3DSparkModel"], "block_size": 5, "markov_rank": 8}
_WINDOW = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 2048}
DRAFTS = {
    "blocks": _DFLASH,
    "windowed blocks": _DFLASH | _WINDOW | {"use_sliding_window": True},
    "too deep": _DFLASH | {"dflash_config": _OWN | {"target_layer_ids": [1, 33]}},
    "markov": _DSPARK,
}


def write_checkpoints(root):
    for name, (config, tensors) in TARGETS.items():
        published.write(root / name, config)
        sparse.save(root / name / "model.safetensors", tensors)
    rotation = {"optional": {"quarot": {"rotation_map": {"global_rotation": "q.safetensors"}}}}
    (root / "rotated/quant_model_description.json").write_text(json.dumps(rotation))
    for name, config in DRAFTS.items():
        published.write(root / name, config)
        sparse.save(root / name / "model.safetensors", block_tensors(config))
    small = _DENSE | {"num_hidden_layers": 2}
    sparse.target(root / "small", small)
    sparse.draft(root / "eagle3", sparse.draft_config(eagle_aux_hidden_state_layer_ids=[1, 5, 9]))


def block_tensors(config):
    names = ["hidden_norm", "norm"]
    names += [
        f"layers.{n}.{part}" for n in (0, 1) for part in ("self_attn.o_proj", "mlp.down_proj")
    ]
    names += [f"markov_head.markov_w{n}" for n in (1, 2) if config.get("markov_rank")]
    tensors = {f"{name}.weight": ("BF16", [WIDTH]) for name in names}
    return tensors | {"fc.weight": ("BF16", [WIDTH, 2 * WIDTH])}


@dataclass(frozen=True)
class Deployment:
    target: str
    method: str | None
    tokens: int | None
    draft: str | None = None
    flags: str = ""
    env: dict = field(default_factory=dict)
    speculative: dict = field(default_factory=dict)

    def arguments(self, root):
        """The target, the draft and the flags."""
        draft = self.draft and str(root / self.draft)
        given = {"method": self.method, "model": draft, "num_speculative_tokens": self.tokens}
        speculative = {key: value for key, value in given.items() if value} | self.speculative
        flags = "--max-model-len 4096 --skip-tokenizer-init --distributed-executor-backend mp"
        words = [
            *flags.split(),
            *self.flags.split(),
            "--speculative-config",
            json.dumps(speculative),
        ]
        return str(root / self.target), draft, words


AITER = {"VLLM_ROCM_USE_AITER": "1"}
FLASH_COMM = {"VLLM_ASCEND_ENABLE_FLASHCOMM1": "1"}
FULL = '--compilation-config {"cudagraph_mode":"FULL_DECODE_ONLY"}'
FEW = "--max-num-seqs 64"  # 0.23 reserves a whole block for each request.
WITH_DFLASH, WITH_DSPARK = LINE != "0.18", LINE >= "0.35"


def _when(has, deployments):
    return deployments if has else {}


ROCM = {
    "GLM-5.2 recipe": Deployment("mla", "mtp", 5, None, "-tp 8 --kv-cache-dtype fp8_e4m3", AITER),
    "Hy3 recipe": Deployment("moe", "mtp", 2, None, "-tp 8", AITER),
    "mtp": Deployment("moe", "mtp", 1),
    "mtp, named": Deployment("moe", "mtp", 1, None, "--attention-backend ROCM_ATTN"),
    "mtp, our variable": Deployment(
        "moe", "mtp", 1, env={"VLLM_ACCEL_DRAFT_ATTENTION_BACKEND": "TRITON_ATTN"}
    ),
    "hybrid": Deployment("hybrid", "qwen3_next_mtp", 1, env=AITER),
    "ngram": Deployment("dense", "ngram", 5),
    "ngram on a hybrid": Deployment("hybrid", "ngram", 5),
    "draft model": Deployment("dense", "draft_model", 3, "small", env=AITER),
    "no head": Deployment("dense", "mtp", 1),
    **{name: Deployment(name, "mtp", 1) for name in TARGETS if name.startswith("head ")},
    **_when(
        WITH_DFLASH,
        {
            "Muse-Glimmer recipe": Deployment("dense", "dflash", 15, "blocks", FEW, AITER),
            "dflash": Deployment("dense", "dflash", 7, "blocks"),
            "windowed": Deployment("dense", "dflash", 7, "windowed blocks"),
            "too deep": Deployment("dense", "dflash", 7, "too deep"),
            "dflash as eagle3": Deployment("dense", "eagle3", 3, "blocks"),
            "eagle3 as dflash": Deployment("dense", "dflash", 3, "eagle3"),
            "small budget": Deployment(
                "dense", "dflash", 7, "blocks", "--max-num-batched-tokens 120 --max-num-seqs 60"
            ),
        },
    ),
    **_when(
        WITH_DSPARK,
        {
            "Kimi-K3 recipe": Deployment(
                "mla", "dspark", 8, "markov", "-tp 8", AITER, {"rejection_sample_method": "block"}
            ),
            "adaptive": Deployment(
                "dense", "dspark", 5, "markov", "", AITER, {"enable_adaptive_verification": True}
            ),
        },
    ),
    **_when(
        not WITH_DSPARK,
        {
            "not parallel": Deployment(
                "dense", "eagle3", 3, "eagle3", speculative={"parallel_drafting": True}
            )
        },
    ),
}
ASCEND = {
    "GLM-5.2 recipe": Deployment(
        "mla", "deepseek_mtp", 3, None, f"-tp 8 --enable-expert-parallel {FULL}", FLASH_COMM
    ),
    "hybrid": Deployment("hybrid", "mtp", 1, None, f"-tp 4 --dtype float16 {FULL}"),
    "ngram recipe": Deployment("dense", "ngram", 5, speculative={"prompt_lookup_max": 4}),
    "too long": Deployment("dense", "ngram", 24),
    "FlashComm": Deployment(
        "moe", "mtp", 5, None, f"-tp 4 --enable-expert-parallel {FULL}", FLASH_COMM
    ),
    **_when(
        WITH_DFLASH,
        {
            "Kimi-K2.6 recipe": Deployment("mla", "dflash", 15, "blocks", f"-tp 4 {FULL} {FEW}"),
            "rotated": Deployment("rotated", "dflash", 7, "blocks"),
        },
    ),
    **_when(WITH_DSPARK, {"suffix recipe": Deployment("dense", "suffix", 3, None, "-tp 4")}),
}
