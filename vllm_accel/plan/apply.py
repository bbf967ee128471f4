"""Writes a plan into vLLM's configs. Report mode leaves all of this out but `store`."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from vllm_accel.compat import lengths
from vllm_accel.methods import translation
from vllm_accel.methods.block.config import amendments
from vllm_accel.plan.plan import Plan

if TYPE_CHECKING:
    from vllm import EngineArgs
    from vllm.config import SpeculativeConfig, VllmConfig

# On the device config, which every copy of an engine's config shares and no cache key covers.
_ATTRIBUTE = "vllm_accel_plan"
_PLAIN_DATA = TypeAdapter(Plan)


def to_the_draft(
    plan: Plan, engine_args: "EngineArgs", create: Callable[[], "SpeculativeConfig"]
) -> "SpeculativeConfig":
    """Run `create`, vLLM's own step, so that it builds the draft's config as planned."""
    if plan.method and not getattr(engine_args, "spec_method", None):
        given = engine_args.speculative_config or {}
        engine_args.speculative_config = given | {"method": plan.method}
    with translation.reading(plan.draft.translation):
        speculative = create()
    draft = speculative.draft_model_config
    if plan.draft.translation and speculative.max_model_len is None:
        # vLLM takes the least of many fields, and would shorten the server to it.
        draft.max_model_len = speculative.target_model_config.max_model_len
    if plan.method and (trained := plan.draft.block_config):
        for name, value in amendments(trained, vars(draft.hf_config), plan.method).items():
            setattr(draft.hf_config, name, value)
    if plan.draft.named_as_mla and not draft.is_deepseek_mla:
        draft.hf_config.model.model_type = "deepseek_v3"  # vLLM's list lacks kimi_k2.
        draft.model_arch_config = draft.get_model_arch_config()
    return speculative


def to_the_lengths(plan: Plan, config: "VllmConfig") -> None:
    if plan.features.lengths:
        setattr(config.speculative_config, lengths.TABLE, lengths.table_for(plan.features.lengths))


def to_the_graphs(plan: Plan, config: "VllmConfig") -> None:
    if plan.added_graph_size:
        compilation = config.compilation_config
        sizes = sorted({*compilation.cudagraph_capture_sizes, plan.added_graph_size})
        compilation.cudagraph_capture_sizes = sizes
        compilation.max_cudagraph_capture_size = sizes[-1]


def to_the_engine(plan: Plan, config: "VllmConfig") -> None:
    """Write what belongs in the config. Workers take the backends and features from the plan."""
    store(plan, config)  # First, because nothing else here can fail.
    for name, value in plan.draft_fields.items():
        setattr(config.speculative_config.draft_model_config.hf_config, name, value)
    if plan.draft.cache_dtype:
        config.speculative_config.kv_cache_dtype = plan.draft.cache_dtype
    if plan.watching.turns_on_graph_stats:
        config.observability_config.cudagraph_metrics = True
    to_the_flag(plan, config)


def to_the_flag(plan: Plan, config: "VllmConfig") -> None:
    """Restore --attention-backend, which vllm-ascend clears each time that it sees a config."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    if plan.backend_flag:
        config.attention_config.backend = AttentionBackendEnum[plan.backend_flag]


def store(plan: Plan, config: "VllmConfig") -> None:
    """Leave the plan in the config as plain data, which a worker without us can unpickle too."""
    setattr(config.device_config, _ATTRIBUTE, _PLAIN_DATA.dump_python(plan, mode="json"))


def plan_of(config: "VllmConfig") -> Plan | None:
    """Return the plan that was stored in this config, in any process."""
    stored = getattr(config.device_config, _ATTRIBUTE, None)
    return _PLAIN_DATA.validate_python(stored) if stored else None
