"""Published configurations that work today, with their flags and variables.

The checkpoints are stand-ins: configs of the same kind, with no weights.
"""

from tests.simulated.cases import Case
from tests.support.line import LINE

EXPERTS = {"enable_expert_parallel": True}
UNSHARDED_DRAFT = {"draft_tensor_parallel_size": 1}
QWEN3 = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}

AITER = {"VLLM_ROCM_USE_AITER": "1"}
SHUFFLED = AITER | {"VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT": "1"}

FLASH_COMM = {"VLLM_ASCEND_ENABLE_FLASHCOMM1": "1"}
BOUND = {"additional_config": {"enable_cpu_binding": True}}
ROTATION = {"optional": {"quarot": {"rotation_map": {"global_rotation": "rotation.safetensors"}}}}
QUAROT = {"quant_model_description.json": ROTATION}


def ranks(count, **args):
    return {"tensor_parallel_size": count, **args}


def graphs(mode="FULL_DECODE_ONLY", **others):
    return {"compilation_config": {"cudagraph_mode": mode, **others}}


# From vllm-project/recipes, AMD's post on Eagle3, and the pull request that added HunYuan.
ON_ROCM = {
    "gfx942": {
        "Kimi recipe": Case("mla", "mla", args=ranks(8, block_size=1), env=AITER),
        "Qwen3-VL recipe": Case(
            tokens=4,
            args=ranks(8, attention_backend="ROCM_AITER_FA") | graphs("FULL_AND_PIECEWISE"),
            env=AITER | {"VLLM_ROCM_USE_AITER_MHA": "1", "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT": "0"},
        ),
        "HunYuan recipe": Case(
            tokens=2,
            speculative=UNSHARDED_DRAFT,
            draft_shape={"use_qk_norm": True, "tie_word_embeddings": True},
        ),
    },
    "gfx950": {
        "Kimi recipe": Case("mla", args=ranks(4)),
        "Kimi recipe, fp8 draft": Case(
            "mla", args=ranks(4), draft_shape={"quantization_config": {"quant_method": "quark"}}
        ),
        "MiniMax recipe": Case(
            "minimax",
            args=ranks(4, **EXPERTS),
            speculative=UNSHARDED_DRAFT,
            env=SHUFFLED,
            draft_shape={"num_attention_heads": 32},
        ),
    },
}

# From vllm-ascend's tutorials and nightly tests.
ON_ASCEND = {
    "MiniMax with data parallelism": Case(
        "minimax",
        speculative={"enforce_eager": True},
        args=ranks(4, data_parallel_size=4, quantization="ascend", async_scheduling=True)
        | EXPERTS
        | BOUND
        | graphs(),
        files=QUAROT,
        env=FLASH_COMM,
    ),
    "MiniMax on eight cards": Case(
        "minimax",
        args=ranks(8, quantization="ascend", **EXPERTS, **BOUND)
        | graphs(cudagraph_capture_sizes=[4, 16, 40, 80, 160, 256, 400]),
        files=QUAROT,
        env=FLASH_COMM,
    ),
    "Kimi with a dense draft": Case(
        "mla",
        args=ranks(8, data_parallel_size=2, enable_prefix_caching=False, **EXPERTS)
        | graphs(cudagraph_capture_sizes=[16, 32, 128, 160, 256]),
        env=FLASH_COMM | {"VLLM_ASCEND_ENABLE_MLAPO": "1"},
    ),
    "Qwen3, rotated": Case(shape=QWEN3, args=ranks(2, enforce_eager=True), files=QUAROT),
    "FLASH_ATTN by flag": Case(
        draft=None, shape=QWEN3, args={"attention_backend": "FLASH_ATTN"} | graphs("PIECEWISE")
    ),
}
if LINE != "0.18":
    ON_ASCEND["a draft class of the vendor's"] = Case(
        args=ranks(2, enforce_eager=True),
        draft_shape={"architectures": ["LlamaForCausalLMVwnEagle3"]},
    )
