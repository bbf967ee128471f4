"""Turns vLLM's objects, which differ between the release lines, into the facts of selection/."""

import sys
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from packaging.version import InvalidVersion, Version

from vllm_accel.platforms.catalog import Device
from vllm_accel.selection.facts import Aiter, BlockSizes, Engine, Kind, Layer

DRAFT_TAGS = ("eagle_head", "draft_model", "dflash_head", "dspark_head", "medusa_head")


@dataclass(frozen=True)
class Query:
    """What vLLM asks a platform for one layer, and whose layer that is."""

    role: str
    flag: Any
    """The backend that vLLM's own configuration names, if any."""
    shape: Any
    """vLLM's AttentionSelectorConfig."""
    heads: int | None

    @property
    def layer(self) -> Layer:
        shape = self.shape
        return Layer(
            kind=Kind.SPARSE if shape.use_sparse else Kind.MLA if shape.use_mla else Kind.DENSE,
            dtype=str(shape.dtype).removeprefix("torch."),
            cache_dtype=shape.kv_cache_dtype or "auto",
            heads=self.heads,
            sinks=getattr(shape, "has_sink", False),
            sliding_window=getattr(shape, "has_sliding_window", False),
            causal=not getattr(shape, "use_non_causal", False),
            head_size=shape.head_size,
        )


def role_being_built() -> str:
    """vLLM tags the model that it is constructing, for the sake of its compile cache."""
    tag = getattr(sys.modules.get("vllm.compilation.backends"), "model_tag", None)
    return "draft" if tag in DRAFT_TAGS else "target"


def expected_query(config: Any, role: str) -> Query:
    """What a typical layer will ask, from the configs alone. They do not show sinks or windows."""
    from vllm import envs
    from vllm.v1.attention.selector import AttentionSelectorConfig

    speculative, cache_dtype = config.speculative_config, config.cache_config.cache_dtype
    # While the draft loads, vLLM's current config may describe the draft.
    model = getattr(speculative, "target_model_config", None) or config.model_config
    if role == "draft":
        model = getattr(speculative, "draft_model_config", None) or model
        cache_dtype = getattr(speculative, "kv_cache_dtype", None) or cache_dtype
    text, use_mla, head_size = model.hf_text_config, model.use_mla, model.get_head_size()
    if role == "draft" and getattr(text, "kv_lora_rank", None) and not envs.VLLM_MLA_DISABLE:
        # vLLM's config does not see the MLA of every draft: Kimi's, for one.
        use_mla, head_size = True, text.kv_lora_rank + getattr(text, "qk_rope_head_dim", 0)
    transfer = config.kv_transfer_config
    fields = {
        "head_size": head_size,
        "dtype": model.dtype,
        "kv_cache_dtype": cache_dtype,
        "block_size": _chosen_block_size(config),
        "use_mla": use_mla,
        "use_sparse": use_mla and bool(getattr(text, "index_topk", None)),
        "use_kv_connector": transfer is not None and transfer.is_kv_transfer_instance,
        "use_batch_invariant": getattr(envs, "VLLM_BATCH_INVARIANT", False),
        "use_dcp": config.parallel_config.decode_context_parallel_size > 1,
    }
    shape = AttentionSelectorConfig(
        **{name: fields[name] for name in fields.keys() & AttentionSelectorConfig._fields}
    )
    heads = model.get_num_attention_heads(config.parallel_config)
    return Query(role, config.attention_config.backend, shape, heads)


def engine(config: Any, device: Device, aiter: Aiter) -> Engine:
    import vllm

    release = _version(vllm.__version__)
    # A build from a clone without tags calls itself 0.1.dev1, whatever its age.
    line = Version(release.base_version) if release and release.release > (0, 2) else None
    if config is None:
        return Engine(device, line, aiter=aiter)
    speculative = config.speculative_config
    return Engine(
        device,
        line,
        eagle3=speculative is not None and speculative.method == "eagle3",
        verify_length=1 + (speculative.num_speculative_tokens if speculative else 0),
        block_size=_chosen_block_size(config),
        decode_context_parallel=config.parallel_config.decode_context_parallel_size > 1,
        aiter=aiter,
    )


def block_sizes(backend: Any) -> BlockSizes:
    sizes = backend.get_supported_kernel_block_sizes()
    if not sizes:
        return BlockSizes()
    return BlockSizes(
        exactly=tuple(size for size in sizes if isinstance(size, int)),
        multiples_of=tuple(size.base for size in sizes if not isinstance(size, int)),
    )


def installed_version(*distributions: str) -> Version | None:
    """Of the first that is installed, without a vendor's build tag."""
    for name in distributions:
        try:
            return _version(metadata.version(name))
        except metadata.PackageNotFoundError:
            continue
    return None


def _version(text: str) -> Version | None:
    try:
        return Version(Version(text).public)
    except InvalidVersion:
        return None


def _chosen_block_size(config: Any) -> int | None:
    cache = config.cache_config
    return cache.block_size if cache and cache.user_specified_block_size else None
