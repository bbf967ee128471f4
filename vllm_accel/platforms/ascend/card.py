"""What start-up needs to know of an Ascend NPU, here or absent."""

import os
from collections.abc import Iterable

from vllm_accel import methods
from vllm_accel.causes import one_line
from vllm_accel.compat.configs import Model, Setup, Speculation
from vllm_accel.compat.version import Span, vllm_release
from vllm_accel.findings import Finding
from vllm_accel.methods import targets
from vllm_accel.plan.card import Card
from vllm_accel.plan.device import Device
from vllm_accel.plan.plan import Plan
from vllm_accel.platforms.ascend import chips, limits, quarot
from vllm_accel.platforms.recorded import RecordedBackends

WITHOUT_A_RELAY = Span(fixed="0.23")
RELAYS_ONLY_A_MODELS_OWN_STATES = Span("0.23", "0.24")
WITH_THE_FIRST_RUNNER = Span(fixed="0.35")
# Its attention heeds a window only in steps of plain decoding, which a draft never takes.
WITHOUT_DRAFT_WINDOWS = Span(fixed="0.19")
OWN_CAPTURE = {"Qwen4ExpForCausalLM": Span("0.35")}


class AscendCard(Card):
    has_own_gdn = True

    def honours(self, flag: str) -> bool:
        """vllm-ascend ignores or handles vLLM's own names, and scripts rely on that."""
        return flag.startswith("ASCEND")

    def limits(self, setup: Setup, plan: Plan) -> Iterable[Finding]:
        target = plan.backends.get("target")
        yield from limits.findings(self.device.arch, setup, target.backend if target else None)
        method = methods.used_by(setup.speculation)
        if setup.speculation and method.has_eagle3_draft:
            yield from quarot.findings(setup.speculation, plan.draft_lacks_head)
        elif setup.speculation and method.source is methods.Source.DRAFT:
            yield from quarot.of_other_drafts(setup.speculation)

    def has_windows(self) -> bool:
        return self.device.arch != "310P" and vllm_release() not in WITHOUT_DRAFT_WINDOWS

    def captures_itself(self, architecture: str) -> bool:
        return architecture in OWN_CAPTURE and vllm_release() in OWN_CAPTURE[architecture]

    def keeps_drafts_whole(self) -> bool:
        return vllm_release() in WITH_THE_FIRST_RUNNER and limits.first_runner()

    def pipelines_drafts(self) -> bool:
        return vllm_release() not in WITHOUT_A_RELAY

    def relays_aux_states(self, speculation: Speculation) -> bool:
        if vllm_release() in RELAYS_ONLY_A_MODELS_OWN_STATES:
            return not targets.is_hooked(speculation.target.architecture)
        return self.pipelines_drafts()

    def dequantises(self, model: Model, method: str) -> bool:
        return (model.text_fields["model_type"], method) == ("minimax_m2", "fp8")

    def installation_fault(self) -> str | None:
        """Each worker compares the build with the chip in this way, and stops if they differ."""
        try:
            import torch_npu
            from vllm_ascend.utils import check_ascend_device_type

            answers = chips.DRIVER.exists() and torch_npu.npu.get_soc_version() > 0
        except Exception:  # No chip is visible, as while an image is built.
            return None
        try:
            if answers:
                check_ascend_device_type()
        except (AssertionError, RuntimeError) as error:
            return (
                f"vllm-ascend was built for another chip than this one. {one_line(error)} "
                "Build it on this machine, or with its SOC_VERSION: see docs/install.md."
            )
        return None

    def unshard_tokens(self, additional_config: dict[str, object]) -> None:
        """FlashComm leaves each rank its own rows, and shared-expert DP switches it on."""
        for name in ("VLLM_ASCEND_ENABLE_FLASHCOMM1", "VLLM_ASCEND_ENABLE_FLASHCOMM"):
            os.environ.pop(name, None)
        switches = additional_config.keys() & {"enable_flashcomm1", "enable_shared_expert_dp"}
        additional_config.update(dict.fromkeys(switches, False))

    def tuning_name(self) -> str:
        """As results were first stored. vllm-ascend's own answer would initialise the device."""
        member = {"A2": " (910B)", "A3": " (910C)", "A5": " (950)"}.get(self.device.arch, "")
        return f"Ascend {self.device.arch}".strip() + member


def absent(device: Device) -> AscendCard:
    return AscendCard(device, RecordedBackends(device), present=False)
