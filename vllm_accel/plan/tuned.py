"""Where the result of `vllm-accel tune` is kept for an engine, and under which key."""

import functools
from pathlib import Path

from vllm_accel import methods, settings
from vllm_accel.compat.configs import Model, Setup
from vllm_accel.compat.version import installed_version
from vllm_accel.plan.card import Card
from vllm_accel.plan.tuned_results import Key

PACKAGES = (
    *("vllm", "torch", "triton"),
    *("amd-aiter", "aiter", "pytorch-triton-rocm", "triton-rocm"),
    *("vllm-ascend", "torch-npu", "triton-ascend"),
)


def folder() -> Path:
    from vllm import envs

    named = settings.TUNING_DIR.text()
    return Path(named).expanduser() if named else Path(envs.VLLM_CACHE_ROOT, "accel")


def key(setup: Setup, card: Card) -> Key:
    """Describe an engine. This names the file, so any change loses the results that users have."""
    draft, parallel = setup.speculation and setup.speculation.draft, setup.parallel
    method = methods.used_by(setup.speculation)
    measured_on: dict[str, object] = {
        "device": card.tuning_name(),
        "target": _shape(setup.target),
        "draft": draft and _shape(draft),
        "tensor_parallel": parallel.tensor,
        "pipeline_parallel": parallel.pipeline,
        "decode_context_parallel": parallel.decode_context,
        "expert_parallel": parallel.expert,
        "data_parallel": 1,  # A result counts one rank's requests, and is for any number of ranks.
        "cache_dtype": setup.cache_dtype.removesuffix("_ds_mla"),  # sparse MLA's name for fp8
        "aiter": card.tuning_switches(),
    }
    # Eagle3's results were stored first, and so without a method.
    named: dict[str, object] = {} if method is methods.EAGLE3 else {"method": method.name}
    return Key(measured_on | named, versions())


def _shape(model: Model) -> dict[str, object]:
    return {
        "layers": model.depth,
        "hidden_size": model.hidden_size,
        "intermediate_size": str(model.intermediate_size),
        "heads": model.heads,
        "kv_heads": model.kv_heads,
        "head_size": model.head_size,
        "experts": model.experts,
        "vocabulary": model.text_fields.get("draft_vocab_size") or model.vocab_size,
        "dtype": f"torch.{model.dtype}",
        "quantization": model.quantization,
    }


@functools.cache
def versions() -> dict[str, str]:
    return {name: str(version) for name in PACKAGES if (version := installed_version(name))}
