import inspect
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from vllm_accel.compat.configs import Setup
from vllm_accel.patching import Consequence, Edits, Fix, Misfit, Original, Span, wraps


class AiterFaOrder(Fix):
    """Puts new prompts last in model runner V2's batches, as ROCM_AITER_FA expects. That backend
    ignores the cached tokens of every request after the first new prompt, so a prefix hit or a
    prompt's later chunk gives wrong output beside a shorter prompt.

    vLLM 0.35 makes the backend take any order instead, which needs changes to its kernels too.
    """

    module = "vllm.v1.worker.gpu.model_runner"
    upstream = (
        "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/attention/backends/utils.py"
    )
    releases = Span(fixed="0.35")
    without = Consequence.WRONG_OUTPUT
    backends = ("ROCM_AITER_FA",)
    _last: frozenset[str] = frozenset()

    def needed(self, module: ModuleType) -> bool:
        from vllm.v1.attention.backends.utils import split_decodes_prefills_and_extends as split

        return "is_prefill.int().argmax" in inspect.getsource(split)

    def probe(self, module: ModuleType) -> None:
        if "sorted(num_tokens_per_req" not in inspect.getsource(module):
            raise Misfit("the runner orders its batch in another way")

    def concerns(self, setup: Setup) -> bool:
        return setup.runner_v2

    def apply(self, module: ModuleType, edits: Edits) -> None:
        """The runner sorts in the middle of a long method, so the module gets its own `sorted`."""
        super().apply(module, edits)
        edits.put(vars(module), "sorted", self._sorted)

    def _sorted(self, items: Iterable[Any], **options: Any) -> list[Any]:
        ordered = sorted(items, **options)
        if self._last:
            ordered.sort(key=lambda item: isinstance(item, str) and item in self._last)
        return ordered

    @wraps("GPUModelRunner.prepare_inputs", "scheduler_output")
    def with_new_prompts_last(
        self, prepare: Original, runner: Any, scheduler_output: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """A prompt that is no longer than a verify step stays among the decodes."""
        new = [r.req_id for r in scheduler_output.scheduled_new_reqs if not r.num_computed_tokens]
        if new and (longest_decode := _longest_decode(runner)):
            tokens = scheduler_output.num_scheduled_tokens
            self._last = frozenset(name for name in new if tokens.get(name, 0) > longest_decode)
        try:
            return prepare(runner, scheduler_output, *args, **kwargs)
        finally:
            self._last = frozenset()


def _longest_decode(runner: Any) -> int:
    """Return the most tokens that ROCM_AITER_FA takes for a decode, or 0 if no layer uses it."""
    groups = (group for groups in runner.attn_groups for group in groups)
    builders = (builder for group in groups for builder in group.metadata_builders)
    aiters = (b for b in builders if type(b).__name__ == "AiterFlashAttentionMetadataBuilder")
    return max((builder.reorder_batch_threshold for builder in aiters), default=0)
