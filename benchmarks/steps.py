"""Measure the plugin's Python overhead per decode step, in ms, with many pairs. No model runs."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from benchmarks.launch import LOOPBACK_ENV

NUM_STEPS = 150
SCHEDULE_OVERHEAD_LABEL = "All of `schedule`, minus vLLM's scheduler on as many sequences"
# The engine only supplies configurations and a front end, so it is as small as possible.
ENGINE_ARGS = {
    "additional_config": {"agla": {"method": "vcd"}},
    "dtype": "float32",
    "max_model_len": 128,
    "max_num_seqs": 128,
    "kv_cache_memory_bytes": 16 << 20,
    "gpu_memory_utilization": 0.05,
}


def measure_ms(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return 1e3 * (time.perf_counter() - start_time)


def measure_median_ms(function: Callable[[], object]) -> float:
    return statistics.median(measure_ms(function) for _ in range(NUM_STEPS))


def create_decoding_engine(template: Any, mode: str, num_requests: int, **kwargs: Any) -> Any:
    """Return a ScriptedEngine with `num_requests` requests that have finished their prefill."""
    from vllm.v1.outputs import ModelRunnerOutput

    from benchmarks.scripted_engine import SchedulerTestConfig, ScriptedEngine, ScriptedRequest

    config = SchedulerTestConfig(
        num_blocks=200 * num_requests,
        max_num_seqs=2 * num_requests,
        token_budget=8192,
        max_model_len=1500,
    )
    engine = ScriptedEngine(template, config, **kwargs)

    def execute_model(scheduler_output: Any) -> Any:
        request_ids = list(scheduler_output.num_scheduled_tokens)
        scheduled = map(engine.scheduler.requests.get, request_ids)
        token_ids = [[] if request.is_prefill_chunk else [10] for request in scheduled]
        return ModelRunnerOutput(request_ids, sampled_token_ids=token_ids)

    engine.worker.execute_model = execute_model  # type: ignore[method-assign]
    requests = [
        engine.add_request(ScriptedRequest(f"r{i}", mode, max_tokens=1400))
        for i in range(num_requests)
    ]
    engine.run_until(lambda: all(request.output_token_ids for request in requests))
    return engine


def measure_scheduler(template: Any, num_pairs: int) -> dict[str, float]:
    """Return PairScheduler's overhead over vLLM's scheduler, by label."""
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.scheduler import Scheduler

    agla_engine = create_decoding_engine(template, "eager", num_pairs)
    baseline_engine = create_decoding_engine(
        template, "plain", 2 * num_pairs, scheduler_class=AsyncScheduler
    )

    def measure_schedule(engine: Any) -> float:
        outputs = []
        elapsed_ms = measure_ms(lambda: outputs.append(engine.scheduler.schedule()))
        engine.batch_queue.append((outputs[0], engine.worker.execute_model(outputs[0])))
        engine.scheduler.update_from_output(*engine.batch_queue.popleft())
        return elapsed_ms

    def measure_update(scheduler: Any) -> float:
        def update_requests() -> None:
            for request in scheduler.running:
                scheduler._update_request_with_output(request, [10], is_stale=False)
            scheduler.make_stats()

        return measure_median_ms(update_requests)

    overhead_ms = statistics.median(
        measure_schedule(agla_engine) - measure_schedule(baseline_engine) for _ in range(NUM_STEPS)
    )
    scheduler, scheduler_output = agla_engine.scheduler, agla_engine.scheduler.schedule()

    def call_overrides(*_: Any) -> Any:
        for request in scheduler.running:
            scheduler._clip_prefill_chunk_end(request, 0, 1)
        return scheduler_output

    # vLLM's methods are stubbed, so that only the overrides are timed.
    with patch.object(Scheduler, "schedule", call_overrides):
        schedule_ms = measure_median_ms(scheduler.schedule)
    with patch.object(Scheduler, "_update_request_with_output", lambda *_, **__: ([10], False)):
        update_ms = measure_update(scheduler) - measure_update(baseline_engine.scheduler)
    return {
        SCHEDULE_OVERHEAD_LABEL: overhead_ms,
        "Scheduling": schedule_ms,
        "Processing outputs": update_ms,
    }


def measure_logits_processor(vllm_config: Any, num_pairs: int) -> float:
    """Return FusionLogitsProcessor's time per step, with its kernel stubbed."""
    import numpy as np
    import torch
    from vllm import SamplingParams

    from agla_vllm.protocol import AglaMetadata, Role, copy_with_metadata
    from agla_vllm.worker import logits_processor

    num_requests, device = 2 * num_pairs, vllm_config.device_config.device
    processor = logits_processor.FusionLogitsProcessor(
        vllm_config, SimpleNamespace(max_num_reqs=num_requests, vocab_size=8, device=device)
    )
    for index in range(num_requests):
        metadata = AglaMetadata(Role.PRIMARY + index % 2, pair_id=index // 2)
        processor.add_request(index, copy_with_metadata(SamplingParams(), metadata))
    context = SimpleNamespace(idx_mapping_np=np.random.default_rng(0).permutation(num_requests))
    zeros = torch.zeros(num_requests, 1, device=device)
    flags = torch.zeros(num_requests, 2, dtype=torch.bool, device=device)

    def run_step() -> None:
        processor.apply(zeros, context)
        output = SimpleNamespace(sampled_token_ids=zeros, num_nans=None)
        processor.postprocess_sampler_output(output)

    with patch.object(logits_processor, "fuse_logits", lambda *_: flags):
        return measure_median_ms(run_step)


def measure_front_end(llm_engine: Any, num_pairs: int) -> float:
    """Return the sibling dispatcher's time to process one step's outputs."""
    from vllm import SamplingParams
    from vllm.v1.engine import EngineCoreOutput

    from agla_vllm.frontend.accessor import get_frontend
    from agla_vllm.frontend.request_context import AglaResponseInfo
    from agla_vllm.frontend.sibling_dispatcher import PrimaryState

    frontend = get_frontend(llm_engine)
    assert frontend is not None
    dispatcher, params = frontend.dispatcher, SamplingParams()
    primaries = {
        f"r{i}": PrimaryState(f"r{i}", params, None, AglaResponseInfo(), None, outcome="paired")
        for i in range(num_pairs)
    }
    outputs = [EngineCoreOutput(request_id, [10]) for request_id in primaries]
    with patch.object(dispatcher, "primaries", primaries):
        return measure_median_ms(lambda: dispatcher.process_outputs(outputs))


def measure_components(llm_engine: Any, num_pairs: int) -> dict[str, float]:
    return measure_scheduler(llm_engine.engine_core.engine_core.scheduler, num_pairs) | {
        "Sampler, without its kernel": measure_logits_processor(llm_engine.vllm_config, num_pairs),
        "Front end": measure_front_end(llm_engine, num_pairs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=256, help="Default: %(default)s.")
    num_pairs = parser.parse_args().pairs
    # Set before vLLM is imported, so that the scheduler is in this process.
    os.environ.update(LOOPBACK_ENV, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    from benchmarks import tiny_models

    with tempfile.TemporaryDirectory() as model_directory:
        tiny_models.write_llava(model_directory)
        llm = LLM(model_directory, **ENGINE_ARGS)
        try:
            times_ms = measure_components(llm.llm_engine, num_pairs)
        finally:
            llm.llm_engine.engine_core.shutdown()
            cleanup_dist_env_and_memory()
    overhead_ms = times_ms.pop(SCHEDULE_OVERHEAD_LABEL)
    times_ms |= {"Total": sum(times_ms.values()), SCHEDULE_OVERHEAD_LABEL: overhead_ms}
    for label, elapsed_ms in times_ms.items():
        print(f"| {label} | {elapsed_ms:.3f} |")


if __name__ == "__main__":
    main()
