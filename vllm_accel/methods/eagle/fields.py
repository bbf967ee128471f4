"""The fields of a draft's config.json that say what it is and which states it takes."""

from vllm_accel.compat.configs import Fields
from vllm_accel.methods.aux_layers import Claims

IDS_KEY = "eagle_aux_hidden_state_layer_ids"
COUNT_KEY = "num_aux_hidden_states"
NORM_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")

LLAMA, QWEN3 = "Eagle3LlamaForCausalLM", "Eagle3Qwen3ForCausalLM"
MLA = ("Eagle3DeepseekV2ForCausalLM", "Eagle3DeepseekV3ForCausalLM")
NEMO = "LlamaEagle3DraftModel"  # A Llama-style draft, by a name that vLLM lacks.
# The classes whose computation we know. A vendor's own draft class is left alone.
KNOWN = (
    LLAMA,
    "LlamaForCausalLMEagle3",
    "Eagle3MiniMaxM2ForCausalLM",
    "Eagle3Qwen2_5vlForCausalLM",
    "Eagle3Qwen3vlForCausalLM",
    QWEN3,
    *MLA,
)
DFLASH = "DFlashDraftModel"
# Other methods' classes that hold their tensors and their MLP as those do.
ALIKE = ("EagleLlamaForCausalLM", DFLASH, "DFlash2DraftModel", "Qwen3DSparkModel")


def architecture(config: Fields) -> str:
    """Name the class that vLLM looks up for this config, or nothing."""
    match config.get("architectures"):
        case [str(name), *_]:
            name = LLAMA if name == NEMO else name
            return name if name.startswith("Eagle3") or name.endswith("Eagle3") else f"Eagle3{name}"
    return ""


def is_built_as_draft(config: Fields) -> bool:
    """Tell whether a config that vLLM has parsed names a draft class that we know."""
    return any(name in KNOWN for name in config.get("architectures") or ())


def is_built_as_any_draft(config: Fields) -> bool:
    """Tell the same for the drafts of EAGLE, DFlash and DSpark too."""
    return any(name in (*KNOWN, *ALIKE) for name in config.get("architectures") or ())


def is_mla(config: Fields) -> bool:
    return architecture(config) in MLA


def activation(config: Fields) -> str:
    return config.get("hidden_act") or "silu"


def nested(config: Fields) -> Fields:
    inner = config.get("eagle_config")
    return inner if isinstance(inner, dict) else {}


def uses_aux_states(config: Fields) -> bool:
    return bool(nested(config).get("use_aux_hidden_state", True))


def has_whole_vocabulary(config: Fields) -> bool:
    return config.get("draft_vocab_size") in (None, config.get("vocab_size"))


def claims(config: Fields) -> Claims:
    inner = nested(config).get(IDS_KEY) if architecture(config) in KNOWN else None
    return Claims(_ids(config.get(IDS_KEY)), _ids(inner))


def state_count(config: Fields) -> int:
    """Count the states that the draft takes, as far as the config tells."""
    ids = _ids(config.get(IDS_KEY)) or _ids(nested(config).get(IDS_KEY))
    return config.get(COUNT_KEY) or len(ids) or 3


def _ids(value: object) -> tuple[int, ...]:
    return tuple(value) if isinstance(value, list | tuple) else ()
