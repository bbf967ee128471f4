"""Answers for a card that is not here, from what upstream said on the simulated platforms.

Each vendor's folder has a record for each release line, made of decision trees. A node is a list,
which is the answer, or `{"on": fact, "when": [[values, node], ...], "else": node}`.
"""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from vllm_accel import releases
from vllm_accel.compat.attention import Layer
from vllm_accel.compat.version import vllm_version
from vllm_accel.plan.card import Backends
from vllm_accel.plan.device import Device
from vllm_accel.selection.options import BlockSizes, Candidate

Facts = Mapping[str, object]


def file_of(vendor: str, line: str) -> Path:
    return Path(__file__).with_name(vendor) / "recorded" / f"{line}.json"


class RecordedBackends(Backends):
    def __init__(
        self, device: Device, own: dict[str, str] | None = None, switches: Collection[str] = ()
    ) -> None:
        """Load the record. The backends in `own` need none.

        `switches` are the variables on which the answers depend.
        """
        self._arch, self._own_paths, self._switches = device.arch, own or {}, switches
        self.line = releases.pinned_set(device.vendor, vllm_version()).line
        self._table = json.loads(file_of(device.vendor, self.line).read_bytes())
        self.abilities: dict[str, bool] = self._table["abilities"]
        """What the platform answers as vLLM builds a config, by the method that is asked."""
        self.quantization: list[str] = self._table["quantization"]
        self.architectures: list[str] = self._table.get("architectures", [])
        """Those that only the vendor's package registers, as are the next."""
        self.cache_dtypes: dict[str, str] = self._table.get("cache_dtypes", {})
        self.moe_backends: list[str] = self._table.get("moe_backends", [])
        self.settings: list[str] = self._table.get("settings", [])
        """The keys of --additional-config, where the vendor allows no others."""

    def paths(self) -> dict[str, str]:
        return dict(decide(self._table["paths"], {"arch": self._arch})) | self._own_paths

    def candidates(self, layer: Layer, named: Collection[str]) -> list[Candidate]:
        facts = self._facts(layer)
        offered = dict(decide(self._table["offered"], facts))
        offered |= {name: False for name in named if name in self.paths() and name not in offered}
        return [
            self.examine(name, layer)
            if name in self._own_paths
            else self._candidate(name, automatic, facts)
            for name, automatic in offered.items()
        ]

    def _candidate(self, name: str, automatic: bool, facts: Facts) -> Candidate:
        """Each variation tells which objections to a usual layer its facts lift, and which add."""
        backend = self._table["backends"][name]
        usual = decide(backend["usual"], facts)
        varied = [decide(tree, facts) for tree in backend["variations"]]
        standing = [why for why in usual if all(why in objections for objections in varied)]
        added = [why for objections in varied for why in objections if why not in usual]
        sizes = BlockSizes(*map(tuple, decide(backend["block_sizes"], facts)))
        return Candidate(name, tuple(dict.fromkeys(standing + added)), sizes, automatic)

    def _facts(self, layer: Layer) -> Facts:
        from vllm import envs
        from vllm.config import get_current_vllm_config_or_none

        config = get_current_vllm_config_or_none()
        return {
            **layer.options,
            **{name: bool(getattr(envs, name)) for name in self._switches},
            "arch": self._arch,
            "role": layer.role,
            "target": config.model_config.architectures[0] if config else None,
            "kind": layer.kind.value,
            "dtype": layer.dtype,
            "kv_cache_dtype": layer.cache_dtype,
        }


def decide(node: Any, facts: Facts) -> list[Any]:
    while isinstance(node, dict):
        fact = facts.get(node["on"])
        node = next((then for values, then in node["when"] if fact in values), node["else"])
    return node
