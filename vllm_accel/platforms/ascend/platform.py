"""vllm-ascend's platform, with a choice of backend and with its limits checked early."""

import logging
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

from vllm_ascend.platform import NPUPlatform

from vllm_accel import settings
from vllm_accel.platforms import describe, own_backends
from vllm_accel.platforms.ascend.limits import MAX_SPECULATIVE_TOKENS, exceeded_limits
from vllm_accel.platforms.catalog import Device
from vllm_accel.platforms.describe import Query
from vllm_accel.platforms.detect import ascend_device
from vllm_accel.platforms.selector import Selector
from vllm_accel.selection.facts import Candidate, Kind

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


class AscendPlatform(NPUPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        flag = vllm_config.attention_config.backend
        super().check_and_update_config(vllm_config)
        if selector.honoured(flag) and settings.MODE.value() == "on":
            vllm_config.attention_config.backend = flag  # vllm-ascend has just cleared it
        if vllm_config.model_config is not None:
            selector.check_limits(vllm_config)
            selector.check(vllm_config)

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        return selector.backend_for(selected_backend, attn_selector_config, num_heads)


class AscendSelector(Selector):
    @cached_property
    def device(self) -> Device:
        return ascend_device()

    def paths(self) -> dict[str, str]:
        return ON_310P if self.device.arch == "310P" else VENDOR_BACKENDS

    def honoured(self, flag: Any) -> Any:
        """vllm-ascend ignores or handles vLLM's own names, and scripts rely on that."""
        return flag if flag and flag.name.startswith("ASCEND") else None

    def candidates(self, query: Query, named: Collection[str]) -> list[Candidate]:
        """A backend fits where vllm-ascend would itself run it, or fall back on it."""
        default = self._name(self.upstream(query))
        fitting = {default}
        if query.layer.kind is Kind.DENSE and default != "ASCEND_DSA":
            fitting.add("ASCEND")
        candidates = [Candidate(name, automatic=name == default) for name in sorted(fitting)]
        for name in self.paths().keys() & set(named) - fitting:
            candidates.append(Candidate(name, self._objections(name, query), automatic=False))
        return candidates

    def upstream(self, query: Query) -> str:
        from vllm.compilation.backends import set_model_tag

        # vllm-ascend's choice depends on which model vLLM says that it is building.
        foreseen = query.role != describe.role_being_built()
        with set_model_tag("eagle_head") if foreseen else nullcontext():
            return NPUPlatform.get_attn_backend_cls(query.flag, query.shape, query.heads)

    def enact(self, backend: str, query: Query) -> str:
        return self.paths().get(backend, backend)

    def check_limits(self, config: Any) -> None:
        from vllm.config import set_current_vllm_config

        engine = self.engine(config)
        roles = ("target", "draft") if engine.eagle3 else ("target",)
        if engine.device.arch == "310P" or engine.verify_length > MAX_SPECULATIVE_TOKENS + 1:
            queries = {role: describe.expected_query(config, role) for role in roles}
            layers = {role: query.layer for role, query in queries.items()}
            with set_current_vllm_config(config):
                backend = self._name(self.upstream(queries["target"]))
            if problems := list(exceeded_limits(engine, backend, layers)):
                self.refuse(" ".join(problems))
        if _varies_draft_length_under_full_graphs(config):
            self.say(
                logging.WARNING,
                "With num_speculative_tokens_per_batch_size, steps on Ascend can miss their "
                "captured graphs, and one report has throughput falling to a third "
                "(https://github.com/vllm-project/vllm-ascend/issues/16637). "
                "Compare it with a fixed num_speculative_tokens.",
            )
        if engine.eagle3 and _mla_layers_differ_in_rope(config):
            self.say(
                logging.WARNING,
                "The draft's RoPE parameters differ from the target's, but vllm-ascend keeps one "
                "rotary table for all MLA layers, so one of the two models gets the other's "
                "(https://github.com/vllm-project/vllm-ascend/issues/6612). "
                "Use a Llama-style draft, or an MLA draft with the target's parameters.",
            )

    def _objections(self, name: str, query: Query) -> tuple[str, ...]:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        if name == "FLASH_ATTN":  # the one name that some releases take from vLLM's flag
            try:
                asked = self.upstream(replace(query, flag=AttentionBackendEnum.FLASH_ATTN))
            except ValueError as error:
                return (str(error).rstrip("."),)
            if asked == VENDOR_BACKENDS[name]:
                return ()
        return (f"vllm-ascend does not offer it for this {query.layer.kind.value} layer",)

    def _name(self, path: str) -> str:
        """A backend that is newer than our table goes by its class path."""
        return next((name for name, known in self.paths().items() if known == path), path)


def _varies_draft_length_under_full_graphs(config: Any) -> bool:
    schedule = getattr(config.speculative_config, "num_speculative_tokens_per_batch_size", None)
    return bool(schedule) and config.compilation_config.cudagraph_mode.has_full_cudagraphs()


def _mla_layers_differ_in_rope(config: Any) -> bool:
    def rope(model: Any) -> dict[str, float]:
        # The numbers alone, because one kind of scaling goes by several names.
        parameters = getattr(model.hf_text_config, "rope_parameters", None) or {}
        return {name: each for name, each in parameters.items() if isinstance(each, int | float)}

    speculative = config.speculative_config
    both = all(describe.expected_query(config, role).shape.use_mla for role in ("target", "draft"))
    return both and rope(speculative.target_model_config) != rope(speculative.draft_model_config)


selector = AscendSelector()
own_backends.offer_to_flag(selector.paths())
