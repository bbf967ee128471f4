"""vLLM's GPU worker and model runner, on the CPU."""
# ruff: noqa: E402

from vllm_accel.compat import cuda_on_cpu

cuda_on_cpu.install()

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from vllm.config import CompilationMode
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.workspace import init_workspace_manager

from vllm_accel.compat import worker as compat
from vllm_accel.kernels.host import ops
from vllm_accel.log import get_logger
from vllm_accel.platforms.host import (
    interpreter,
    linear,
    mla,
    model_kernels,
    moe,
    recurrent,
    resources,
)

logger = get_logger(__name__)


class HostWorker(Worker):
    def init_device(self) -> None:
        self.device = torch.device("cpu")
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        init_workspace_manager(self.device)
        interpreter.prepare()
        mla.install()
        moe.install()
        model_kernels.install()
        recurrent.install()
        if compat.has_kernel_registry():
            from vllm_accel.platforms.host import fallbacks

            fallbacks.install()
        self.model_runner = compat.model_runner(self)

    def load_model(self, **options: bool) -> None:
        """Load the target and its draft, and give them the C++ kernels and graphs."""
        super().load_model(**options)
        if ops.NATIVE_ERROR:
            logger.warning(
                "vllm-accel's C++ kernels did not load (%s), so the host platform runs on torch "
                "alone, which is slower. To build them, install g++ and then vllm-accel again.",
                ops.NATIVE_ERROR,
            )
            return
        draft = compat.draft_model(self.model_runner)
        models = [self.get_model()] if draft is None else [self.get_model(), draft]
        for model in models:
            linear.use_native_products(model)
        compiled = self.vllm_config.compilation_config.mode != CompilationMode.NONE
        # A rank records a graph when it first needs one, and the others' experts would not join in.
        eager = self.model_config.enforce_eager or self.parallel_config.data_parallel_size > 1
        if compat.has_kernel_registry() and not eager and not compiled:
            from vllm_accel.platforms.host import drafter
            from vllm_accel.platforms.host.graphs.replay import with_graphs

            for model in models:
                model.forward = with_graphs(model.forward)
            drafter.take_over(self.model_runner.speculator)

    def determine_available_memory(self) -> int:
        # With room for the null block, and for the tokens that a draft looks ahead.
        one_full_request = compat.longest_request_bytes(self, spare_blocks=3)
        return resources.kv_cache_bytes(self.cache_config.kv_cache_memory_bytes, one_full_request)

    def compile_or_warm_up_model(self) -> Any:
        # vLLM leaves one thread, which suits a process that only feeds a GPU.
        torch.set_num_threads(resources.thread_count(self.parallel_config.local_world_size))
        set_random_seed(self.model_config.seed)
        return compat.no_compilation_time()

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()
