"""What vllm-ascend itself refuses as it starts, for `check` to say of a card that is absent.

On the card, vllm-ascend's own code has the last word, so these rules stop no server.
"""

from functools import partial

from vllm_accel import methods
from vllm_accel.compat.configs import Fields, Parallel
from vllm_accel.compat.version import Span
from vllm_accel.plan.rules import Rule
from vllm_accel.platforms.ascend.rules import CRASH, SOURCE, Engine

BEFORE_0_35, ONLY_0_23, FROM_0_35 = Span(fixed="0.24"), Span("0.23", "0.24"), Span(began="0.35")
V23, V35 = SOURCE.format("0.23.0.post1"), SOURCE.format("0.35.0rc1")
PREFILL, DECODE, BOTH = "kv_producer", "kv_consumer", "kv_both"
WITH_PREFILL_CONTEXT = (methods.MTP, methods.EAGLE3, *methods.BLOCK)


def _part(fields: Fields, name: str) -> Fields:
    return part if isinstance(part := fields.get(name), dict) else {}


def _has_unknown_settings(engine: Engine) -> str:
    unknown = engine.known_settings and engine.setup.additional.keys() - engine.known_settings
    return f"--additional-config has {', '.join(sorted(unknown))}." if unknown else ""


def _contradicts_its_connector(engine: Engine) -> str:
    transfer, parallel = engine.setup.transfer, engine.setup.parallel
    for side, role in (("prefill", PREFILL), ("decode", DECODE)):
        stated = _part(transfer.extra, side) if transfer.role in (role, BOTH) else {}
        for key, size in (("tp_size", parallel.tensor), ("dp_size", parallel.data)):
            if stated.get(key, size) != size:
                return f"The connector's {side}.{key} is not this server's, which is {size}."
    return ""


def _splits_heads_unevenly(engine: Engine) -> bool:
    sides = (_part(engine.setup.transfer.extra, side) for side in ("prefill", "decode"))
    prefill, decode = (side.get("tp_size", 1) for side in sides)
    numbers = isinstance(prefill, int) and isinstance(decode, int) and decode > 0
    return numbers and prefill % decode != 0 and not engine.setup.target.mla


def _interleaves_less_than_blocks(engine: Engine) -> bool:
    setup, target = engine.setup, engine.setup.target
    own_blocks = target.recurrent or "compress_ratios" in target.text_fields
    usual_blocks = (setup.prefix_caching or setup.chunked_prefill) and not own_blocks
    split = setup.parallel.decode_context * setup.parallel.prefill_context > 1
    return split and usual_blocks and setup.kv_connector and not setup.interleaved_cache


def _splits_sparse_context_in_part(engine: Engine) -> bool:
    parallel, fields = engine.setup.parallel, engine.setup.target.text_fields
    sparse = "index_topk" in fields and "compress_ratios" not in fields
    return (
        sparse and parallel.prefill_context == 1 and 1 < parallel.decode_context < parallel.tensor
    )


def _shards_layers_unevenly(engine: Engine) -> str:
    ranks, sizes = engine.setup.parallel.data, _part(engine.settings, "finegrained_tp_config")
    uneven = [name for name, n in sizes.items() if isinstance(n, int) and n > 1 and ranks % n]
    return f"{uneven[0]} does not divide {ranks} ranks." if uneven else ""


def _shards_deepseek_v4_too_far(engine: Engine) -> str:
    fields = engine.setup.target.text_fields
    by_experts = {256: 8, 384: 16}.get(fields.get("n_routed_experts", 0))
    limits = {"deepseek_v4": by_experts, "deepseek_v41": 8, "deepseek_v41_text": 8}
    most = limits.get(fields["model_type"])
    return f"This model allows {most}." if most and engine.setup.parallel.tensor > most else ""


def _uses_xlite(engine: Engine) -> bool:
    return bool(_part(engine.settings, "xlite_graph_config").get("enabled"))


def _drafts_unpadded_in_graphs(engine: Engine) -> bool:
    speculation = engine.speculation
    if not (speculation and methods.used_by(speculation).has_draft):
        return False
    return speculation.unpadded and not speculation.eager and "FULL" in engine.setup.graph_mode


_refused = partial(Rule[Engine], consequence=CRASH, certain=True)

RULES: tuple[Rule[Engine], ...] = (
    _refused(
        "vllm-ascend has no proposer for this method.",
        when=lambda engine: engine.method in ("mlp_speculator", "custom_class"),
        source=f"{V23}/spec_decode/__init__.py",
        way_out="Use MTP, Eagle3 or ngram.",
        id="ascend-method",
        vllm=BEFORE_0_35,
    ),
    _refused(
        "vllm-ascend has no proposer for this method.",
        when=lambda engine: engine.method in ("ngram_gpu", "extract_hidden_states"),
        source=f"{SOURCE.format('0.18.0')}/spec_decode/__init__.py",
        way_out="Use vllm-ascend 0.23 or later.",
        id="ascend-method",
        vllm=Span(fixed="0.19"),
    ),
    _refused(
        "On a 310P, vllm-ascend speculates only with MTP.",
        when=lambda engine: engine.method not in (None, "mtp"),
        source=f"{V35}/_310p/worker/v2/model_runner.py",
        way_out="Use the target's MTP head, or no speculation.",
        id="ascend-method",
        archs=("310P",),
        vllm=FROM_0_35,
    ),
    _refused(
        "Under prefill context parallelism, vllm-ascend has only MTP, Eagle3, DFlash and DSpark.",
        when=lambda engine: (
            engine.setup.parallel.prefill_context > 1
            and engine.speculation
            and methods.used_by(engine.speculation) not in WITH_PREFILL_CONTEXT
        ),
        source=f"{V35}/worker/v2/pcp_manager.py",
        way_out="Use one of those, or leave out --prefill-context-parallel-size.",
        id="ascend-method",
        vllm=FROM_0_35,
    ),
    *(
        _refused(
            "Xlite graphs allow no speculation on 0.18, one draft token on 0.23, and later no "
            "ngram, suffix or EAGLE.",
            when=when,
            source=f"{V35}/ascend_config.py",
            way_out="Change the speculation, or leave out xlite_graph_config.",
            id="ascend-method",
            vllm=releases,
        )
        for releases, when in (
            (Span(fixed="0.19"), lambda engine: _uses_xlite(engine) and engine.tokens),
            (ONLY_0_23, lambda engine: _uses_xlite(engine) and engine.tokens > 1),
            (
                FROM_0_35,
                lambda engine: (
                    _uses_xlite(engine)
                    and engine.method in ("ngram", "ngram_gpu", "suffix", "eagle", "dfly")
                ),
            ),
        )
    ),
    _refused(
        "vllm-ascend 0.23 has MTP across pipeline stages only on a prefill node.",
        when=lambda engine: (
            engine.method == "mtp"
            and engine.setup.parallel.pipeline > 1
            and engine.setup.transfer.role != PREFILL
        ),
        source=f"{V23}/platform.py",
        way_out="Use data parallelism in place of --pipeline-parallel-size, or vllm-ascend 0.35.",
        id="ascend-method",
        vllm=ONLY_0_23,
    ),
    _refused(
        "A draft in full graphs needs padded batches.",
        when=_drafts_unpadded_in_graphs,
        source=f"{V23}/spec_decode/llm_base_proposer.py",
        way_out="Leave out disable_padded_drafter_batch, or set the draft's enforce_eager.",
        id="ascend-method",
        vllm=ONLY_0_23,
    ),
    _refused(
        "vllm-ascend has no adaptive verification under context parallelism.",
        when=lambda engine: (
            engine.speculation
            and engine.speculation.adaptive
            and engine.setup.parallel.decode_context * engine.setup.parallel.prefill_context > 1
        ),
        source=f"{V35}/platform.py",
        way_out="Leave out enable_adaptive_verification.",
        id="ascend-method",
        vllm=FROM_0_35,
    ),
    _refused(
        "vllm-ascend has decode context parallelism only for MLA and for Qwen4's sparse attention.",
        when=lambda engine: (
            engine.setup.parallel.decode_context > 1
            and not engine.setup.target.mla
            and not engine.setup.target.architecture.startswith(("Qwen4", "DeepseekV41"))
            and "index_topk" not in engine.setup.target.text_fields
        ),
        source=f"{V35}/platform.py",
        way_out="Leave out --decode-context-parallel-size.",
        id="ascend-parallel",
        vllm=FROM_0_35,
    ),
    _refused(
        "vllm-ascend splits sparse MLA's context over all tensor-parallel ranks, or over none.",
        when=_splits_sparse_context_in_part,
        source=f"{V35}/platform.py",
        way_out="Set --decode-context-parallel-size to the tensor-parallel size.",
        id="ascend-parallel",
        vllm=Span(began="0.23"),
    ),
    _refused(
        "vllm-ascend 0.23 cannot have prefill context parallelism beside data parallelism.",
        when=lambda engine: (
            min(engine.setup.parallel.prefill_context, engine.setup.parallel.data) > 1
        ),
        source=f"{V23}/platform.py",
        way_out="Leave out one of them.",
        id="ascend-parallel",
        vllm=ONLY_0_23,
    ),
    _refused(
        "With a KV connector, context parallelism must deal out whole blocks.",
        when=_interleaves_less_than_blocks,
        source=f"{V23}/platform.py",
        way_out="Add --cp-kv-cache-interleave-size 128.",
        id="ascend-connector",
        vllm=BEFORE_0_35,
    ),
    _refused(
        "vllm-ascend needs kv_connector_extra_config to state the server's own parallel sizes.",
        when=_contradicts_its_connector,
        source=f"{V35}/utils.py",
        way_out="Make the two agree.",
        id="ascend-connector",
    ),
    _refused(
        "Without MLA, the prefill node's tp_size must be a multiple of the decode node's.",
        when=_splits_heads_unevenly,
        source=f"{V35}/ascend_config.py",
        way_out="Change a node's tensor-parallel size.",
        id="ascend-connector",
    ),
    _refused(
        "MooncakeConnectorV1 cannot have the role kv_both.",
        when=lambda engine: ("MooncakeConnectorV1", BOTH) in engine.setup.transfer.connectors,
        source=f"{V35}/platform.py",
        way_out="Use kv_producer on a prefill node, and kv_consumer on a decode node.",
        id="ascend-connector",
        vllm=FROM_0_35,
    ),
    _refused(
        "vllm-ascend cannot recompute a hybrid model's cache if it fails to load.",
        when=lambda engine: engine.setup.transfer.recomputes and engine.setup.target.recurrent,
        source=f"{V35}/platform.py",
        way_out="Leave out kv_load_failure_policy.",
        id="ascend-connector",
        vllm=Span(began="0.23"),
    ),
    _refused(
        "An Ascend 310P has no KV connectors.",
        when=lambda engine: engine.setup.kv_connector,
        source=f"{V35}/_310p",
        way_out="Leave out --kv-transfer-config.",
        id="ascend-connector",
        archs=("310P",),
    ),
    _refused(
        "vllm-ascend refuses settings that it does not know, and 0.35 has dropped some.",
        when=_has_unknown_settings,
        source=f"{V35}/ascend_config.py",
        way_out="Correct the name, or leave it out.",
        id="ascend-settings",
        vllm=Span("0.35", "0.36"),
    ),
    _refused(
        "FlashComm needs tensor parallelism, and for a model with experts, expert parallelism.",
        when=lambda engine: (
            engine.flashcomm
            and (
                engine.setup.parallel.tensor == 1
                or (engine.setup.target.experts and not engine.setup.parallel.expert)
            )
        ),
        source=f"{V23}/platform.py",
        way_out="Add what it needs, or switch FlashComm off.",
        id="ascend-parallel",
        vllm=BEFORE_0_35,
    ),
    _refused(
        "Each size in finegrained_tp_config must divide the data-parallel size.",
        when=_shards_layers_unevenly,
        source=f"{V35}/ascend_config.py",
        way_out="Change that size, or leave it out.",
        id="ascend-parallel",
    ),
    _refused(
        "vllm-ascend limits DeepSeek-V4's tensor-parallel size.",
        when=_shards_deepseek_v4_too_far,
        source=f"{V35}/platform.py",
        way_out="Use data parallelism for the other ranks.",
        id="ascend-parallel",
        vllm=FROM_0_35,
    ),
    _refused(
        "On a 310P, vllm-ascend has only tensor parallelism.",
        when=lambda engine: engine.setup.parallel != Parallel(engine.setup.parallel.tensor),
        source=f"{V35}/_310p/worker/v2/model_runner.py",
        way_out="Leave out the other kinds, expert parallelism among them.",
        id="ascend-parallel",
        archs=("310P",),
        vllm=FROM_0_35,
    ),
    _refused(
        "Only an A5 has an fp8 KV cache.",
        when=lambda engine: engine.setup.cache_dtype == "fp8",
        source=f"{V35}/platform.py",
        way_out="Leave out --kv-cache-dtype.",
        id="ascend-settings",
        archs=("310P", "A2", "A3", "A6"),
        vllm=FROM_0_35,
    ),
)
