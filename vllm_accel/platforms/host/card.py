"""The host's backends: its own by default, and our Triton ones by name, in the interpreter."""

from collections.abc import Collection

from vllm_accel.platforms import catalog, own_backends
from vllm_accel.platforms.describe import Query
from vllm_accel.platforms.selector import Selector
from vllm_accel.selection.facts import Candidate


class HostSelector(Selector):
    @property
    def device(self) -> catalog.Device:
        return catalog.HOST

    def paths(self) -> dict[str, str]:
        return own_backends.HOST | own_backends.TRITON

    def candidates(self, query: Query, named: Collection[str]) -> list[Candidate]:
        default = _default(query)
        others = [name for name in self.paths() if name in named and name != default]
        return [Candidate(default), *(self.examine(name, query, None) for name in others)]

    def upstream(self, query: Query) -> str:
        return self.paths()[_default(query)]


def _default(query: Query) -> str:
    return "HOST_MLA" if query.shape.use_mla else "HOST_ATTN"


selector = HostSelector()
