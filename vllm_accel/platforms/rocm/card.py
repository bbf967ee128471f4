"""What start-up needs to know of an AMD card, here or absent."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.version import Version

from vllm_accel import releases
from vllm_accel.checkpoint import CheckpointError, json_files
from vllm_accel.checkpoint.sources import Folder
from vllm_accel.compat.attention import Kind, Layer
from vllm_accel.compat.configs import Setup
from vllm_accel.compat.version import Span, vllm_release
from vllm_accel.findings import Finding, note
from vllm_accel.methods.eagle.reader import MODELSLIM
from vllm_accel.plan.card import Card
from vllm_accel.plan.device import Device
from vllm_accel.plan.plan import Plan
from vllm_accel.plan.rules import findings
from vllm_accel.platforms import own_backends
from vllm_accel.platforms.recorded import RecordedBackends
from vllm_accel.platforms.rocm import rules
from vllm_accel.selection.options import Candidate

if TYPE_CHECKING:
    from vllm.config import VllmConfig

    from vllm_accel.kernels.lookup.search import Search

UNIFIED_SWITCH = "VLLM_ROCM_USE_AITER_UNIFIED_ATTENTION"
SWITCHES = (
    "VLLM_ROCM_USE_AITER",
    "VLLM_ROCM_USE_AITER_MHA",
    "VLLM_ROCM_USE_AITER_MLA",
    "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT",
    UNIFIED_SWITCH,
)
"""The variables that change which backends vLLM offers."""


def read_aiter(installed: bool, version: Version | None) -> rules.Aiter:
    """Describe an installation of AITER, with vLLM's switches for it as they are set now."""
    from vllm import envs

    unified = getattr(envs, UNIFIED_SWITCH) if UNIFIED_SWITCH in os.environ else None
    shuffled = envs.VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT
    fused = envs.VLLM_ROCM_USE_AITER_MOE and envs.VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS
    return rules.Aiter(installed, version, envs.VLLM_ROCM_USE_AITER, unified, shuffled, fused)


@dataclass(frozen=True)
class RocmCard(Card):
    aiter: rules.Aiter = field(default_factory=rules.Aiter)
    modelslim: bool = False
    """Whether the target's weights were quantised for Ascend."""

    backends_must_agree = True
    sizes_batches_by_memory = True
    bound_backends = (
        ("DeepseekV41", "ROCM_FLASHMLA_SPARSE_DSV41"),
        ("DeepseekV4", "ROCM_FLASHMLA_SPARSE_DSV4"),
    )
    # vLLM never lists this package's backends, and 0.18 lists ROCM_ATTN only behind a switch.
    timed_though_unlisted = (*own_backends.TRITON, "ROCM_ATTN")

    def with_target(self, target: str) -> "RocmCard":
        with suppress(CheckpointError):
            folder = Folder.at(target, Path(target))
            kinds = json_files.read_object(folder, MODELSLIM, json_files.MAX_TABLE_BYTES).values()
            return replace(self, modelslim=any(re.match(r"W\d+A\d", str(kind)) for kind in kinds))
        return self

    def reserves(self, layer: Layer) -> tuple[str, ...]:
        return ("ROCM_ATTN",) if (layer.role, layer.kind) == ("draft", Kind.DENSE) else ()

    def left_to_upstream(self, layer: Layer, setup: Setup) -> str | None:
        """A packed cache needs several backends. From 0.31, vLLM fits its flag to each layer."""
        packed = setup.cache_dtype.startswith(("turboquant", "ultraquant"))
        if layer.flag and packed and setup.release not in Span(fixed="0.31"):
            return "--attention-backend names it, and vLLM uses it where a packed cache allows"
        return super().left_to_upstream(layer, setup)

    def judge(self, candidate: Candidate, layer: Layer, setup: Setup) -> Candidate:
        name, case = candidate.name, rules.Attention(layer, setup, self.aiter)
        scope = self.device.arch, setup.release, self.aiter.version
        for rule in rules.RULES:
            if name in rule.backends and (fault := rule.fault(case, *scope)):
                candidate = candidate.with_fault(fault)
        # Without this patch, two dense backends may overwrite each other in a shared cache tensor.
        unaligned = "shared-cache-layout" in setup.missing_fixes and not setup.target.mla
        priority = rules.priority(name, self.device.arch, case)
        return replace(candidate, layout=name if unaligned else "", priority=priority)

    def limits(self, setup: Setup, plan: Plan) -> Iterator[Finding]:
        case = rules.Attention(Layer(), setup, self.aiter, self.modelslim)
        yield from findings(rules.RULES, case, self.device.arch, setup.release)
        has_aiter = self.aiter.installed and self.device.arch in ("gfx942", "gfx950")
        target = plan.backends.get("target")
        if has_aiter and not self.aiter.enabled and target and target.backend == "TRITON_MLA":
            off = "AITER is off. AMD's recipes for MLA models set VLLM_ROCM_USE_AITER=1."
            yield note("rocm-aiter-off", off)

    def gains_from_sampled_drafts(self, setup: Setup) -> bool:
        """Either switch takes sampled requests out of AMD's fused head for DeepSeek-V4.1."""
        return setup.target.architecture != "DeepseekV41ForCausalLM"

    def lookup_search(self) -> "Search":
        from vllm_accel.kernels.lookup.programs import search

        return search

    def imitate_graph_settings(self, config: "VllmConfig") -> None:
        from vllm.config import CUDAGraphMode

        compilation, parallel = config.compilation_config, config.parallel_config
        if parallel.decode_context_parallel_size > 1 and vllm_release() in Span(fixed="0.24"):
            mode = compilation.cudagraph_mode
            if mode is None or mode.has_full_cudagraphs():
                compilation.cudagraph_mode = CUDAGraphMode.PIECEWISE

    def tuning_switches(self) -> dict[str, object]:
        from vllm import envs

        names = (name for name in envs.environment_variables if name.startswith(SWITCHES))
        return {name: getattr(envs, name) for name in names}


def absent(device: Device) -> RocmCard:
    """Describe a card on another machine, which is taken to run AMD's image, with AITER."""
    backends = RecordedBackends(device, own_backends.TRITON, SWITCHES)
    aiter = Version(releases.pinned_set("rocm", backends.line).pins["amd-aiter"][0])
    return RocmCard(device, backends, present=False, aiter=read_aiter(True, aiter))
