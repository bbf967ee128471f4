"""Seeded `vllm serve` commands, sound and unsound, over checkpoints that take no room."""

import json
import random
from dataclasses import dataclass, field

from tests.methods.eagle import published, sparse
from tests.methods.eagle.published import IDS
from tests.support.line import LINE
from tests.tools.check.models import KIMI_K2, LLAMA_8B, MLA_DRAFT, draft_for

_SMALL = {"num_hidden_layers": 12, "hidden_size": 4096, "vocab_size": 128256}
_DENSE, _MLA = LLAMA_8B | _SMALL, KIMI_K2 | _SMALL | {"n_routed_experts": 16}
_WINDOWS = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 6}


def _family(architecture, model_type, **changes):
    return _DENSE | {"architectures": [architecture], "model_type": model_type} | changes


def _quantised(**settings):
    return _DENSE | {"quantization_config": settings}


TARGETS = {
    "llama": _DENSE,
    "narrow heads": _DENSE | {"head_dim": 80},
    "qwen3": _family("Qwen3ForCausalLM", "qwen3"),
    "hooked": _family("Glm4ForCausalLM", "glm4"),
    "experts": _family("MixtralForCausalLM", "mixtral", num_local_experts=8),
    "sinks": _family("GptOssForCausalLM", "gpt_oss", num_local_experts=8, head_dim=64, **_WINDOWS),
    "mla": _MLA,
    "fp8": _quantised(quant_method="fp8", activation_scheme="dynamic"),
    "mxfp4": _quantised(quant_method="mxfp4"),
    "nvfp4": _quantised(quant_method="modelopt", quant_algo="NVFP4"),
}
DRAFTS = {
    "plain": {},
    "ids": {IDS: [1, 5, 9]},
    "unsorted": {IDS: [9, 0, 12]},
    "too deep": {IDS: [2, 30, 58]},
    "two ids": {IDS: [2, 4]},
    "nested": {"eagle_config": {IDS: [1, 5, 8]}},
    "short": {"max_position_embeddings": 2048, "head_dim": 64},
    "later": {"norm_output": True},
    "other width": {"hidden_size": 2048},
}
MLA_DRAFTS = {"mla": {}, "mla, own RoPE": {"rope_theta": 777.0}}
# As published, for the plan that the README shows.
KIMI_K2_FP8 = KIMI_K2 | {
    "max_position_embeddings": 131072,
    "quantization_config": {
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
        "activation_scheme": "dynamic",
    },
}
KIMI_K2_DRAFT = draft_for(
    KIMI_K2,
    intermediate_size=18432,
    num_attention_heads=64,
    num_key_value_heads=64,
    max_position_embeddings=131072,
    eagle_config={IDS: [2, 30, 58], "use_aux_hidden_state": True},
)
BACKENDS = {
    "rocm": [
        *("TRITON_ATTN", "ROCM_ATTN", "ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN"),
        *("TRITON_MLA", "ROCM_AITER_MLA", "FLASH_ATTN"),
    ],
    "ascend": ["TRITON_ATTN", *(["ASCEND", "ASCEND_MLA"] if LINE >= "0.35" else [])],
}
BY_VARIABLE = {"rocm": ["ACCEL_VERIFY", "ACCEL_MLA"], "ascend": ["ASCEND", "ASCEND_MLA"]}
PACKED = [] if LINE == "0.18" else ["turboquant_k8v4"]
FEW_GRAPHS = ("--max-num-seqs", "12", "--cudagraph-capture-sizes", "16", "32")
EXPERT_BALANCE = ("-tp", "2", "--enable-expert-parallel", "--enable-eplb")


@dataclass(frozen=True)
class Configuration:
    target: str
    draft: str
    flags: tuple = ()
    speculative: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)

    def arguments(self, root):
        """The target, the draft and the flags."""
        draft = str(root / "drafts" / self.draft)
        speculative = {"method": "eagle3", "model": draft, "num_speculative_tokens": 3}
        flags = "--max-model-len", "4096", "--skip-tokenizer-init", *self.flags
        flags += "--distributed-executor-backend", "mp"
        flags += "--speculative-config", json.dumps(speculative | self.speculative)
        return str(root / "targets" / self.target), draft, flags


def write_checkpoints(root):
    for name, config in (TARGETS | {"kimi-k2": KIMI_K2_FP8}).items():
        published.write(folder := root / "targets" / name, config)
        sparse.save(folder / "model.safetensors", {"lm_head.weight": ("BF16", [8, 8])})
    for name, changes in DRAFTS.items():
        sparse.draft(root / "drafts" / name, draft_for(_DENSE, **changes))
    sparse.draft(root / "drafts" / "kimi-k2", KIMI_K2_DRAFT)
    for name, changes in MLA_DRAFTS.items():
        published.write(folder := root / "drafts" / name, draft_for(_MLA, **MLA_DRAFT | changes))
        sparse.save(folder / "model.safetensors", {"fc.weight_scale": ("F32", [1])})


def seeded(vendor, count):
    chance = random.Random(f"{vendor} {LINE}")

    def sometimes(share, values):
        return [chance.choice(values)] if values and chance.random() < share else []

    def one():
        target = chance.choice([*TARGETS, "llama", "llama", "mla", "mla"])
        drafts = [*DRAFTS, "plain", "plain", "ids", "nested"]
        draft = chance.choice(drafts + [*MLA_DRAFTS] * 4 * (target == "mla"))
        caches = ["fp8", "fp8_e5m2", *PACKED] if vendor == "rocm" else []
        groups = [
            *sometimes(0.3, [("-tp", "2"), ("-tp", "8"), ("-pp", "2"), EXPERT_BALANCE]),
            *sometimes(0.3, [("--dtype", "float16")]),
            *sometimes(0.2, [("--kv-cache-dtype", name) for name in caches]),
            *sometimes(0.2, [("--block-size", size) for size in ("1", "16", "32", "128")]),
            *sometimes(0.2, [("--attention-backend", name) for name in BACKENDS[vendor]]),
            *sometimes(0.1, [("--enable-sleep-mode",)]),
            *sometimes(0.1, [("--enforce-eager",)]),
            *sometimes(0.1, [("--load-format", "dummy")]),
            *sometimes(0.2, [("--max-num-seqs", "12"), FEW_GRAPHS]),
            *sometimes(0.05, [("-tp", "16", "-dcp", "2"), ("-tp", "2", "-dcp", "2")]),
        ]
        schedule = {"num_speculative_tokens_per_batch_size": [[1, 8, 3], [9, 32, 1]]}
        speculative = [
            *({"num_speculative_tokens": n} for n in sometimes(0.3, [1, 2, 7, 16])),
            *sometimes(0.1, [{"draft_tensor_parallel_size": 1}]),
            *sometimes(0.1, [schedule] if LINE >= "0.35" else []),
            *(
                {"attention_backend": n}
                for n in sometimes(0.1 * (LINE != "0.18"), BACKENDS[vendor])
            ),
        ]
        names = [*BACKENDS[vendor], *BY_VARIABLE[vendor], "MISSPELT"]
        variables = {
            "VLLM_ROCM_USE_AITER": sometimes(0.5 * (vendor == "rocm"), ["1"]),
            "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT": sometimes(0.1 * (vendor == "rocm"), ["1"]),
            "VLLM_ACCEL_ATTENTION_BACKEND": sometimes(0.1, names),
            "VLLM_ACCEL_DRAFT_ATTENTION_BACKEND": sometimes(0.1, names),
            "VLLM_ATTENTION_BACKEND": sometimes(0.1, names),
            "VLLM_ACCEL_AUX_LAYERS": sometimes(0.1, ["3,6,9", "0,12,4", "1,2", "1,2,99"]),
        }
        return Configuration(
            target,
            draft,
            tuple(word for group in groups for word in group),
            {key: value for each in speculative for key, value in each.items()},
            {name: values[0] for name, values in variables.items() if values},
        )

    return [one() for _ in range(count)]
