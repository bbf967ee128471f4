from typing import Any

from vllm_accel import methods
from vllm_accel.methods.eagle import fields
from vllm_accel.patching import Consequence, Fix, Original, Speculation, wraps

MAP = "draft_id_to_target_id"


class WholeVocabularyMap(Fix):
    """Loads a draft that has a `d2t` although its vocabulary is not pruned, as the original EAGLE
    writes them. vLLM 0.35 makes room for the map only in a pruned draft, and fails on the tensor.
    """

    module = "vllm.model_executor.models.utils"
    upstream = "https://github.com/SafeAILab/EAGLE/issues/222"
    without = Consequence.CRASH
    precautionary = True

    def required_by(self, speculation: Speculation) -> bool:
        trained = methods.used_by(speculation) in methods.TRAINED
        return trained and fields.has_whole_vocabulary(speculation.draft_fields)

    @wraps("process_eagle_weight", "model", "name", in_place=True)
    def then_make_room(self, notice: Original, model: Any, name: str) -> None:
        """Every draft class calls that function for each tensor, before it loads any."""
        notice(model, name)
        if name == MAP and getattr(model, MAP, False) is None:
            import torch

            device = next(model.parameters()).device
            offsets = torch.zeros(model.config.draft_vocab_size, dtype=torch.long, device=device)
            setattr(model, MAP, torch.nn.Parameter(offsets, requires_grad=False))
