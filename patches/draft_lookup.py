from functools import partial
from typing import Any

from vllm_accel import guard, methods, settings
from vllm_accel.patching import Feature, Original, Speculation, wraps
from vllm_accel.platforms.catalog import current_card


class DraftLookup(Feature):
    """Lets a request copy from its context, where that beats the draft. vLLM and vllm-ascend
    offer one or the other.

    Each vendor's worker has its own `load_model`, so the worker that was built is wrapped.
    """

    module = "vllm.v1.worker.worker_base"
    upstream = "https://github.com/vllm-project/vllm/tree/v0.35.0/vllm/v1/worker/gpu/spec_decode"

    def required_by(self, speculation: Speculation) -> bool:
        return methods.used_by(speculation).has_draft and settings.DRAFT_LOOKUP.value() == "on"

    @wraps("WorkerWrapperBase.init_device")
    def _then_wait_for_the_draft(self, initialize: Original, wrapper: Any) -> None:
        initialize(wrapper)
        if settings.DRAFT_LOOKUP.value() == "on":
            from vllm_accel.plan.apply import plan_of

            worker = wrapper.worker
            if (plan := plan_of(worker.vllm_config)) and plan.features.lookup:
                attach = partial(_then_attach, worker)
                worker.load_model = guard.wrap(self.name, attach, worker.load_model)


def _then_attach(worker: Any, load: Original, *args: Any, **kwargs: Any) -> None:
    from vllm_accel.runtime.lookup import runners

    load(*args, **kwargs)
    card = current_card()
    runners.attach(worker.model_runner, card.lookup_search(), card.synchronous)
