"""What start-up needs to know of an AMD card, here or absent."""

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from packaging.version import Version

from vllm_accel import methods, releases
from vllm_accel.compat.attention import Layer
from vllm_accel.compat.configs import Setup
from vllm_accel.compat.version import Span, vllm_release
from vllm_accel.plan.card import Card
from vllm_accel.plan.device import Device
from vllm_accel.platforms import own_backends
from vllm_accel.platforms.recorded import RecordedBackends
from vllm_accel.platforms.rocm import cache_layout, speed
from vllm_accel.platforms.rocm.faults import READ, Aiter, Conditions, known_faults
from vllm_accel.selection.options import Candidate

UNIFIED_SWITCH = "VLLM_ROCM_USE_AITER_UNIFIED_ATTENTION"
SWITCHES = (
    "VLLM_ROCM_USE_AITER",
    "VLLM_ROCM_USE_AITER_MHA",
    "VLLM_ROCM_USE_AITER_MLA",
    "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT",
    UNIFIED_SWITCH,
)
"""Those that change what vLLM offers."""
# With these the layers need different backends, and vLLM bends its flag to suit each.
PACKED_CACHES = ("turboquant", "ultraquant")
FLAG_DOES_NOT_BEND = Span(fixed="0.31")
VERIFIES_EVERY_SLOT = Span(began="0.35")

if TYPE_CHECKING:
    from vllm_accel.kernels.lookup.search import Search


@dataclass(frozen=True)
class RocmCard(Card):
    has_aiter: bool = False
    aiter_version: Version | None = None

    backends_must_agree = True
    sizes_batches_by_memory = True
    # Upstream never lists ours, and 0.18 lists ROCM_ATTN only behind a switch.
    timed_though_unlisted = (*own_backends.TRITON, "ROCM_ATTN")

    def left_to_upstream(self, layer: Layer, setup: Setup) -> str | None:
        packed = setup.cache_dtype.startswith(PACKED_CACHES)
        if layer.flag and packed and vllm_release() not in FLAG_DOES_NOT_BEND:
            return "--attention-backend names it, and vLLM uses it where a packed cache allows"
        return None

    def judge(self, candidate: Candidate, layer: Layer, setup: Setup) -> Candidate:
        return judged(candidate, self._conditions(setup), layer) if self.device.known else candidate

    def lookup_search(self) -> "Search":
        from vllm_accel.kernels.lookup.programs import search

        return search

    def tuning_switches(self) -> dict[str, object]:
        from vllm import envs

        names = (name for name in envs.environment_variables if name.startswith(SWITCHES))
        return {name: getattr(envs, name) for name in names}

    def _conditions(self, setup: Setup) -> Conditions:
        from vllm import envs

        aiter = Aiter(
            installed=self.has_aiter,
            version=self.aiter_version,
            enabled=envs.VLLM_ROCM_USE_AITER,
            unified_attention=getattr(envs, UNIFIED_SWITCH)
            if UNIFIED_SWITCH in os.environ
            else None,
            shuffled_cache=envs.VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT,
        )
        method = methods.used_by(setup.speculation)
        draft = setup.speculation and setup.speculation.draft
        # A lookup that finds nothing leaves a plain decode step, until vLLM verifies every slot.
        looks_up = method.source is methods.Source.TEXT
        return Conditions(
            self.device.arch,
            vllm_release(),
            aiter,
            method.has_draft or (looks_up and vllm_release() in VERIFIES_EVERY_SLOT),
            method.verify_length(setup.speculation.tokens if setup.speculation else 0),
            setup.parallel.decode_context > 1,
            setup.target.heads_on_a_rank(setup.parallel),
            draft.heads_on_a_rank(setup.parallel) if draft else None,
            method.has_draft and cache_layout.must_agree(setup, vllm_release()),
            method,
            bool(setup.speculation and setup.speculation.adaptive),
            setup.runner_v2,
        )


def judged(candidate: Candidate, given: Conditions, layer: Layer) -> Candidate:
    faults = known_faults(candidate.name, given, layer)
    fatal = [fault for fault in faults if fault.fatal and given.vllm in READ]
    return replace(
        candidate,
        faults=tuple(str(fault) for fault in faults if fault not in fatal),
        fatal=tuple(map(str, fatal)),
        layout=cache_layout.layout(candidate.name, given.vllm) if given.shared_cache else "",
        slow=speed.slowness(candidate.name, given, layer),
        priority=speed.priority(candidate.name, given, layer),
    )


def absent(device: Device) -> RocmCard:
    """It is taken to run AMD's image, which has AITER."""
    backends = RecordedBackends(device, own_backends.TRITON, SWITCHES)
    aiter = releases.pinned_set("rocm", backends.line).pins["amd-aiter"][0]
    return RocmCard(device, backends, present=False, has_aiter=True, aiter_version=Version(aiter))
