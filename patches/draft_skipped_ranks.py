import inspect
from types import ModuleType
from typing import Any

from vllm_accel import methods
from vllm_accel.compat.configs import Setup
from vllm_accel.patching import Consequence, Fix, Original, Span, wraps


class DraftSkippedRanks(Fix):
    """Keeps data-parallel ranks in step when a request nears the longest length. Model runner V1
    then skips the draft on that rank, and the others wait for ever in their draft's passes.

    The rank runs the draft on a dummy batch, as an idle one does.
    """

    module = "vllm.v1.worker.gpu_model_runner"
    upstream = (
        "https://github.com/vllm-project/vllm/blob/v0.25.0/vllm/v1/worker/gpu_model_runner.py"
    )
    releases = Span(fixed="0.25")
    without = Consequence.CRASH
    precautionary = True

    def needed(self, module: ModuleType) -> bool:
        return "dummy_run" not in inspect.getsource(module.GPUModelRunner.sample_tokens)

    def concerns(self, setup: Setup) -> bool:
        drafts = methods.used_by(setup.speculation).has_draft
        return drafts and setup.ranks_in_step and not setup.runner_v2

    @wraps("GPUModelRunner.sample_tokens")
    def _begin(self, sample: Original, runner: Any, *args: Any, **kwargs: Any) -> Any:
        speculative = runner.speculative_config
        runner.accel_owes_a_draft = (
            runner.execute_model_state is not None
            and runner.parallel_config.data_parallel_size > 1
            and speculative is not None
            and (speculative.use_eagle() or speculative.uses_draft_model())
        )
        return sample(runner, *args, **kwargs)

    @wraps("GPUModelRunner.propose_draft_token_ids")
    def _drafted(self, propose: Original, runner: Any, *args: Any, **kwargs: Any) -> Any:
        runner.accel_owes_a_draft = False
        return propose(runner, *args, **kwargs)

    @wraps("GPUModelRunner.eplb_step")
    def _catch_up(self, balance: Original, runner: Any, *args: Any, **kwargs: Any) -> Any:
        """This follows drafting in each step, and may be the ranks' next exchange."""
        if vars(runner).pop("accel_owes_a_draft", False):
            runner.drafter.dummy_run(num_tokens=1)
        return balance(runner, *args, **kwargs)
