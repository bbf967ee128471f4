from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from vllm_accel import guard
from vllm_accel.compat.configs import Setup
from vllm_accel.patching import Consequence, Fix, Original, Span, probes, wraps


class DraftMinTokens(Fix):
    """Makes model runner V1 honour `min_tokens` under async scheduling. It counts the last step's
    rejected draft tokens as output, and so allows a stop token too early.
    """

    module = "vllm.v1.worker.gpu_model_runner"
    upstream = (
        "https://github.com/vllm-project/vllm/blob/v0.23.0/vllm/v1/worker/gpu_model_runner.py"
    )
    releases = Span("0.19", "0.34")
    without = Consequence.WRONG_OUTPUT
    precautionary = True

    def needed(self, module: ModuleType) -> bool:
        """Earlier releases wait for the last step, and never guess what it has accepted."""
        return "use_async_spec_decode" in probes.names_used(module.GPUModelRunner._update_states)

    def concerns(self, setup: Setup) -> bool:
        return setup.speculation is not None and setup.async_scheduling and not setup.runner_v2

    @wraps("GPUModelRunner._update_states", "scheduler_output")
    def then_recount(self, update: Original, runner: Any, *args: Any, **kwargs: Any) -> Any:
        # It returns what corrects its guess, which the runner calls before it samples.
        correct = update(runner, *args, **kwargs)
        return correct and guard.wrap(self.name, partial(_recount, runner), correct)


def _recount(runner: Any, correct: Callable[[], None]) -> None:
    from vllm.v1.sample.logits_processor import BatchUpdate, MinTokensLogitsProcessor

    batch = runner.input_batch
    guesses = [
        (row, request, request.num_computed_tokens)
        for row, request in enumerate(runner.requests[name] for name in batch.req_ids)
        if request.sampling_params.min_tokens
    ]
    correct()
    recounted = []
    for row, request, guess in guesses:
        if request.num_computed_tokens < guess:
            tokens = request.output_token_ids
            del tokens[request.num_computed_tokens + 1 - request.num_prompt_tokens :]
            recounted.append((row, request.sampling_params, request.prompt_token_ids, tokens))
    for processor in batch.logitsprocs.all if recounted else ():
        if isinstance(processor, MinTokensLogitsProcessor):  # It may have forgotten the request.
            processor.update_state(BatchUpdate(batch.num_reqs, (), recounted, ()))
