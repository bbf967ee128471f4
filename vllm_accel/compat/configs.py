"""vLLM's configs as typed, frozen data."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from packaging.version import Version

from vllm_accel.compat import connectors, lengths, switches
from vllm_accel.compat.version import vllm_release

_SLOTS = "max_num_new_slots_for_drafting"
_DRAFT_CONTEXT = "draft_decode_context_parallel_size"
_PREFILL_ONLY = ("prefill_skip_draft_verification", "prefill_context_kv_only")

Fields = dict[str, Any]
"""The content of a config.json."""


@dataclass(frozen=True)
class Heads:
    queries: int
    kv: int
    size: int


@dataclass(frozen=True)
class Model:
    name: str
    architecture: str
    depth: int
    """0 where the config names its layer count in a way that vLLM does not know."""
    hidden_size: int
    intermediate_size: object
    vocab_size: int
    heads: int | None
    kv_heads: int
    head_size: int
    experts: int
    dtype: str
    quantization: str | None
    mla: bool
    window: int | None
    attention_free: bool
    may_bring_backends: bool
    """Whether it may have attention layers that never ask the platform for a backend."""
    max_length: int
    trust_remote_code: bool
    fields: Fields
    text_fields: Fields
    """Of the text decoder, where the model wraps one."""
    recurrent: bool = False
    """Whether it has layers with a recurrent state beside its attention."""
    overridden: bool = False
    """Whether its config may differ from the one that is saved with its weights."""
    multimodal: bool = False
    """Whether it is certain to take more than text."""

    def heads_on_a_rank(self, parallel: "Parallel") -> "Heads":
        queries = (self.heads or 0) // parallel.tensor
        return Heads(queries, max(self.kv_heads // parallel.tensor, 1), self.head_size)

    @classmethod
    def from_config(cls, model: Any) -> "Model":
        text, media = model.hf_text_config, model.multimodal_config
        return cls(
            name=model.model,
            architecture=model.architecture,
            depth=model.get_total_num_hidden_layers(),
            hidden_size=model.get_hidden_size(),
            intermediate_size=_setting(text, "intermediate_size"),
            vocab_size=model.get_vocab_size(),
            heads=model.model_arch_config.total_num_attention_heads or None,
            kv_heads=model.get_total_num_kv_heads(),
            head_size=model.get_head_size(),
            experts=model.get_num_experts(),
            dtype=str(model.dtype).removeprefix("torch."),
            quantization=model.quantization,
            mla=model.use_mla,
            window=_setting(text, "sliding_window"),
            attention_free=model.is_attention_free,
            may_bring_backends=not _module_of(model).startswith("vllm.model_executor.models."),
            max_length=model.max_model_len,
            trust_remote_code=model.trust_remote_code,
            fields=dict(vars(model.hf_config)),
            text_fields={"model_type": text.model_type, **vars(text)},
            recurrent=bool(model.is_hybrid),
            overridden=bool(model.hf_overrides or model.hf_config_path),
            multimodal=bool(media and not (media.language_model_only or media.limit_per_prompt)),
        )


@dataclass(frozen=True)
class Parallel:
    tensor: int = 1
    pipeline: int = 1
    decode_context: int = 1
    expert: bool = False
    data: int = 1
    prefill_context: int = 1

    @classmethod
    def from_config(cls, parallel: Any) -> "Parallel":
        return cls(
            parallel.tensor_parallel_size,
            parallel.pipeline_parallel_size,
            parallel.decode_context_parallel_size,
            parallel.enable_expert_parallel,
            parallel.data_parallel_size,
            parallel.prefill_context_parallel_size,
        )


@dataclass(frozen=True)
class Transfer:
    """What --kv-transfer-config says."""

    connector: str | None = None
    role: str | None = None
    extra: Fields = field(default_factory=dict)
    recomputes: bool = False
    """Whether a request whose cache fails to load is computed again."""

    @property
    def connectors(self) -> list[tuple[str | None, str | None]]:
        """List each connector's name and role, with those inside a MultiConnector."""
        if self.connector != "MultiConnector":
            return [(self.connector, self.role)] if self.connector else []
        inner = self.extra.get("connectors") or ()
        return [(fields.get("kv_connector"), fields.get("kv_role")) for fields in inner]

    @classmethod
    def from_config(cls, transfer: Any) -> "Transfer":
        if transfer is None:
            return cls()
        extra, policy = transfer.kv_connector_extra_config, transfer.kv_load_failure_policy
        return cls(transfer.kv_connector, transfer.kv_role, extra, policy == "recompute")


@dataclass(frozen=True)
class Speculation:
    method: str
    tokens: int
    target: Model
    draft: Model | None
    parallel: Parallel
    backend: str | None = None
    """The draft's, where the speculative config names one."""
    cache_dtype: str | None = None
    scheduled: bool = False
    """Whether the user has given a table of draft lengths by batch size."""
    draft_tensor_parallel: int | None = None
    draft_decode_context: int = 1
    speculator: str = ""
    """The name of the class that drafts, on the releases whose configs say."""
    head_quantization: str | None = None
    adaptive: bool = False
    """Whether drafts are trimmed on the device before they are verified."""
    may_set_cache_dtype: bool = False
    parallel_drafting: bool = False
    unpadded: bool = False
    """Whether model runner V1 drafts only once the host has the sampled tokens."""
    eager: bool = False
    """Whether the user has kept the draft out of the graphs."""
    samples_drafts: bool = False
    """Whether the draft's tokens are drawn from its distribution, which verifying then needs."""
    greedy_only: bool = False
    """Whether another setting rules that out."""
    verification: str = "standard"
    """The `rejection_sample_method`."""
    prefill_only: bool = False
    """Whether this is a prefill node that fills the draft's cache and verifies nothing."""
    local_argmax: bool = False
    elastic_experts: bool = False
    """Whether the draft's experts, if it has any, are balanced over ranks that come and go."""
    slots: int = 0
    """The tokens of a step that drafting reserves for each request."""
    unparsed_draft: Fields = field(default_factory=dict)
    """The draft's config as we have read it, while vLLM has not yet opened it."""

    @property
    def draft_in_target(self) -> bool:
        return self.draft is not None and self.draft.name == self.target.name

    @property
    def draft_windowed(self) -> bool:
        fields = self.draft_fields
        by_switch = (fields.get("dflash_config") or {}).get("use_swa")
        return bool(by_switch or "sliding_attention" in (fields.get("layer_types") or ()))

    @property
    def has_draft_config(self) -> bool:
        return bool(self.draft or self.unparsed_draft)

    @property
    def draft_fields(self) -> Fields:
        return self.draft.fields if self.draft else self.unparsed_draft

    @classmethod
    def from_config(cls, speculative: Any) -> "Speculation | None":
        """Return None without speculation, and for a config that belongs to no engine."""
        if speculative is None or speculative.target_model_config is None:
            return None
        draft, parallel = speculative.draft_model_config, speculative.target_parallel_config
        target, table = speculative.target_model_config, getattr(speculative, lengths.TABLE, None)
        speculator = getattr(speculative, "speculator_config", None)
        return cls(
            method=speculative.method,
            tokens=speculative.num_speculative_tokens,
            target=Model.from_config(target),
            # A method without a model has the target's config there.
            draft=Model.from_config(draft) if draft and draft is not target else None,
            parallel=Parallel.from_config(parallel) if parallel else Parallel(),
            backend=name_of(getattr(speculative, "attention_backend", None)),
            cache_dtype=getattr(speculative, "kv_cache_dtype", None),
            scheduled=bool(table) and not lengths.in_table(table),
            draft_tensor_parallel=speculative.draft_tensor_parallel_size,
            draft_decode_context=getattr(speculative, _DRAFT_CONTEXT, None) or 1,
            speculator=(getattr(speculator, "speculator_class", None) or "").rpartition(".")[2],
            head_quantization=getattr(speculative, "draft_lm_head_quantization", None),
            adaptive=bool(getattr(speculative, "enable_adaptive_verification", False)),
            may_set_cache_dtype=hasattr(speculative, "kv_cache_dtype"),
            parallel_drafting=speculative.parallel_drafting,
            unpadded=getattr(speculative, "disable_padded_drafter_batch", False),
            eager=bool(speculative.enforce_eager),
            samples_drafts=getattr(speculative, "draft_sample_method", None) == "probabilistic",
            greedy_only=getattr(speculative, "use_local_argmax_reduction", False)
            or getattr(speculative, "draft_temperature_scale", None) == 0,
            verification=getattr(speculative, "rejection_sample_method", "standard"),
            prefill_only=any(getattr(speculative, name, False) for name in _PREFILL_ONLY),
            local_argmax=speculative.use_local_argmax_reduction,
            elastic_experts=bool(parallel and parallel.enable_elastic_ep)
            and getattr(speculative, "draft_enable_eplb", True),
            slots=getattr(speculative, _SLOTS, 0),
        )

    def with_the_draft_of(self, other: "Speculation") -> "Speculation":
        """Take from `other` all that follows from the draft's checkpoint."""
        names = "method", "draft", "draft_tensor_parallel", "parallel_drafting", "slots"
        return replace(self, **{name: getattr(other, name) for name in names})


@dataclass(frozen=True)
class TokenBudget:
    """Of one step, on the releases whose scheduler sets tokens aside for drafting."""

    tokens: int
    requests: int

    @classmethod
    def from_config(cls, config: Any) -> "TokenBudget | None":
        reserve = getattr(type(config), "_set_max_num_scheduled_tokens", None)
        if not (config.speculative_config and reserve and _SLOTS in reserve.__code__.co_names):
            return None
        sizes = config.scheduler_config
        if (sizes.max_num_scheduled_tokens or 0) > 0:  # The user's, or one that vLLM has accepted.
            return None
        return cls(sizes.max_num_batched_tokens, sizes.max_num_seqs)


@dataclass(frozen=True)
class Setup:
    """One engine's config."""

    target: Model
    speculation: Speculation | None
    parallel: Parallel
    backend: str | None
    """What --attention-backend names."""
    draft_inherits_backend: bool
    """Whether this model runner hands --attention-backend on to a draft."""
    cache_dtype: str
    block_size: int | None
    """None where the user has left it to vLLM."""
    kv_connector: bool
    hybrid_cache: bool
    """Whether windowed layers keep only their window."""
    full_graphs: bool
    shares_cache: bool = False
    """Whether its KV cache may pass between nodes, which must then agree on what it holds."""
    heeds_draft_backend: bool = True
    """Whether this model runner, by itself, heeds `attention_backend` in the speculative config."""
    graph_mode: str = "NONE"
    graph_stats: bool = False
    """Whether --cudagraph-metrics is on."""
    budget: TokenBudget | None = None
    transfer: Transfer = field(default_factory=Transfer)
    additional: Fields = field(default_factory=dict)
    """The vendor's settings in --additional-config."""
    runner_v2: bool = False
    sharded_sampling: bool = False
    watermarked: bool = False
    all_layers_windowed: bool = False
    """Whether vLLM gives the target's sliding window to every layer, the draft's included."""
    async_scheduling: bool = False
    chunked_prefill: bool = True
    prefix_caching: bool = True
    specialised_decode: bool = False
    """Whether the model is to run its decode steps in kernels of its own."""
    ranks_in_step: bool = False
    """Whether data-parallel ranks share their experts, and so run each pass together."""
    ranks_meet: bool = True
    """Whether their engines are a fixed group, which meets every few steps."""
    logits_processors: bool = False
    """Whether the user has named custom ones."""
    interleaved_cache: bool = False
    """Whether context parallelism deals a request's tokens out to the ranks several at a time."""
    switches: frozenset[str] = frozenset()
    """Those of `compat.switches` that are on."""
    load_format: str = "auto"
    scheduling_policy: str = "fcfs"
    release: Version | None = None
    """The release of vLLM, or None if its version cannot be read."""
    missing_fixes: frozenset[str] = frozenset()
    """The names of the fixes that this release needs, and that are declined or disabled."""

    @property
    def dummy_weights(self) -> bool:
        return self.load_format == "dummy"

    @classmethod
    def from_config(cls, config: Any) -> "Setup":
        speculation = Speculation.from_config(config.speculative_config)
        cache, transfer = config.cache_config, config.kv_transfer_config
        graphs = chosen(config.compilation_config.cudagraph_mode)
        backend, additional = name_of(config.attention_config.backend), config.additional_config
        return cls(
            # While the draft loads, `model_config` may be the draft's.
            target=speculation.target if speculation else Model.from_config(config.model_config),
            speculation=speculation,
            parallel=Parallel.from_config(config.parallel_config),
            backend=backend,
            draft_inherits_backend=bool(speculation and _draft_inherits(config)),
            cache_dtype=str(cache.cache_dtype),
            block_size=cache.block_size if cache.user_specified_block_size else None,
            kv_connector=transfer is not None and transfer.is_kv_transfer_instance,
            hybrid_cache=connectors.has_hybrid_cache(config),
            shares_cache=connectors.shares_cache(config),
            heeds_draft_backend=bool(speculation and _heeds_draft_backend(config)),
            full_graphs=graphs is not None and graphs.has_full_cudagraphs(),
            graph_mode=graphs.name if graphs and not config.model_config.enforce_eager else "NONE",
            graph_stats=config.observability_config.cudagraph_metrics,
            budget=TokenBudget.from_config(config),
            transfer=Transfer.from_config(transfer),
            additional=dict(additional) if isinstance(additional, dict) else {},
            runner_v2=bool(uses_runner_v2(config)),
            sharded_sampling=bool(
                getattr(config.parallel_config, "enable_batch_sharded_sampling", False)
            ),
            watermarked=getattr(config, "watermark_config", None) is not None,
            all_layers_windowed=bool(cache.sliding_window),
            async_scheduling=bool(config.scheduler_config.async_scheduling),
            chunked_prefill=bool(config.scheduler_config.enable_chunked_prefill),
            prefix_caching=bool(cache.enable_prefix_caching),
            specialised_decode=_has_specialised_decode(config),
            ranks_in_step=ranks_in_step(config),
            ranks_meet=_ranks_meet(config.parallel_config),
            logits_processors=bool(config.model_config.logits_processors),
            interleaved_cache=_is_interleaved(config),
            switches=switches.that_are_on(config),
            load_format=str(config.load_config.load_format).lower(),
            scheduling_policy=config.scheduler_config.policy,
            release=vllm_release(),
        )


@dataclass(frozen=True)
class DraftArguments:
    """What EngineArgs say of a draft, before vLLM has opened it."""

    name: str
    method: str | None
    revision: str | None
    download_dir: str | None
    load_format: str
    parallel: bool = False

    @classmethod
    def from_arguments(
        cls, arguments: Any, target: Any = None, methods: Collection[str] = ()
    ) -> "DraftArguments | None":
        """Return None if they name no draft.

        With the target's config, it also finds a draft in a subfolder of the target: the one that
        is named, or else the one that bears the name of one of `methods`.
        """
        given = {k.replace("-", "_"): v for k, v in (arguments.speculative_config or {}).items()}
        name = given.get("model") or getattr(arguments, "spec_model", None)
        method = given.get("method") or getattr(arguments, "spec_method", None)
        own = given.get("draft_load_config")
        loading = own if isinstance(own, dict) else vars(own or arguments)
        subfolder = given.get("subfolder") or (method if method in methods else None)
        if name is None and target is not None and isinstance(subfolder, str):
            name = _in_subfolder(target, subfolder, loading.get("download_dir") if own else None)
        if not isinstance(name, str):
            return None
        return cls(
            name,
            method,
            given.get("revision"),
            loading.get("download_dir"),
            str(loading.get("load_format", "auto")).lower(),
            bool(given.get("parallel_drafting")),
        )


def chosen(value: Any) -> Any:
    """Return None for a config field that is still unset. From 0.36 it holds a sentinel."""
    from vllm.config import utils

    return None if getattr(utils, "is_runtime_default", lambda _: False)(value) else value


def rename_draft(arguments: Any, name: str) -> None:
    if getattr(arguments, "spec_model", None):
        arguments.spec_model = name
    else:
        arguments.speculative_config = arguments.speculative_config | {"model": name}


def _in_subfolder(target: Any, subfolder: str, cache: str | None) -> str | None:
    """Find the draft as vLLM is about to, on the releases that look there."""
    from vllm.config import SpeculativeConfig
    from vllm.transformers_utils import repo_utils

    if not hasattr(SpeculativeConfig, "get_subfolder_checkpoint"):
        return None
    path = repo_utils.get_subfolder_path(target.model, subfolder, target.revision, cache)
    return path if Path(path, "config.json").is_file() else None


def name_of(backend: Any) -> str | None:
    """Name a member of vLLM's enum of attention backends."""
    return backend.name if backend else None


def draft_load_format(config: Any) -> str:
    own = getattr(config.speculative_config, "draft_load_config", None)
    return str((own or config.load_config).load_format).lower()


def ranks_in_step(config: Any) -> bool:
    return config.parallel_config.data_parallel_size > 1 and bool(config.model_config.is_moe)


def _ranks_meet(parallel: Any) -> bool:
    changing = (
        getattr(parallel, f"enable_{how}", False) for how in ("elastic_ep", "fault_tolerance")
    )
    return not any(changing) and parallel.distributed_executor_backend != "external_launcher"


def _has_specialised_decode(config: Any) -> bool:
    """vLLM has two switches for it, and sets each from the other only as it builds the config."""
    additional = config.additional_config if isinstance(config.additional_config, dict) else {}
    by_flag = getattr(getattr(config, "kernel_config", None), "monokernel", False)
    return bool(by_flag) or additional.get("decode_backend") == "latency_specialized"


def _draft_inherits(config: Any) -> bool:
    """Model runner V1 withholds the flag from a draft that could have named its own."""
    return not hasattr(config.speculative_config, "attention_backend") or uses_runner_v2(config)


def _heeds_draft_backend(config: Any) -> bool:
    """Model runner V2 learnt to, well after V1."""
    return hasattr(config.speculative_config, "apply_draft_overrides") or not _draft_inherits(
        config
    )


def uses_runner_v2(config: Any) -> bool:
    from vllm import envs

    return getattr(config, "use_v2_model_runner", getattr(envs, "VLLM_USE_V2_MODEL_RUNNER", True))


def _is_interleaved(config: Any) -> bool:
    parallel, transfer = config.parallel_config, config.kv_transfer_config
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size == 1:
        return False
    # From 0.35, NIXL deals out whole blocks unless the user has named a size.
    automatic = getattr(parallel, "_allow_auto_resolve_cp_interleave_size", False)
    by_nixl = automatic and transfer and parallel.decode_context_parallel_size > 1
    by_nixl = by_nixl and transfer.has_connector("NixlConnector")
    return bool(by_nixl) or parallel.cp_kv_cache_interleave_size > 1


def _module_of(model: Any) -> str:
    """Name the module of the model's class, without importing it."""
    entry = model.registry.models.get(model.architecture)
    return getattr(entry, "module_name", None) or getattr(entry, "model_cls", object).__module__


def _setting(config: Any, name: str) -> Any:
    try:
        return getattr(config, name, None)
    except RuntimeError:  # transformers 5, for a setting that differs between layers
        return None


def is_shrunk(config: Any) -> bool:
    """Tell whether the user has made the target smaller than its draft expects, on purpose."""
    from vllm.transformers_utils.config import get_config

    model = config.speculative_config.target_model_config
    if config.load_config.load_format == "dummy":
        return True
    if not model.hf_overrides:
        return False
    # Overrides may be nested, aliased or a function, so only the saved config shows their effect.
    saved = get_config(
        model.hf_config_path or model.model,
        model.trust_remote_code,
        model.revision,
        model.code_revision,
        model.config_format,
    )
    depth = getattr(saved.get_text_config(), "num_hidden_layers", 0)
    return model.get_total_num_hidden_layers() < depth
