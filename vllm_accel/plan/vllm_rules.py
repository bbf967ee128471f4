"""What vLLM's configs accept under speculation, and its workers then refuse, on any card."""

from collections.abc import Iterator
from dataclasses import dataclass

from vllm_accel import methods
from vllm_accel.compat import switches
from vllm_accel.compat.configs import Fields, Setup, Speculation
from vllm_accel.compat.version import Span
from vllm_accel.findings import Consequence, Finding
from vllm_accel.methods.eagle import fields
from vllm_accel.plan.rules import Rule, findings

SOURCE = "https://github.com/vllm-project/vllm/blob/v{}.0/vllm/{}"
PROPOSER = SOURCE.format("0.23", "v1/spec_decode/llm_base_proposer.py")
SPECULATOR = SOURCE.format("0.36", "v1/worker/gpu/spec_decode/speculator.py")
RUNNER_V1 = Span(fixed="0.24")  # Later releases of that runner were not read.
# Here a rule's `archs` are vendors. vllm-ascend has its own code for the rules that name these.
VLLMS_WORKERS = ("rocm", "host")

MASK_TOKENS = ("pard_token", "ptd_token_id", "mask_token_id", "dflash_config")
WITH_LOCAL_ARGMAX_IN_V1 = ("EagleLlama4ForCausalLM", "Gemma4MTPModel")
WITHOUT_LOCAL_ARGMAX_IN_V2 = ("DeepSeekMTPModel", "Glm4MoeMTPModel", "Qwen3NextMTP")


@dataclass(frozen=True)
class Engine:
    setup: Setup
    speculation: Speculation

    @property
    def method(self) -> methods.Method:
        return methods.used_by(self.speculation)

    @property
    def drafts_in_v1(self) -> bool:
        return self.method.has_draft and not self.setup.runner_v2

    @property
    def adds_input_slots(self) -> bool:
        """Whether model runner V1's draft takes more tokens than the target has just run."""
        return self.drafts_in_v1 and (self.speculation.slots > 0 or self.method in methods.BLOCK)

    @property
    def draft_class(self) -> str:
        return self.speculation.draft.architecture if self.speculation.draft else ""

    @property
    def draft_rope(self) -> Fields:
        draft = self.speculation.draft
        return (draft and draft.text_fields.get("rope_parameters")) or {}


def _heads_do_not_split(engine: Engine) -> str:
    """vLLM checks only the query heads, and only for draft_tensor_parallel_size ranks."""
    draft, ranks = engine.speculation.draft, engine.setup.parallel.tensor
    if not (draft and draft.heads and fields.is_built_as_draft(draft.fields)):
        return ""
    kv_heads = 1 if fields.is_mla(draft.fields) else draft.kv_heads
    if draft.heads % ranks or max(kv_heads, ranks) % min(kv_heads, ranks):
        return f"The draft has {draft.heads} heads and {kv_heads} KV heads, on {ranks} ranks."
    return ""


def _lacks_local_argmax(engine: Engine) -> bool:
    if engine.setup.release in RUNNER_V1:  # There, model runner V2 ignores the setting.
        return engine.drafts_in_v1 and engine.draft_class not in WITH_LOCAL_ARGMAX_IN_V1
    return (
        engine.setup.release in Span(began="0.35")
        and engine.draft_class in WITHOUT_LOCAL_ARGMAX_IN_V2
    )


def _keeps_its_own_head(engine: Engine) -> bool:
    """A pruned vocabulary proves it. Any other head may turn out to equal the target's."""
    rows = engine.speculation.draft_fields.get("draft_vocab_size")
    return engine.method is methods.EAGLE3 and bool(rows) and rows != engine.setup.target.vocab_size


def _extracts_wrongly(engine: Engine) -> bool:
    speculation = engine.speculation
    unpadded = speculation.unpadded and not engine.setup.runner_v2
    sampled = speculation.samples_drafts and engine.setup.runner_v2
    extracts = speculation.method == "extract_hidden_states"
    return extracts and (speculation.tokens != 1 or unpadded or sampled)


RULES: tuple[Rule[Engine], ...] = (
    Rule(
        "A draft model, or a draft that drafts in parallel, needs padded batches.",
        Consequence.CRASH,
        lambda engine: engine.adds_input_slots and engine.speculation.unpadded,
        PROPOSER,
        "Leave disable_padded_drafter_batch out.",
        id="draft-unpadded",
        vllm=RUNNER_V1,
        certain=True,
    ),
    Rule(
        "A draft model, or a draft that drafts in parallel, cannot have M-RoPE.",
        Consequence.CRASH,
        lambda engine: engine.adds_input_slots and "mrope_section" in engine.draft_rope,
        PROPOSER,
        "Use a draft for text alone, or another method.",
        id="draft-multimodal",
        vllm=RUNNER_V1,
        certain=True,
    ),
    Rule(
        "On vLLM 0.18, such a draft cannot serve a multimodal target.",
        Consequence.CRASH,
        lambda engine: engine.adds_input_slots and engine.setup.target.multimodal,
        SOURCE.format("0.18", "v1/spec_decode/eagle.py"),
        "Pass --language-model-only, or use vLLM 0.23 or later.",
        id="draft-multimodal",
        vllm=Span(fixed="0.19"),
        certain=True,
    ),
    Rule(
        "parallel_drafting is set, but the draft's config has no pard_token.",
        Consequence.CRASH,
        lambda engine: (
            engine.drafts_in_v1
            and engine.speculation.parallel_drafting
            and engine.method not in methods.WITH_AUX_STATES  # Their own checks say more.
            and engine.speculation.draft_fields.keys().isdisjoint(MASK_TOKENS)
        ),
        PROPOSER,
        "Leave parallel_drafting out.",
        id="draft-not-parallel",
        vllm=RUNNER_V1,
        certain=True,
    ),
    Rule(
        "A draft model needs as many tensor-parallel ranks as its target.",
        Consequence.CRASH,
        lambda engine: (
            engine.drafts_in_v1
            and engine.method is methods.DRAFT_MODEL
            and engine.speculation.draft_tensor_parallel != engine.setup.parallel.tensor
        ),
        SOURCE.format("0.23", "v1/spec_decode/draft_model.py"),
        "Leave draft_tensor_parallel_size out.",
        id="draft-tensor-parallel",
        vllm=RUNNER_V1,
        certain=True,
    ),
    Rule(
        "vLLM splits an Eagle3 draft over all tensor-parallel ranks, which its heads must allow.",
        Consequence.CRASH,
        _heads_do_not_split,
        SOURCE.format("0.36", "model_executor/models/llama.py"),
        "Use another --tensor-parallel-size.",
        id="draft-tensor-parallel",
        archs=VLLMS_WORKERS,
        certain=True,
    ),
    Rule(
        "This draft's class does not support use_local_argmax_reduction.",
        Consequence.CRASH,
        lambda engine: engine.speculation.local_argmax and _lacks_local_argmax(engine),
        SPECULATOR,
        "Leave that setting out.",
        id="draft-local-argmax",
        archs=VLLMS_WORKERS,
        certain=True,
    ),
    Rule(
        "use_local_argmax_reduction cannot sample a probabilistic draft.",
        Consequence.CRASH,
        lambda engine: (
            engine.speculation.local_argmax
            and engine.speculation.samples_drafts
            and engine.method.has_draft
        ),
        SPECULATOR,
        "Leave one of them out.",
        id="draft-local-argmax",
        vllm=Span(began="0.35"),
        certain=True,
    ),
    Rule(
        "draft_lm_head_quantization needs a draft that shares the target's 16-bit head.",
        Consequence.CRASH,
        lambda engine: (
            engine.speculation.head_quantization
            and engine.method in methods.EAGLES
            and (_keeps_its_own_head(engine) or engine.setup.target.dtype == "float32")
        ),
        SOURCE.format("0.36", "v1/worker/gpu/spec_decode/eagle/utils.py"),
        "Leave that setting out.",
        id="draft-head-quantization",
        certain=True,
    ),
    Rule(
        "A block draft with a sliding window cannot split its context over ranks.",
        Consequence.CRASH,
        lambda engine: (
            engine.method in methods.BLOCK
            and engine.speculation.draft_windowed
            and engine.speculation.draft_decode_context > 1
        ),
        SOURCE.format("0.36", "v1/worker/gpu/spec_decode/dflash/speculator.py"),
        "Leave draft_decode_context_parallel_size out.",
        id="draft-context-parallel",
        certain=True,
    ),
    Rule(
        "extract_hidden_states takes one speculative token, greedy drafts and padded batches.",
        Consequence.CRASH,
        _extracts_wrongly,
        SOURCE.format("0.36", "v1/worker/gpu/spec_decode/extract_hidden_states.py"),
        "Set num_speculative_tokens to 1, and leave the other settings out.",
        id="extraction-settings",
        certain=True,
    ),
    Rule(
        "Gated DeltaNet layers cannot verify draft tokens batch-invariantly.",
        Consequence.CRASH,
        lambda engine: (
            switches.BATCH_INVARIANT in engine.setup.switches
            and engine.setup.target.recurrent
            and "linear_num_key_heads" in engine.setup.target.text_fields
        ),
        SOURCE.format("0.36", "model_executor/layers/mamba/gdn/qwen_gdn_linear_attn.py"),
        f"Unset {switches.BATCH_INVARIANT}.",
        id="batch-invariance",
        archs=VLLMS_WORKERS,
        vllm=Span(began="0.23"),
        certain=True,
    ),
    Rule(
        "On vLLM 0.18, Exaone's MTP head has no prefix caching.",
        Consequence.CRASH,
        lambda engine: engine.draft_class == "ExaoneMoeMTP" and engine.setup.prefix_caching,
        SOURCE.format("0.18", "model_executor/models/exaone_moe_mtp.py"),
        "Pass --no-enable-prefix-caching, or use vLLM 0.23 or later.",
        id="mtp-prefix-caching",
        vllm=Span(fixed="0.19"),
        certain=True,
    ),
    Rule(
        "On vLLM 0.18, model runner V2 has only EAGLE, Eagle3 and MTP.",
        Consequence.CRASH,
        lambda engine: (
            engine.setup.runner_v2 and engine.method not in (*methods.EAGLES, methods.MTP)
        ),
        SOURCE.format("0.18", "v1/worker/gpu/spec_decode/__init__.py"),
        "Unset VLLM_USE_V2_MODEL_RUNNER.",
        id="runner-method",
        archs=VLLMS_WORKERS,
        vllm=Span(fixed="0.19"),
        certain=True,
    ),
    Rule(
        "Elastic expert parallelism cannot balance the experts of DeepSeek's MTP head.",
        Consequence.CRASH,
        lambda engine: (
            engine.speculation.elastic_experts and engine.draft_class == "DeepSeekMTPModel"
        ),
        SOURCE.format("0.36", "v1/worker/gpu/eplb_utils.py"),
        'Leave --enable-elastic-ep out or, from vLLM 0.35, set "draft_enable_eplb": false.',
        id="draft-elastic-experts",
        archs=VLLMS_WORKERS,
        certain=True,
    ),
    Rule(
        "Model runner V1 takes no custom logits processors beside speculation.",
        Consequence.CRASH,
        lambda engine: engine.setup.logits_processors and not engine.setup.runner_v2,
        SOURCE.format("0.23", "v1/sample/logits_processor/__init__.py"),
        "Leave --logits-processors out, or use vLLM 0.35 or later.",
        id="logits-processors",
        vllm=RUNNER_V1,
        certain=True,
    ),
)


def refusals(setup: Setup, vendor: str) -> Iterator[Finding]:
    if setup.speculation:
        yield from findings(RULES, Engine(setup, setup.speculation), vendor, setup.release)
