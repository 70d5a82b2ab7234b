"""Calls `LLM.chat` on batches of `concurrency` requests."""

import time
from collections import defaultdict
from typing import Any

from agla_vllm.evaluation.dataset_io import build_chat_messages
from benchmarks.speed.workload import BenchmarkConfig, Job, JobResult, RequestResult


class OfflineRunner:
    def __init__(self, config: BenchmarkConfig, with_agla: bool) -> None:
        from vllm import LLM

        additional_config = {"agla": config.agla_options} if with_agla else {}
        self._llm = LLM(config.model, additional_config=additional_config, **config.engine_args)
        self._timed_step_outputs: list[tuple[float, list[Any]]] = []
        self._cache_salt = ""
        self._patch_output_processor()
        self._patch_renderer()

    def _patch_output_processor(self) -> None:
        """Record when each step's outputs arrive, because `LLM.chat` returns only final ones."""
        output_processor = self._llm.llm_engine.output_processor
        original = output_processor.process_outputs

        def process_outputs(step_outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
            self._timed_step_outputs.append((time.perf_counter(), step_outputs))
            return original(step_outputs, *args, **kwargs)

        output_processor.process_outputs = process_outputs

    def _patch_renderer(self) -> None:
        """Add the job's `cache_salt` to each prompt, because `LLM.chat` has no such parameter."""
        renderer = self._llm.renderer
        original = renderer.render_chat

        def render_chat(*args: Any, prompt_extras: Any = None, **kwargs: Any) -> Any:
            prompt_extras = {**(prompt_extras or {}), "cache_salt": self._cache_salt}
            return original(*args, prompt_extras=prompt_extras, **kwargs)

        renderer.render_chat = render_chat

    def run(self, job: Job) -> JobResult:
        from vllm import SamplingParams

        self._llm.reset_prefix_cache()
        self._llm.reset_mm_cache()
        self._llm.llm_engine.reset_encoder_cache()
        self._cache_salt, results = job.cache_salt, []
        params = SamplingParams(**job.sampling_params, extra_args=job.extra_args)
        chats = [build_chat_messages(request.image_paths, request.text) for request in job.requests]
        start_time = time.perf_counter()
        for start in range(0, len(chats), job.concurrency):
            results += self._run_batch(chats[start : start + job.concurrency], params)
        return JobResult(time.perf_counter() - start_time, results)

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()

    def _run_batch(self, chats: list[Any], params: Any) -> list[RequestResult]:
        self._timed_step_outputs.clear()
        start_time = time.perf_counter()
        outputs = self._llm.chat(chats, params, use_tqdm=False)
        results = defaultdict[str, RequestResult](RequestResult)
        for arrival_time, step_outputs in self._timed_step_outputs:
            for output in step_outputs:
                # The engine's request id is "REQUEST-RANDOM", with the prefix "CHOICE_" if n > 1.
                choice_index, _, request_id = output.request_id.split("-")[0].rpartition("_")
                results[request_id].add_tokens(
                    int(choice_index or 0), output.new_token_ids, arrival_time - start_time
                )
        for output in outputs:
            for choice in output.outputs:
                if choice.finish_reason == "error":
                    raise RuntimeError(f"Request {output.request_id} failed: {choice.stop_reason}")
            results[output.request_id].is_paired = getattr(output, "agla", {}).get("paired", False)
        return [results[output.request_id] for output in outputs]
