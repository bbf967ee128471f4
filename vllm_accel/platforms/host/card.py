"""The host's backends: HOST_ATTN and HOST_MLA by default, and the Triton ones by name."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from vllm_accel.compat.attention import Kind, Layer
from vllm_accel.plan.card import Backends, Card
from vllm_accel.plan.device import Device
from vllm_accel.platforms import own_backends
from vllm_accel.selection.options import Candidate

if TYPE_CHECKING:
    from vllm_accel.kernels.lookup.search import Search

PLAIN_CACHES = ("auto", "float16", "bfloat16")
QUANTISED = "it cannot keep a KV cache in {}, so leave out --kv-cache-dtype"


class HostCard(Card):
    synchronous = True
    timed_though_unlisted = tuple(own_backends.TRITON)

    def lookup_search(self) -> "Search":
        from vllm_accel.kernels.lookup.on_host import search

        return search


class HostBackends(Backends):
    def paths(self) -> dict[str, str]:
        return own_backends.HOST | own_backends.TRITON

    def candidates(self, layer: Layer, named: Collection[str]) -> list[Candidate]:
        default = "HOST_ATTN" if layer.kind is Kind.DENSE else "HOST_MLA"
        others = [name for name in self.paths() if name in named and name != default]
        unfit = () if layer.cache_dtype in PLAIN_CACHES else (QUANTISED.format(layer.cache_dtype),)
        return [Candidate(default, unfit), *(self.examine(name, layer) for name in others)]


CARD = HostCard(Device("host", "cpu", "the host's CPU"), HostBackends())
