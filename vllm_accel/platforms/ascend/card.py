"""What start-up needs to know of an Ascend NPU, here or absent."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from packaging.version import Version

from vllm_accel.causes import one_line
from vllm_accel.compat.attention import Layer
from vllm_accel.compat.configs import Fields, Model, Setup
from vllm_accel.compat.graphs import ChosenSizes
from vllm_accel.compat.version import Span, installed_version, vllm_release
from vllm_accel.findings import Finding, note, warning
from vllm_accel.plan.card import Card
from vllm_accel.plan.device import Device
from vllm_accel.plan.plan import Plan
from vllm_accel.plan.planner import LARGEST_GRAPH
from vllm_accel.plan.rules import findings
from vllm_accel.platforms.ascend import chips, options, quarot, refusals, rules
from vllm_accel.platforms.recorded import RecordedBackends
from vllm_accel.selection.options import Candidate

if TYPE_CHECKING:
    from vllm.config import VllmConfig

ENTROPY_VERIFY = "rejection_sampler_config.enable_entropy_verify"


def _read_release() -> Version | None:
    """vllm-ascend is numbered like the vLLM that it needs, so it can tell for an untagged build."""
    if release := vllm_release():
        return release
    vendors = installed_version("vllm-ascend")
    return Version(vendors.base_version) if vendors and vendors.release > (0, 2) else None


def _read_runner_v1() -> bool:
    """Where vllm-ascend has two model runners, it goes by this variable alone."""
    from vllm import envs

    return not getattr(envs, "VLLM_USE_V2_MODEL_RUNNER", False)


def _read_switches() -> Fields:
    """Read the variables that stand for settings of --additional-config, before 0.35."""
    variables = {
        "enable_flashcomm1": "VLLM_ASCEND_ENABLE_FLASHCOMM1",
        "enable_balance_scheduling": "VLLM_ASCEND_BALANCE_SCHEDULING",
    }
    return {key: os.environ.get(name, "0") not in ("", "0") for key, name in variables.items()}


@dataclass(frozen=True)
class AscendCard(Card):
    release: Version | None = field(default_factory=_read_release)
    runner_v1: bool = field(default_factory=_read_runner_v1)
    switches: Fields = field(default_factory=_read_switches, hash=False)
    target_is_rotated: bool = False

    has_own_gdn = True
    needs_mla_draft_named = True
    judges_itself = ("engram_config", "use_replayssm")
    bound_backends = (("DeepseekV41", "ASCEND_DSA_V41_CACHE"), ("DeepseekV4", "ASCEND_DSA"))

    def with_target(self, target: str) -> "AscendCard":
        return replace(self, target_is_rotated=quarot.rotation_file(target) is not None)

    def honours(self, flag: str) -> bool:
        """vllm-ascend ignores or handles vLLM's own names, and scripts rely on that."""
        return flag.startswith("ASCEND")

    def judge(self, candidate: Candidate, layer: Layer, setup: Setup) -> Candidate:
        scope = self.device.arch, setup.release or self.release
        for rule in rules.WINDOW_RULES if layer.role == "draft" and layer.sliding_window else ():
            if candidate.name in rule.backends and (fault := rule.fault(setup, *scope)):
                candidate = candidate.with_fault(fault)
        return candidate

    def limits(self, setup: Setup, plan: Plan) -> Iterable[Finding]:
        record = self.backends if isinstance(self.backends, RecordedBackends) else None
        engine = rules.Engine(
            setup,
            backend=plan.backends["target"].backend if "target" in plan.backends else None,
            chip=self.device.arch,
            runner_v1=self.runner_v1,
            settings=self._settings(setup.additional),
            known_settings=frozenset(record.settings if record else ()),
            rotated=self.target_is_rotated,
        )
        table = rules.RULES if self.present else (*rules.RULES, *refusals.RULES, *options.RULES)
        limits = list(findings(table, engine, self.device.arch, setup.release or self.release))
        yield from limits
        if setup.speculation and engine.setting(ENTROPY_VERIFY):
            yield warning(
                "verification-lossy",
                f"{ENTROPY_VERIFY} accepts some sampled draft tokens that the target rejects. The "
                "text is not the target's, so leave that setting out wherever that matters.",
            )
        if engine.rotates_the_draft and all(limit.id != "ascend-quarot-draft" for limit in limits):
            yield note(
                "ascend-quarot",
                "The target is rotated (QuaRot), so the draft is rotated as it loads. It must be "
                "one that was made for the original model.",
            )

    def _settings(self, additional: Fields) -> Fields:
        if self.release in Span(fixed="0.19"):
            return additional | self.switches
        if self.release in Span(fixed="0.35"):
            return self.switches | additional
        nested = additional.get("scheduler_config")
        return additional | (nested if isinstance(nested, dict) else {})

    def has_windows(self, cache_dtype: str) -> bool:
        """0.18 heeds a window only in steps of plain decoding, which a draft never takes."""
        recent = self.release not in Span(fixed="0.19")
        return recent and self.device.arch != "310P" and cache_dtype not in ("int8", "mxfp8")

    def why_fixed_length(self, setup: Setup) -> str | None:
        if setup.parallel.decode_context > 1:
            return "vllm-ascend refuses a varying length under decode context parallelism"
        if self.device.arch == "310P":
            return "the 310P's runner has graphs for one length only"
        if (setup.additional.get("xlite_graph_config") or {}).get("enabled"):
            return "XLite's graphs are for one length"
        return None

    def gains_from_sampled_drafts(self, setup: Setup) -> bool:
        """The 310P's rejection sampler ignores the draft's logits."""
        return self.device.arch != "310P"

    def captures_itself(self, architecture: str) -> bool:
        return architecture == "Qwen4ExpForCausalLM" and self.release in Span(began="0.35")

    def keeps_drafts_whole(self) -> bool:
        return self.runner_v1 and self.release in Span(fixed="0.35")

    def pipelines_drafts(self) -> bool:
        return self.release not in Span(fixed="0.23")

    def relays_aux_states(self, target: Model, is_hooked: bool) -> bool:
        """0.23 relays only a model's own states, and its forward for DeepSeek cannot be called."""
        if self.release in Span("0.23", "0.24"):
            return not (is_hooked or target.mla)
        return self.pipelines_drafts()

    def dequantises(self, model: Model, method: str) -> bool:
        return (model.text_fields["model_type"], method) == ("minimax_m2", "fp8")

    def installation_fault(self) -> str | None:
        """Compare the build with the chip, as each worker does before it stops on a difference."""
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
        # A layer that is sharded over data-parallel ranks cannot run on one of them alone.
        additional_config.pop("finegrained_tp_config", None)

    def imitate_graph_settings(self, config: "VllmConfig") -> None:
        """Under the vendor's own ceiling, vLLM does not fit the sizes to whole requests."""
        from vllm.config import CUDAGraphMode

        compilation = config.compilation_config
        tokens = config.scheduler_config.max_num_seqs * (1 + config.num_speculative_tokens)
        if tokens > LARGEST_GRAPH and not ChosenSizes.from_config(config).settings:
            compilation.max_cudagraph_capture_size = LARGEST_GRAPH
        by_default = compilation.cudagraph_mode in (None, CUDAGraphMode.FULL_AND_PIECEWISE)
        if by_default and vllm_release() in Span(fixed="0.19"):
            compilation.cudagraph_mode = CUDAGraphMode.PIECEWISE

    def tuning_name(self) -> str:
        """Name the chip as stored results do. Asking vllm-ascend would initialise the device."""
        member = {"A2": " (910B)", "A3": " (910C)", "A5": " (950)"}.get(self.device.arch, "")
        return f"Ascend {self.device.arch}".strip() + member


def absent(device: Device) -> AscendCard:
    return AscendCard(device, RecordedBackends(device), present=False)
