"""vllm-ascend's platform, with a choice of backend."""

from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass, replace

from vllm_ascend.platform import NPUPlatform

from vllm_accel.compat.attention import Kind, Layer, offer_to_flag, role_being_built
from vllm_accel.plan.card import Backends
from vllm_accel.platforms.ascend import chips
from vllm_accel.platforms.ascend.card import AscendCard
from vllm_accel.platforms.base import AccelPlatform
from vllm_accel.selection.options import Candidate

VENDOR_BACKENDS = {
    "ASCEND": "vllm_ascend.attention.attention_v1.AscendAttentionBackend",
    "ASCEND_MLA": "vllm_ascend.attention.mla_v1.AscendMLABackend",
    "ASCEND_SFA": "vllm_ascend.attention.sfa_v1.AscendSFABackend",
    "ASCEND_DSA": "vllm_ascend.attention.dsa_v1.AscendDSABackend",
    "ASCEND_FA": "vllm_ascend.attention.fa_v1.AscendFlashAttentionBackend",
    "ASCEND_FA3": "vllm_ascend.attention.flash_attention_v3.AscendFlashAttentionBackend",
    "FLASH_ATTN": "vllm_ascend.attention.fa3_v1.AscendFABackend",
}
ON_310P = {"ASCEND": "vllm_ascend._310p.attention.attention_v1.AscendAttentionBackend310"}
USUAL = {Kind.DENSE: "ASCEND", Kind.MLA: "ASCEND_MLA", Kind.SPARSE: "ASCEND_SFA"}


class AscendPlatform(AccelPlatform, NPUPlatform):
    @classmethod
    def accel_card(cls) -> AscendCard:
        return AscendCard(_DEVICE, _BACKENDS)


@dataclass(frozen=True)
class AscendBackends(Backends):
    arch: str

    def paths(self) -> dict[str, str]:
        return ON_310P if self.arch == "310P" else VENDOR_BACKENDS

    def candidates(self, layer: Layer, named: Collection[str]) -> list[Candidate]:
        """List the backends. One fits where vllm-ascend would itself run it, or fall back on it."""
        existing = [name for name in named if name in self.paths()]
        try:
            path = self.default(layer)
        except ValueError as error:  # It raises where vLLM would list an objection.
            usual = USUAL[layer.kind] if USUAL[layer.kind] in self.paths() else "ASCEND"
            names = dict.fromkeys([usual, *existing])
            return [Candidate(name, _objection(error), automatic=name == usual) for name in names]
        # A backend that is newer than this table goes by its class path.
        default = next((name for name, known in self.paths().items() if known == path), path)
        fitting = {default}
        if layer.kind is Kind.DENSE and default != "ASCEND_DSA":
            fitting.add("ASCEND")
        candidates = [Candidate(name, automatic=name == default) for name in sorted(fitting)]
        for name in sorted(set(existing) - fitting):
            candidates.append(Candidate(name, self._objections(name, layer), automatic=False))
        return candidates

    def default(self, layer: Layer) -> str:
        from vllm.compilation.backends import set_model_tag

        # vllm-ascend's choice depends on which model vLLM says that it is building.
        predicted = layer.role != role_being_built()
        with set_model_tag(layer.draft_tag) if predicted else nullcontext():
            return NPUPlatform.get_attn_backend_cls(*layer.arguments())

    def _objections(self, name: str, layer: Layer) -> tuple[str, ...]:
        if name == "FLASH_ATTN":  # the one name that some releases take from vLLM's flag
            try:
                if self.default(replace(layer, flag=name)) == VENDOR_BACKENDS[name]:
                    return ()
            except ValueError as error:
                return _objection(error)
        return (f"vllm-ascend does not offer it for this {layer.kind.value} layer",)


def _objection(error: ValueError) -> tuple[str]:
    return (" ".join(str(error).split()).rstrip("."),)


_DEVICE = chips.built_for()
_BACKENDS = AscendBackends(_DEVICE.arch)
offer_to_flag(_BACKENDS.paths())
