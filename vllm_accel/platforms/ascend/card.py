"""What start-up needs to know of an Ascend NPU, here or absent."""

from collections.abc import Iterable

from vllm_accel.compat.configs import Model, Setup, Speculation
from vllm_accel.compat.version import Span, vllm_release
from vllm_accel.findings import Finding
from vllm_accel.platforms.ascend import limits
from vllm_accel.platforms.recorded import RecordedBackends
from vllm_accel.spec_decode.capture import targets
from vllm_accel.startup.card import Card
from vllm_accel.startup.device import Device

WITHOUT_A_RELAY = Span(fixed="0.23")
RELAYS_ONLY_A_MODELS_OWN_STATES = Span("0.23", "0.24")


class AscendCard(Card):
    def honours(self, flag: str) -> bool:
        """vllm-ascend ignores or handles vLLM's own names, and scripts rely on that."""
        return flag.startswith("ASCEND")

    def limits(self, setup: Setup, backend: str | None) -> Iterable[Finding]:
        return limits.findings(self.device.arch, setup, backend)

    def pipelines_drafts(self) -> bool:
        return vllm_release() not in WITHOUT_A_RELAY

    def relays_aux_states(self, speculation: Speculation) -> bool:
        if vllm_release() in RELAYS_ONLY_A_MODELS_OWN_STATES:
            return not targets.is_hooked(speculation.target.architecture)
        return self.pipelines_drafts()

    def dequantises(self, model: Model, method: str) -> bool:
        return (model.text_fields["model_type"], method) == ("minimax_m2", "fp8")

    def tuning_name(self) -> str:
        return self.device.name  # vllm-ascend's own answer would initialise the device


def absent(device: Device) -> AscendCard:
    return AscendCard(device, RecordedBackends(device), present=False)
