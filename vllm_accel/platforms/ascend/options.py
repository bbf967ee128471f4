"""What vllm-ascend demands of an engine that has one of its options on, for `check`.

On the card, vllm-ascend's own code has the last word, so these rules stop no server.
"""

from collections.abc import Callable
from typing import NamedTuple

from vllm_accel.compat import switches
from vllm_accel.compat.configs import Parallel
from vllm_accel.compat.version import EVERY_RELEASE, Span
from vllm_accel.plan.rules import Rule
from vllm_accel.platforms.ascend.refusals import (
    BEFORE_0_35,
    BOTH,
    DECODE,
    FROM_0_35,
    ONLY_0_23,
    PREFILL,
    V35,
)
from vllm_accel.platforms.ascend.rules import CRASH, Engine

ENGRAM, SHARDED_SAMPLING = "Engram", "--enable-batch-sharded-sampling"
KVPP_CONNECTORS = ("MooncakeConnectorV2", "MooncakePushConnector", "AscendStoreConnector")
PREEMPT_OFFLOAD = "PreemptOffloadConnector"
BALANCE, RECOMPUTE = "enable_balance_scheduling", "recompute_scheduler_enable"
OVERLAP, KVPP = "multistream_overlap_shared_expert", "enable_kvpp"
SPARSE_OFFLOAD, EXPERT_OFFLOAD = "sparse_kv_offload_config.enabled", "expert_offload_config.enabled"
OPROJ, LMHEAD, EMBEDDING, MLP, SHARED_EXPERT = (
    f"finegrained_tp_config.{layer}_tensor_parallel_size"
    for layer in ("oproj", "lmhead", "embedding", "mlp", "shared_expert")
)


class Need(NamedTuple):
    words: str
    is_met: Callable[[Engine], object]


def _is_on(engine: Engine, option: str) -> bool:
    """Tell whether a switch of vLLM's, or a setting of --additional-config, is in force."""
    setup, value = engine.setup, engine.setting(option)
    if option == ENGRAM:
        layers = setup.target.text_fields.get("engram_layer_ids")
        return setup.target.architecture == "DeepseekV41ForCausalLM" and bool(layers)
    if option == SHARDED_SAMPLING:
        return setup.sharded_sampling
    if option == KVPP and setup.parallel.tensor * setup.parallel.prefill_context == 1:
        return False
    if option.endswith("_size") and value == 1:
        return setup.release in BEFORE_0_35
    return option in setup.switches or bool(value)


def _on(option: str) -> Need:
    return Need(option, lambda engine: _is_on(engine, option))


def _off(option: str) -> Need:
    return Need(f"no {option}", lambda engine: not _is_on(engine, option))


def _role(*roles: str | None) -> Need:
    words = " or ".join(f"kv_role {role}" if role else "no KV connector" for role in roles)
    return Need(words, lambda engine: engine.setup.transfer.role in roles)


def _unsplit(*kinds: str) -> Need:
    words = f"no {' or '.join(kinds).replace('_', ' ')} parallelism"
    return Need(words, lambda engine: all(getattr(engine.setup.parallel, k) == 1 for k in kinds))


def _loaded_as(*formats: str) -> Need:
    words = f"--load-format {' or '.join(formats)}"
    return Need(words, lambda engine: engine.setup.load_format in formats)


def _has_connector(engine: Engine, name: str) -> bool:
    return name in dict(engine.setup.transfer.connectors)


def _is_sparse(engine: Engine) -> bool:
    fields = engine.setup.target.text_fields
    return "index_topk" in fields and "compress_ratios" not in fields


def _has_dense_mla(engine: Engine) -> bool:
    """vllm-ascend does not count a hybrid's indexer."""
    target = engine.setup.target
    return target.mla and (target.recurrent or not _is_sparse(engine))


def _has_connectors_for_kvpp(engine: Engine) -> bool:
    return all(
        name in KVPP_CONNECTORS and not (name.startswith("Mooncake") and role == DECODE)
        for name, role in engine.setup.transfer.connectors
    )


def _drafts_beside_offloaded_experts(engine: Engine) -> bool:
    speculation = engine.speculation
    return not speculation or (
        speculation.draft_in_target and speculation.eager and not speculation.adaptive
    )


def _option(option: str, releases: Span, *needs: Need) -> Rule[Engine]:
    def unmet(engine: Engine) -> str:
        lacking = [need.words for need in needs if not need.is_met(engine)]
        return f"This command must have {'; and '.join(lacking)}." if lacking else ""

    return Rule(
        f"Without that, vllm-ascend refuses {option}.",
        CRASH,
        lambda engine: _is_on(engine, option) and unmet(engine),
        f"{V35}/ascend_config.py",
        "Change the command, or leave that option out.",
        id="ascend-settings",
        vllm=releases,
        certain=True,
    )


ON_DECODE = _role(DECODE, BOTH)
EXPERTS = Need("a model with experts", lambda engine: engine.setup.target.experts)
GRAPHS = Need("graphs", lambda engine: engine.setup.graph_mode != "NONE")
IN_DECODE_GRAPHS = (
    GRAPHS,
    ON_DECODE,
    _unsplit("tensor", "prefill_context"),
    _on(RECOMPUTE),
    Need(PREEMPT_OFFLOAD, lambda engine: _has_connector(engine, PREEMPT_OFFLOAD)),
)

RULES = (
    _option(RECOMPUTE, EVERY_RELEASE, _role(PREFILL, DECODE)),
    _option(BALANCE, EVERY_RELEASE, _role(None, BOTH)),
    _option("layer_sharding", BEFORE_0_35, _role(PREFILL)),
    _option(
        "enable_kv_nz",
        EVERY_RELEASE,
        ON_DECODE,
        Need("dense MLA", _has_dense_mla),
    ),
    _option("xlite_graph_config.enabled", EVERY_RELEASE, _unsplit("pipeline")),
    _option("mix_placement", Span(began="0.23"), *map(_off, ("enable_shared_expert_dp", OVERLAP))),
    _option(
        "profiling_chunk_config.enabled",
        ONLY_0_23,
        Need("pipeline parallelism", lambda engine: engine.setup.parallel.pipeline > 1),
        _off(BALANCE),
    ),
    _option("enable_reduce_sample", ONLY_0_23, _off(LMHEAD), _role(None, DECODE, BOTH)),
    _option(
        "short_request_first_config.enabled",
        FROM_0_35,
        Need("--scheduling-policy fcfs", lambda engine: engine.setup.scheduling_policy == "fcfs"),
        _off("batch_job_sched_config.enabled"),
        _role(None, PREFILL, BOTH),
    ),
    _option(
        "dyntra_lb_config.enabled",
        FROM_0_35,
        _role(DECODE),
        Need("data parallelism", lambda engine: engine.setup.parallel.data > 1),
    ),
    _option(OPROJ, BEFORE_0_35, GRAPHS, ON_DECODE),
    _option(OPROJ, ONLY_0_23, _unsplit("tensor")),
    *(_option(size, ONLY_0_23, _on(RECOMPUTE)) for size in (OPROJ, EMBEDDING)),
    *(_option(size, FROM_0_35, *IN_DECODE_GRAPHS) for size in (OPROJ, MLP, SHARED_EXPERT)),
    *(_option(size, Span(began="0.23"), EXPERTS) for size in (OPROJ, LMHEAD, EMBEDDING, MLP)),
    *(_option(size, FROM_0_35, _unsplit("pipeline")) for size in (OPROJ, LMHEAD, EMBEDDING, MLP)),
    _option(
        LMHEAD,
        FROM_0_35,
        _off(SHARDED_SAMPLING),
        Need(
            "no use_local_argmax_reduction",
            lambda engine: not (engine.speculation and engine.speculation.local_argmax),
        ),
    ),
    _option(
        KVPP,
        FROM_0_35,
        _unsplit("decode_context"),
        Need(
            f"{' or '.join(KVPP_CONNECTORS)}, and no Mooncake decode node", _has_connectors_for_kvpp
        ),
        Need(
            "--enforce-eager or cudagraph_mode PIECEWISE",
            lambda engine: engine.setup.graph_mode in ("NONE", "PIECEWISE"),
        ),
        Need(
            "MLA without recurrent layers",
            lambda engine: engine.setup.target.mla and not engine.setup.target.recurrent,
        ),
    ),
    _option(
        switches.EPLB,
        FROM_0_35,
        *map(_off, (switches.OFFLOAD, switches.PREFETCH, switches.ELASTIC)),
    ),
    _option("eplb_config.expert_placement_path", FROM_0_35, _on(switches.EPLB)),
    _option(
        "eplb_config.mode",
        FROM_0_35,
        Need(
            "expert_placement_path, if it is static",
            lambda engine: (
                engine.setting("eplb_config.mode") != "static"
                or engine.setting("eplb_config.expert_placement_path")
            ),
        ),
    ),
    _option(
        ENGRAM,
        FROM_0_35,
        _off(switches.ELASTIC),
        _loaded_as("auto", "safetensors", "rfork", "dummy"),
        Need(
            "no decode context parallelism, except on a prefill node",
            lambda engine: (
                engine.setup.parallel.decode_context == 1 or engine.setup.transfer.role == PREFILL
            ),
        ),
    ),
    _option(
        SPARSE_OFFLOAD,
        FROM_0_35,
        Need("sparse MLA", _is_sparse),
        Need("a chip before the A5", lambda engine: engine.chip != "A5"),
        _unsplit("prefill_context", "decode_context", "pipeline"),
        Need(f"no {PREEMPT_OFFLOAD}", lambda engine: not _has_connector(engine, PREEMPT_OFFLOAD)),
        Need(
            "a decode node",
            lambda engine: (
                ON_DECODE.is_met(engine)
                or engine.setting("sparse_kv_offload_config.keep_device_kv_cache")
            ),
        ),
    ),
    _option(
        EXPERT_OFFLOAD,
        FROM_0_35,
        Need("an A5", lambda engine: engine.chip == "A5"),
        Need("one card", lambda engine: engine.setup.parallel == Parallel()),
        Need(
            "--enforce-eager or cudagraph_mode FULL_DECODE_ONLY",
            lambda engine: engine.setup.graph_mode in ("NONE", "FULL_DECODE_ONLY"),
        ),
        Need("an eager draft from the target's checkpoint", _drafts_beside_offloaded_experts),
        _role(None),
        _loaded_as("auto", "safetensors", "pt"),
        *map(
            _off, (switches.SLEEP, switches.LORA, switches.DBO, switches.OFFLOAD, switches.PREFETCH)
        ),
        *map(_off, ("mix_placement", "enable_force_eplb", OVERLAP, "rl_config.enabled")),
    ),
)
