"""EAGLE and Eagle3. Every vLLM process imports this, so the checks are imported when needed."""

from vllm_accel.findings import Finding
from vllm_accel.methods.base import Drafting, DraftPlan, Pairing, TakesAuxStates


class Eagle(Drafting):
    def plan_draft(self, pairing: Pairing) -> tuple[DraftPlan, list[Finding]]:
        from vllm_accel.methods import draft

        return draft.left_to_vllm(self, pairing)

    def why_no_window(self) -> None:
        return None


class Eagle3(Eagle, TakesAuxStates):
    def plan_draft(self, pairing: Pairing) -> tuple[DraftPlan, list[Finding]]:
        from vllm_accel.methods.eagle import fit

        return fit.plan_draft(self, pairing)
