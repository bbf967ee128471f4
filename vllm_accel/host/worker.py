"""vLLM's GPU worker and model runner, on the CPU."""

import vllm.v1.worker.cpu.shm  # noqa: F401  # isort: skip  (stands in for streams and events)

from contextlib import AbstractContextManager, nullcontext

import torch
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.cpu.model_runner import CPUModelRunner
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_accel.host import resources, tuning


class HostWorker(Worker):
    def init_device(self) -> None:
        self.device = torch.device("cpu")
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        tuning.replace_triton_kernels()
        self.model_runner = CPUModelRunner(self.vllm_config, self.device)

    def load_model(self, **options: bool) -> None:
        super().load_model(**options)
        for model in (self.get_model(), self.get_draft_model()):
            if model is not None:
                tuning.accelerate(model, self.vllm_config)

    def determine_available_memory(self) -> int:
        # With room for the null block, and for the tokens that a draft looks ahead.
        one_full_request = sum(
            layer.max_memory_usage_bytes(self.vllm_config) + 3 * layer.spec.page_size_bytes
            for layer in self.get_kv_cache_layer_configs().values()
        )
        return resources.kv_cache_bytes(self.cache_config.kv_cache_memory_bytes, one_full_request)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        # vLLM leaves one thread, which suits a process that only feeds a GPU.
        torch.set_num_threads(resources.thread_count(self.parallel_config.local_world_size))
        set_random_seed(self.model_config.seed)
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()
