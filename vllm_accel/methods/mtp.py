"""Multi-token prediction, whose draft is a head in the target's checkpoint."""

from vllm_accel.methods.base import Drafting


class Mtp(Drafting):
    usual_length = 1
    # A head is trained with its target, on the same text: DeepSeek-V3's report has 85% to 90%.
    collapsed_below = 0.25

    def why_no_window(self) -> None:
        return None
