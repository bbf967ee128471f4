from functools import partial
from types import ModuleType
from typing import Any

from vllm_accel import methods, settings
from vllm_accel.patching import Edits, Feature, Original, Speculation
from vllm_accel.platforms.catalog import current_card


class DraftLookup(Feature):
    """Lets a request copy from its context where it can, and use the draft
    elsewhere. vLLM and vllm-ascend offer one or the other.

    Each vendor's worker has its own `load_model`, so the worker that was built is wrapped.
    """

    module = "vllm.v1.worker.worker_base"
    upstream = "https://github.com/vllm-project/vllm/tree/v0.35.0/vllm/v1/worker/gpu/spec_decode"

    def apply(self, module: ModuleType, edits: Edits) -> None:
        edits.wrap(module.WorkerWrapperBase, "init_device", _then_wait_for_the_draft)

    def required_by(self, speculation: Speculation) -> bool:
        return methods.used_by(speculation).has_draft and settings.DRAFT_LOOKUP.value() == "on"


def _then_wait_for_the_draft(initialize: Original, wrapper: Any) -> None:
    initialize(wrapper)
    if settings.DRAFT_LOOKUP.value() == "on":
        from vllm_accel.plan.apply import plan_of

        worker = wrapper.worker
        if (plan := plan_of(worker.vllm_config)) and plan.features.lookup:
            worker.load_model = partial(_then_attach, worker.load_model, worker)


def _then_attach(load: Original, worker: Any, *args: Any, **kwargs: Any) -> None:
    from vllm_accel.runtime.lookup import runners

    load(*args, **kwargs)
    card = current_card()
    runners.attach(worker, card.lookup_search(), card.synchronous)
