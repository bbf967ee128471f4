from types import ModuleType
from typing import Any

from vllm_accel import methods
from vllm_accel.compat.configs import Setup
from vllm_accel.compat.version import Span
from vllm_accel.patching import Consequence, Fix, Original, wraps


class AscendDraftModelGraphs(Fix):
    """Runs a draft model outside the graphs, and leaves the target in them. vllm-ascend gives such
    a draft vLLM's input buffers, and fails when it captures it.
    """

    module = "vllm_ascend.worker.v2.spec_decode.standalone_ar.speculator"
    upstream = "https://github.com/vllm-project/vllm-ascend/tree/v0.35.0rc1/vllm_ascend/worker/v2"
    releases = Span(began="0.35")
    without = Consequence.CRASH

    def needed(self, module: ModuleType) -> bool:
        own = vars(module.AscendStandaloneARSpeculator)
        return "__init__" not in own and "init_cudagraph_manager" not in own

    def concerns(self, setup: Setup) -> bool:
        is_a_model = methods.used_by(setup.speculation) is methods.DRAFT_MODEL
        return is_a_model and setup.graph_mode != "NONE"

    @wraps("AscendStandaloneARSpeculator.init_cudagraph_manager", "cudagraph_mode")
    def _without_graphs(self, initialize: Original, speculator: Any, cudagraph_mode: Any) -> None:
        initialize(speculator, type(cudagraph_mode).NONE)

    @wraps("AscendStandaloneARSpeculator.capture")
    def _capture_nothing(self, capture: Original, speculator: Any) -> None:
        """vLLM would call vllm-ascend's graph manager with an argument that it does not take."""
