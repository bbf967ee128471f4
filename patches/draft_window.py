from typing import Any

from vllm_accel import methods, settings
from vllm_accel.compat.attention import role_being_built
from vllm_accel.patching import Feature, Original, Speculation, wraps


class DraftWindow(Feature):
    """Lets the draft attend to its last tokens only.

    Only the backend learns of the window. To the cache the layer stays one of full attention,
    since a group of its own would cost the target capacity and prefix hits.
    """

    module = "vllm.model_executor.layers.attention.attention"
    upstream = (
        "https://github.com/vllm-project/vllm/blob/v0.35.0/"
        "vllm/model_executor/layers/attention/attention.py"
    )

    def required_by(self, speculation: Speculation) -> bool:
        return methods.used_by(speculation).has_draft and settings.DRAFT_WINDOW.value() is not None

    @wraps("Attention.__init__", "per_layer_sliding_window")
    def with_the_window(self, initialize: Original, layer: Any, *args: Any, **kwargs: Any) -> None:
        window = _planned_window() if settings.DRAFT_WINDOW.text() else None
        if window and not kwargs.get("per_layer_sliding_window"):
            initialize(layer, *args, **kwargs | {"per_layer_sliding_window": window})
            layer.sliding_window = None
        else:
            initialize(layer, *args, **kwargs)


def _planned_window() -> int | None:
    from vllm.config import get_current_vllm_config

    from vllm_accel.plan.apply import plan_of

    plan = plan_of(get_current_vllm_config()) if role_being_built() == "draft" else None
    return plan.features.window if plan else None
