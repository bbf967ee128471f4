"""Limits of Ascend's chips that vllm-ascend meets only after the weights have loaded, if at all."""

from dataclasses import dataclass, field

from vllm_accel import methods
from vllm_accel.compat import switches
from vllm_accel.compat.configs import Fields, Model, Setup, Speculation
from vllm_accel.compat.version import Span
from vllm_accel.findings import Consequence
from vllm_accel.methods.eagle import fields
from vllm_accel.plan.rules import Rule

WRONG_OUTPUT, CRASH, LESS_SPEED = (
    Consequence.WRONG_OUTPUT,
    Consequence.CRASH,
    Consequence.LESS_SPEED,
)

ISSUES = "https://github.com/vllm-project/vllm-ascend/issues"
SOURCE = "https://github.com/vllm-project/vllm-ascend/blob/v{}/vllm_ascend"
MAX_SPECULATIVE_TOKENS = 15
MAX_RECURRENT_TOKENS = 7
WITHOUT_A_PORT = ("XPressSpeculator", "Inkling2DSparkSpeculator")


@dataclass(frozen=True)
class Engine:
    """One engine's config, with vllm-ascend's switches and what the plan has decided."""

    setup: Setup
    backend: str | None = None
    """The target's."""
    chip: str = ""
    runner_v1: bool = True
    settings: Fields = field(default_factory=dict)
    """Those in force, from --additional-config and from variables."""
    known_settings: frozenset[str] = frozenset()
    """Empty where any name is allowed, or where the card is here to say."""
    rotated: bool = False
    """Whether ModelSlim has rotated the target (QuaRot)."""

    @property
    def speculation(self) -> Speculation | None:
        return self.setup.speculation

    def setting(self, path: str) -> object:
        """Return a setting by its dotted path, or None. vllm-ascend reads "false" as False."""
        value: object = self.settings
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return False if str(value).lower() in ("false", "0") else value

    @property
    def flashcomm(self) -> bool:
        """Shared-expert data parallelism switches it on too."""
        parallel = self.setup.parallel
        shared = self.settings.get("enable_shared_expert_dp") and parallel.tensor > 1
        return bool(self.settings.get("enable_flashcomm1") or (shared and parallel.expert))

    @property
    def method(self) -> str | None:
        return self.speculation.method if self.speculation else None

    @property
    def tokens(self) -> int:
        return self.speculation.tokens if self.speculation else 0

    @property
    def draft(self) -> Model | None:
        return self.speculation.draft if self.speculation else None

    @property
    def eagle3_draft(self) -> Model | None:
        return self.draft if methods.used_by(self.speculation) is methods.EAGLE3 else None

    @property
    def draft_is_mla(self) -> bool:
        """vLLM's config does not see the MLA of every draft: Kimi's, for one."""
        draft = self.draft
        return draft is not None and (draft.mla or fields.is_mla(draft.fields))

    @property
    def dense_eagle3_draft(self) -> Model | None:
        return None if self.draft_is_mla else self.eagle3_draft

    @property
    def rotates_the_draft(self) -> bool:
        draft = self.draft
        known = self.eagle3_draft and draft and fields.architecture(draft.fields) in fields.KNOWN
        dflash = draft and draft.architecture == fields.DFLASH and not draft.quantization
        return self.rotated and bool(known or dflash)

    @property
    def draft_ranks(self) -> int:
        chosen = self.speculation.draft_tensor_parallel if self.speculation else None
        return chosen or self.setup.parallel.tensor


def _in_bfloat16(engine: Engine) -> str:
    models = {"target": engine.setup.target, "draft": engine.draft}
    roles = [role for role, model in models.items() if model and model.dtype == "bfloat16"]
    return f"The {' and the '.join(roles)} would run in bfloat16." if roles else ""


def _with_mla(engine: Engine) -> str:
    role = "target" if engine.setup.target.mla else "draft" if engine.draft_is_mla else ""
    return role and f"The {role} uses MLA."


def _outgrows_its_window(engine: Engine) -> str:
    """The operator that serves a model with sinks does heed the window."""
    target = engine.setup.target
    kinds = target.text_fields.get("layer_types") or ["sliding_attention"]
    windowed = "sliding_attention" in kinds and target.text_fields["model_type"] != "gpt_oss"
    if windowed and target.window and target.window < target.max_length:
        return f"The target has a window of {target.window:,} tokens, and requests may be longer."
    return ""


def _keeps_large_blocks(engine: Engine) -> bool:
    """With prefix caching or chunked prefill, vllm-ascend sets the block size to 128 itself."""
    setup = engine.setup
    corrected = setup.prefix_caching or setup.chunked_prefill
    dense = not (setup.target.mla or setup.target.recurrent)
    return dense and not corrected and (setup.block_size or 0) > 128


def _splits_context_too_far(engine: Engine) -> str:
    draft, parts = engine.dense_eagle3_draft, engine.setup.parallel.decode_context
    if not draft or parts == 1:
        return ""
    copies, group = engine.draft_ranks // draft.kv_heads, (draft.heads or 0) // draft.kv_heads
    fits = parts <= copies and group % parts == 0
    return "" if fits else f"The draft's {draft.kv_heads} KV heads do not allow {parts} parts."


def _has_no_flashcomm_graphs(engine: Engine) -> str:
    """FlashComm is sequence parallelism to vLLM, which then finds no graph size."""
    ranks = engine.setup.parallel.tensor
    fitting = [n - 1 for n in range(2, MAX_SPECULATIVE_TOKENS + 2) if not (n % ranks and ranks % n)]
    graphs = engine.setup.graph_mode == "FULL_DECODE_ONLY"
    if engine.flashcomm and graphs and engine.runner_v1 and engine.tokens not in (0, *fitting):
        lengths = ", ".join(map(str, fitting))
        return f"num_speculative_tokens is {engine.tokens}, but {ranks} ranks allow {lengths}."
    return ""


def _key_widths(engine: Engine) -> tuple[int, int]:
    """The width of a hybrid target's keys on a rank, and of its dense draft's. Else zeros."""
    target, draft = engine.setup.target, engine.dense_eagle3_draft
    if not (draft and engine.runner_v1 and target.recurrent) or target.mla:
        return 0, 0
    target_width = target.heads_on_a_rank(engine.setup.parallel).kv * target.head_size
    return target_width, max(draft.kv_heads // engine.draft_ranks, 1) * draft.head_size


def _has_wider_keys(engine: Engine) -> str:
    target, draft = _key_widths(engine)
    return f"The draft's keys are {draft} wide, and the target's {target}." * (draft > target)


def _has_narrower_keys(engine: Engine) -> str:
    target, draft = _key_widths(engine)
    zeroed = engine.tokens > 1 and draft < target
    return f"The draft's keys are {draft} wide, and the target's {target}." * zeroed


def _has_another_rope(engine: Engine) -> bool:
    """Compare the numbers alone, because one kind of scaling goes by several names."""

    def numbers(model: Model) -> dict[str, float]:
        parameters = model.text_fields.get("rope_parameters") or {}
        return {name: value for name, value in parameters.items() if isinstance(value, int | float)}

    target, draft = engine.setup.target, engine.eagle3_draft
    return bool(draft and target.mla and engine.draft_is_mla and numbers(draft) != numbers(target))


def _cannot_follow_the_rotation(engine: Engine) -> str:
    if not (engine.draft and engine.eagle3_draft and engine.rotates_the_draft):
        return ""
    config = engine.draft.fields
    llama = fields.architecture(config) not in (*fields.MLA, fields.QWEN3)
    obstacles = {
        "takes the target's final state": not fields.uses_aux_states(config),
        "has both norm_before_fc and fc_norm": config.get("norm_before_fc")
        and config.get("fc_norm"),
        "takes other than the three states that vllm-ascend rotates": llama
        and fields.state_count(config) != 3,
    }
    return next((f"The draft {obstacle}." for obstacle, holds in obstacles.items() if holds), "")


def _verifies_in_an_unknown_way(engine: Engine) -> str:
    setup, speculation = engine.setup, engine.speculation
    ways = {
        'rejection_sample_method is "fly".': speculation and speculation.verification == "fly",
        "Watermarking is on.": speculation and setup.watermarked,
        f"{switches.FP64} is on.": speculation and switches.FP64 in setup.switches,
    }
    return next((way for way, used in ways.items() if used), "")


def _lacks_its_speculator(engine: Engine) -> bool:
    speculation = engine.speculation
    if speculation and speculation.speculator == "LiLiCorrSpeculator":
        return not (speculation.eager or speculation.prefill_only)
    return bool(speculation and speculation.speculator in WITHOUT_A_PORT)


def _shares_a_plan_with_the_target(setup: Setup) -> bool:
    """Layers with as many heads and the same cache share one plan, which has one window."""
    speculation, target = setup.speculation, setup.target
    if not (speculation and speculation.draft) or speculation.draft_windowed:
        return False
    draft = speculation.draft
    alike = draft.heads_on_a_rank(setup.parallel) == target.heads_on_a_rank(setup.parallel)
    return alike and target.architecture == "Qwen3ForCausalLM" and setup.backend != "ASCEND"


WINDOW_RULES: tuple[Rule[Setup], ...] = (
    Rule(
        "needs the same window for the draft as for the target",
        CRASH,
        _shares_a_plan_with_the_target,
        f"{SOURCE.format('0.35.0rc1')}/attention/fa_v1.py",
        backends=("ASCEND_FA",),
        certain=True,
    ),
    Rule(
        "has no sliding window",
        CRASH,
        lambda setup: True,
        f"{SOURCE.format('0.35.0rc1')}/attention/fa3_v1.py",
        backends=("FLASH_ATTN",),
        certain=True,
    ),
)
"""For a draft's layer that has a window."""

RULES: tuple[Rule[Engine], ...] = (
    Rule(
        "An Ascend 310P has no bfloat16.",
        CRASH,
        _in_bfloat16,
        f"{SOURCE.format('0.35.0rc1')}/_310p",
        "Pass --dtype float16.",
        id="ascend-310p-bfloat16",
        archs=("310P",),
        certain=True,
    ),
    Rule(
        "An Ascend 310P has no backend for MLA.",
        CRASH,
        _with_mla,
        f"{SOURCE.format('0.35.0rc1')}/_310p",
        "Use an A2 or a later chip, or a model with ordinary attention.",
        id="ascend-310p-mla",
        archs=("310P",),
        certain=True,
    ),
    Rule(
        f"Ascend's fused attention verifies at most {MAX_SPECULATIVE_TOKENS} draft tokens.",
        CRASH,
        lambda engine: (
            engine.tokens > MAX_SPECULATIVE_TOKENS
            and engine.backend != "ASCEND_FA3"
            and f"num_speculative_tokens is {engine.tokens}."
        ),
        f"{SOURCE.format('0.35.0rc1')}/attention/attention_v1.py",
        f"Set it to {MAX_SPECULATIVE_TOKENS} or fewer.",
        id="ascend-draft-length",
        certain=True,
    ),
    Rule(
        f"The 310P's Gated DeltaNet kernel skips a step with more than {MAX_RECURRENT_TOKENS} "
        "draft tokens, which gives wrong output.",
        WRONG_OUTPUT,
        lambda engine: (
            engine.tokens > MAX_RECURRENT_TOKENS
            and "linear_num_key_heads" in engine.setup.target.text_fields
            and engine.setup.target.recurrent
        ),
        "https://github.com/vllm-project/vllm-ascend/pull/11236",
        f"Set num_speculative_tokens to {MAX_RECURRENT_TOKENS} or fewer.",
        id="ascend-draft-length",
        archs=("310P",),
        vllm=Span(began="0.23"),
    ),
    Rule(
        f"GLM-5's linear attention verifies at most {MAX_RECURRENT_TOKENS} draft tokens.",
        CRASH,
        lambda engine: (
            engine.tokens > MAX_RECURRENT_TOKENS
            and engine.setup.target.architecture.startswith("Glm5Next")
        ),
        f"{SOURCE.format('0.35.0rc1')}/models/glm5next/kda.py",
        f"Set num_speculative_tokens to {MAX_RECURRENT_TOKENS} or fewer.",
        id="ascend-draft-length",
    ),
    Rule(
        "vllm-ascend 0.18 gives wrong output past a sliding window, which it ignores in prefill.",
        WRONG_OUTPUT,
        _outgrows_its_window,
        f"{SOURCE.format('0.18.0')}/attention/attention_v1.py",
        "Use vllm-ascend 0.23 or later, or set --max-model-len to the window.",
        id="ascend-window-ignored",
        vllm=Span(fixed="0.19"),
    ),
    Rule(
        "This vllm-ascend misreads blocks of more than 128 tokens, which gives wrong output.",
        WRONG_OUTPUT,
        _keeps_large_blocks,
        f"{SOURCE.format('0.23.0.post1')}/attention/attention_v1.py",
        "Leave out --block-size.",
        id="ascend-block-size",
        archs=("A2", "A3", "A5"),
        vllm=Span("0.19", "0.35"),
    ),
    Rule(
        "vllm-ascend splits a draft's context only among the ranks that hold the same KV head.",
        CRASH,
        _splits_context_too_far,
        f"{SOURCE.format('0.23.0.post1')}/platform.py",
        "Use an MLA draft, or leave out --decode-context-parallel-size.",
        id="ascend-context-parallel",
        vllm=Span("0.23", "0.24"),
        certain=True,
    ),
    Rule(
        "vllm-ascend cannot vary the draft length under decode context parallelism.",
        CRASH,
        lambda engine: (
            engine.speculation
            and engine.speculation.scheduled
            and engine.setup.parallel.decode_context > 1
        ),
        f"{SOURCE.format('0.35.0rc1')}/platform.py",
        "Leave out num_speculative_tokens_per_batch_size, or --decode-context-parallel-size.",
        id="ascend-context-parallel",
        vllm=Span(began="0.35"),
        certain=True,
    ),
    Rule(
        "Under expert parallelism, vllm-ascend's Step3p5 layers give the draft no aux states.",
        CRASH,
        lambda engine: (
            engine.setup.target.architecture == "Step3p5ForCausalLM"
            and engine.setup.parallel.expert
            and engine.setup.parallel.tensor > 1
            and engine.setup.parallel.pipeline == 1
            and engine.speculation
            and methods.uses_aux_states(engine.speculation)
        ),
        f"{SOURCE.format('0.35.0rc1')}/patch/worker",
        "Leave out --enable-expert-parallel.",
        id="ascend-sharded-states",
        vllm=Span(began="0.35"),
    ),
    Rule(
        "With FlashComm and full graphs, one of num_speculative_tokens + 1 and the tensor-parallel "
        "size must divide the other.",
        CRASH,
        _has_no_flashcomm_graphs,
        f"{ISSUES}/14260",
        "Use one of those lengths, or switch FlashComm off.",
        id="ascend-flashcomm-graphs",
        vllm=Span(fixed="0.24"),
        certain=True,
    ),
    Rule(
        "vllm-ascend's MLA backend lacks the graphs that adaptive verification needs.",
        CRASH,
        lambda engine: (
            engine.speculation
            and engine.speculation.adaptive
            and engine.setup.target.mla
            and not engine.setup.target.text_fields.get("index_topk")
        ),
        f"{SOURCE.format('0.35.0rc1')}/attention/mla_v1.py",
        "Leave out enable_adaptive_verification.",
        id="ascend-adaptive-verification",
    ),
    Rule(
        "vllm-ascend's rejection sampler has no FLy, watermarks or 64-bit noise.",
        CRASH,
        _verifies_in_an_unknown_way,
        f"{SOURCE.format('0.35.0rc1')}/worker/v2/spec_decode/rejection_sampler_utils.py",
        "Leave that setting out.",
        id="ascend-verification",
        archs=("A2", "A3", "A5", "A6"),
        vllm=Span(began="0.35"),
    ),
    Rule(
        "vllm-ascend runs no XPress or Inkling2 draft, and a LiLiCorr draft only eagerly.",
        CRASH,
        _lacks_its_speculator,
        f"{SOURCE.format('0.35.0rc1')}/worker/v2/spec_decode",
        "Use another draft or, for LiLiCorr, set enforce_eager in the speculative config.",
        id="ascend-speculator",
    ),
    Rule(
        "vllm-ascend 0.18 fails on the first request with an Eagle3 draft that uses MLA.",
        CRASH,
        lambda engine: engine.eagle3_draft and engine.draft_is_mla and engine.runner_v1,
        f"{SOURCE.format('0.18.0')}/spec_decode/eagle_proposer.py",
        "Use vllm-ascend 0.23, or a Llama-style draft.",
        id="ascend-mla-draft",
        vllm=Span(fixed="0.19"),
        certain=True,
    ),
    Rule(
        "This vllm-ascend cannot allocate a Llama-style draft's cache beside a sparse MLA target.",
        CRASH,
        lambda engine: (
            engine.dense_eagle3_draft
            and engine.runner_v1
            and "index_topk" in engine.setup.target.text_fields
            and "compress_ratios" not in engine.setup.target.text_fields
        ),
        f"{SOURCE.format('0.23.0.post1')}/worker/model_runner_v1.py",
        "Use vllm-ascend 0.35, or the target's own MTP.",
        id="ascend-sparse-target",
        vllm=Span(fixed="0.24"),
        certain=True,
    ),
    *(
        Rule[Engine](
            "This vllm-ascend needs a hybrid target's and its draft's cache pages to be one size.",
            CRASH,
            when,
            f"{SOURCE.format('0.23.0.post1')}/worker/model_runner_v1.py",
            "Use vllm-ascend 0.35, or a draft with the target's KV heads.",
            id="ascend-hybrid-pages",
            vllm=Span(began, "0.24"),
        )
        for when, began in ((_has_wider_keys, None), (_has_narrower_keys, "0.23"))
    ),
    Rule(
        "The draft's RoPE parameters are not the target's, but vllm-ascend keeps one rotary table "
        "for all MLA layers, so fewer draft tokens are accepted.",
        LESS_SPEED,
        _has_another_rope,
        f"{ISSUES}/6612",
        "Use a Llama-style draft, or an MLA draft with the target's parameters.",
        id="ascend-shared-rope",
    ),
    Rule(
        "With num_speculative_tokens_per_batch_size, steps can miss their captured graphs, and one "
        "report has throughput falling to a third.",
        LESS_SPEED,
        lambda engine: (
            engine.speculation and engine.speculation.scheduled and engine.setup.full_graphs
        ),
        f"{ISSUES}/16637",
        "Compare it with a fixed num_speculative_tokens.",
        id="ascend-missed-graphs",
    ),
    Rule(
        "The target is rotated (QuaRot), and such a draft cannot follow it.",
        LESS_SPEED,
        _cannot_follow_the_rotation,
        f"{SOURCE.format('0.23.0.post1')}/patch/worker/patch_draft_quarot.py",
        "Use another draft, or a target that is quantised without a rotation.",
        id="ascend-quarot-draft",
        certain=True,
    ),
    Rule(
        "The target is rotated (QuaRot), and vllm-ascend does not rotate an EAGLE draft.",
        LESS_SPEED,
        lambda engine: (
            engine.rotated
            and engine.draft
            and methods.used_by(engine.speculation) is methods.EAGLE
            and not engine.draft.quantization
        ),
        f"{ISSUES}/5974",
        "Unless the draft was rotated when it was made, none of its tokens is accepted. Use an "
        "Eagle3 draft, or a target that is quantised without a rotation.",
        id="ascend-quarot-draft",
    ),
)
