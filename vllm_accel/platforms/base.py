"""What our three platform classes share: they hand vLLM's questions to the planner."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from vllm_accel import guard
from vllm_accel.compat.attention import Layer
from vllm_accel.plan.card import Card

if TYPE_CHECKING:
    from vllm.config import VllmConfig

PLANNER = "the plan, with its checks and its choice of backends"


class AccelPlatform:
    """Goes before the vendor's class. vLLM builds it while `vllm.config` is half imported."""

    @classmethod
    def accel_card(cls) -> Card:
        raise NotImplementedError

    @classmethod
    def adjust_config(cls, vllm_config: "VllmConfig") -> None:
        """Make the vendor's own changes to the config."""
        super().check_and_update_config(vllm_config)  # type: ignore[misc]

    @classmethod
    def default_backend(cls, *args: Any, **kwargs: Any) -> str:
        """Answer `get_attn_backend_cls` as the vendor does."""
        return super().get_attn_backend_cls(*args, **kwargs)  # type: ignore[misc]

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        guard.wrap(PLANNER, cls._plan, cls.adjust_config)(vllm_config)

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        return guard.wrap(PLANNER, cls._choose_backend, cls.default_backend)(*args, **kwargs)

    @classmethod
    def _plan(cls, adjust: Callable[["VllmConfig"], None], vllm_config: "VllmConfig") -> None:
        from vllm_accel.plan import hooks

        hooks.adjust_config(adjust, vllm_config, cls.accel_card())

    @classmethod
    def _choose_backend(cls, default: Callable[..., str], *args: Any, **kwargs: Any) -> str:
        from vllm_accel.plan import hooks

        layer = partial(Layer.being_built, *args, **kwargs)
        return hooks.choose_backend(partial(default, *args, **kwargs), layer, cls.accel_card())
