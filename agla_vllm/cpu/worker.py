"""vLLM's GPU worker, without the steps that need a GPU."""

# Imported first, because it replaces CUDA streams, events and pinned memory with stubs,
# and the modules below bind some of those names when they are imported.
import vllm.v1.worker.cpu.shm  # noqa: F401  # isort: skip

from contextlib import AbstractContextManager, nullcontext

import torch
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from agla_vllm.cpu import interpreter, linear, linear_attention

DEFAULT_KV_CACHE_BYTES = 2 << 30


class InterpretedCpuWorker(Worker):
    def init_device(self) -> None:
        self.device = torch.device("cpu")
        linear.patch_unquantized_gemm()
        if self.model_config.is_hybrid:
            linear_attention.patch_gated_delta_net()
        interpreter.patch_interpreter_caching()
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            current_platform.dist_backend,
        )
        set_random_seed(self.model_config.seed)
        self._init_workspace_and_model_runner()

    def determine_available_memory(self) -> int:
        # No profiling run: it is slow on a CPU, and host memory is shared with other processes.
        return self.cache_config.kv_cache_memory_bytes or DEFAULT_KV_CACHE_BYTES

    def compile_or_warm_up_model(self) -> CompilationTimes:
        # Nothing to compile. Reseed as the GPU worker does, so that
        # data-parallel replicas draw different samples.
        set_random_seed(self.model_config.seed, self.parallel_config.data_parallel_index)
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def sleep(self, level: int = 1) -> None:
        """Do nothing: the weights and the KV cache are already in host memory."""

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Do nothing: `sleep` offloads nothing."""

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager:
        # The pools exist for sleep mode and need a device allocator.
        return nullcontext()
