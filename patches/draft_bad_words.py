import inspect
import sys
from functools import cache
from types import ModuleType
from typing import Any

from vllm_accel.compat.configs import Setup
from vllm_accel.patching import Consequence, Fix, Original, Span, wraps


class DraftBadWords(Fix):
    """Keeps `bad_words` out of accepted draft tokens in model runner V2, whose kernel reads each
    draft token one place too early.
    """

    module = "vllm.v1.worker.gpu.sample.bad_words"
    upstream = "https://github.com/vllm-project/vllm/pull/52311"
    releases = Span(fixed="0.28")
    without = Consequence.WRONG_OUTPUT
    precautionary = True

    def needed(self, module: ModuleType) -> bool:
        return _reads_early(module)

    def concerns(self, setup: Setup) -> bool:
        return setup.speculation is not None and setup.runner_v2

    @wraps("BadWordsState.apply_bad_words", "input_ids", "expanded_local_pos")
    def _with_later_tokens(self, ban: Original, *args: Any) -> None:
        *others, input_ids, expanded_local_pos = args
        # vllm-ascend puts its own kernel there, and mended that in an earlier release.
        launcher = sys.modules[self.module].apply_bad_words
        shift = int(_reads_early(sys.modules[launcher.__module__]))
        ban(*others, input_ids[shift:], expanded_local_pos)


@cache
def _reads_early(module: ModuleType) -> bool:
    return "cur_req_first_pos + spec_offset)" in inspect.getsource(module)
