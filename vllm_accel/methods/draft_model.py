"""A smaller language model as the draft. vLLM reads and checks its checkpoint."""

from vllm_accel.methods.base import Drafting


class DraftModel(Drafting):
    def model_tag(self) -> str:
        return "draft_model"
