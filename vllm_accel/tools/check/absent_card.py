"""Answers for a card that is not here, from what upstream said on the simulated platforms.

Each file in recorded/ is made of decision trees. A node is a list, which is the answer, or
`{"on": fact, "when": [[values, node], ...], "else": node}`.
"""

import json
import os
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.version import Version

from vllm_accel import releases
from vllm_accel.platforms import own_backends
from vllm_accel.platforms.catalog import Device
from vllm_accel.platforms.describe import Query
from vllm_accel.platforms.selector import Selector
from vllm_accel.selection.facts import Aiter, BlockSizes, Candidate

RECORDED = Path(__file__).with_name("recorded")
FORMAT = 1
UNIFIED_SWITCH = "VLLM_ROCM_USE_AITER_UNIFIED_ATTENTION"
SWITCHES = (
    "VLLM_ROCM_USE_AITER",
    "VLLM_ROCM_USE_AITER_MHA",
    "VLLM_ROCM_USE_AITER_MLA",
    "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT",
    UNIFIED_SWITCH,
)


class AbsentCard(Selector):
    """The machine is taken to run the vendor's image, which on ROCm has AITER."""

    def __init__(self, device: Device) -> None:
        import vllm

        super().__init__()
        self._device, self._line = device, releases.nearest_line(vllm.__version__)
        self.block_sizes_differ = device.vendor == "rocm"

    @property
    def device(self) -> Device:
        return self._device

    @cached_property
    def _table(self) -> dict[str, Any]:
        return json.loads((RECORDED / f"{self.device.vendor}-{self._line}.json").read_bytes())

    def paths(self) -> dict[str, str]:
        recorded = dict(decide(self._table["paths"], {"arch": self.device.arch}))
        return recorded | (own_backends.TRITON if self.device.vendor == "rocm" else {})

    def honoured(self, flag: Any) -> Any:
        ignored = self.device.vendor == "ascend" and flag and not flag.name.startswith("ASCEND")
        return None if ignored else flag

    def candidates(self, query: Query, named: Collection[str]) -> list[Candidate]:
        facts = self._facts(query)
        offered = dict(decide(self._table["offered"], facts))
        offered |= {name: False for name in named if name in self.paths() and name not in offered}
        return [
            self.examine(name, query, None)
            if name in own_backends.TRITON
            else self._candidate(name, automatic, facts)
            for name, automatic in offered.items()
        ]

    def upstream(self, query: Query) -> str:
        usable = (each for each in self.candidates(query, ()) if not each.rejections)
        return self.paths()[next(usable).name]

    def aiter(self) -> Aiter:
        from vllm import envs

        if self.device.vendor != "rocm":
            return Aiter()
        return Aiter(
            installed=True,
            version=Version(releases.pinned_set("rocm", self._line).pins["amd-aiter"][0]),
            enabled=envs.VLLM_ROCM_USE_AITER,
            unified_attention=_switch(UNIFIED_SWITCH) if UNIFIED_SWITCH in os.environ else None,
            shuffled_cache=envs.VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT,
        )

    def _candidate(self, name: str, automatic: bool, facts: Mapping[str, Any]) -> Candidate:
        """Each variation tells which objections to a usual layer its facts lift, and which add."""
        backend = self._table["backends"][name]
        usual = decide(backend["usual"], facts)
        varied = [decide(tree, facts) for tree in backend["variations"]]
        standing = [why for why in usual if all(why in each for each in varied)]
        added = [why for each in varied for why in each if why not in usual]
        sizes = BlockSizes(*map(tuple, decide(backend["block_sizes"], facts)))
        return Candidate(name, tuple(dict.fromkeys(standing + added)), sizes, automatic)

    def _facts(self, query: Query) -> dict[str, Any]:
        from vllm.config import get_current_vllm_config_or_none

        config = get_current_vllm_config_or_none()
        return {
            **query.shape._asdict(),
            **{name: _switch(name) for name in SWITCHES},
            "arch": self.device.arch,
            "role": query.role,
            "target": config.model_config.architectures[0] if config else None,
            "kind": query.layer.kind.value,
            "dtype": query.layer.dtype,
            "kv_cache_dtype": query.layer.cache_dtype,
        }


def decide(node: Any, facts: Mapping[str, Any]) -> list[Any]:
    while isinstance(node, dict):
        fact = facts.get(node["on"])
        node = next((then for values, then in node["when"] if fact in values), node["else"])
    return node


def _switch(name: str) -> bool:
    from vllm import envs

    return bool(getattr(envs, name))
