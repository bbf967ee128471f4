"""What our three platform classes share: they hand vLLM's questions to start-up."""

from typing import TYPE_CHECKING

from vllm_accel.compat.attention import Layer
from vllm_accel.plan.card import Card

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig


class AccelPlatform:
    """Goes before the vendor's class. vLLM builds it while `vllm.config` is half imported."""

    @classmethod
    def accel_card(cls) -> Card:
        raise NotImplementedError

    @classmethod
    def adjust_config(cls, vllm_config: "VllmConfig") -> None:
        """The vendor's own changes, which come before the plan is completed."""
        super().check_and_update_config(vllm_config)  # type: ignore[misc]

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm_accel.plan import hooks

        hooks.before_defaults(vllm_config)
        super().apply_config_platform_defaults(vllm_config)  # type: ignore[misc]

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm_accel.plan import hooks

        hooks.graphs_sized(vllm_config)
        cls.adjust_config(vllm_config)
        hooks.engine_configured(vllm_config, cls.accel_card())

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: "AttentionBackendEnum | None",
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        from vllm_accel.plan import hooks

        layer = Layer.being_built(selected_backend, attn_selector_config, num_heads)
        return hooks.backend_for(layer, cls.accel_card())
