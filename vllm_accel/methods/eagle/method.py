"""EAGLE and Eagle3. Every vLLM process imports this, so the checks are imported when needed."""

from vllm_accel.checkpoint.sources import Source
from vllm_accel.findings import Finding
from vllm_accel.methods.base import Drafting, DraftPlan, Opener, Pairing, TakesAuxStates
from vllm_accel.methods.draft import Draft, left_to_vllm


class Eagle(Drafting):
    def plan_draft(self, pairing: Pairing) -> tuple[DraftPlan, list[Finding]]:
        return left_to_vllm(self, pairing)

    def why_no_window(self) -> None:
        return None


class Eagle3(Eagle, TakesAuxStates):
    def read(self, draft: Draft, source: Source, target: Opener) -> Draft | None:
        from vllm_accel.methods.eagle import reader

        return reader.read(draft, source, target)

    def plan_draft(self, pairing: Pairing) -> tuple[DraftPlan, list[Finding]]:
        from vllm_accel.methods.eagle import fit

        return fit.plan_draft(self, pairing)
