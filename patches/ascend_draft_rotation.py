from types import ModuleType
from typing import Any

from vllm_accel import guard, methods
from vllm_accel.compat.configs import Setup, Speculation
from vllm_accel.methods.eagle import fields
from vllm_accel.patching import Consequence, Edits, Fix, Original, probes


class AscendDraftRotation(Fix):
    """Rotates the Eagle3 or DFlash draft of a QuaRot target. vllm-ascend leaves out plain DFlash,
    most Eagle3 classes, the norms before `fc` and a borrowed head, so that guesses are rejected."""

    module = "vllm_ascend.worker.worker"
    upstream = "https://github.com/vllm-project/vllm-ascend/issues/5974"
    without = Consequence.LESS_SPEED
    precautionary = True

    def apply(self, module: ModuleType, edits: Edits) -> None:
        from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

        probes.expect_parameters(DefaultModelLoader.load_weights, "model", "model_config")
        edits.wrap(DefaultModelLoader, "load_weights", _rotating)

    def required_by(self, speculation: Speculation) -> bool:
        return (
            methods.used_by(speculation) in (methods.EAGLE3, methods.DFLASH)
            and speculation.target.quantization == "ascend"
        )


def _rotating(load: Original, loader: Any, model: Any, model_config: Any) -> None:
    from unittest import mock

    from vllm.config import get_current_vllm_config

    from vllm_accel.platforms.ascend import quarot

    draft = vars(model_config.hf_config)
    known = fields.is_built_as_draft(draft) or fields.DFLASH in (draft.get("architectures") or ())
    # A quantised draft comes from ModelSlim too, which has rotated it with its target.
    if not known or model_config.quantization:
        return load(loader, model, model_config)
    target = Setup.from_config(get_current_vllm_config()).target.name
    if (file := quarot.rotation_file(target)) is None:
        return load(loader, model, model_config)
    own = model.load_weights
    vendor_rotates = own.__module__.startswith("vllm_ascend.")

    def rotate(load_weights: Original, weights: Any) -> Any:
        ready = quarot.with_own_tables(quarot.with_norms_in_fc(weights), target, file)
        return load_weights((ready if vendor_rotates else quarot.rotated(ready, file)).items())

    # As a list, so that the weights are still there if the rotation fails.
    guarded = guard.wrap("ascend-draft-rotation", rotate, own)
    with mock.patch.object(model, "load_weights", lambda weights: guarded(list(weights))):
        return load(loader, model, model_config)
