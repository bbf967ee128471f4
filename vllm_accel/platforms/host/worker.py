"""vLLM's GPU worker and model runner, on the CPU."""
# ruff: noqa: E402

from vllm_accel.compat import cuda_on_cpu

cuda_on_cpu.install()

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.workspace import init_workspace_manager

from vllm_accel.compat import worker as compat
from vllm_accel.platforms.host import (
    interpreter,
    mla,
    model_kernels,
    moe,
    recurrent,
    resources,
    tuning,
)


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
        tuning.replace_triton_kernels()
        self.model_runner = compat.model_runner(self)

    def load_model(self, **options: bool) -> None:
        super().load_model(**options)
        models = (self.get_model(), compat.draft_model(self.model_runner))
        tuning.accelerate(self.model_runner, [model for model in models if model is not None])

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
