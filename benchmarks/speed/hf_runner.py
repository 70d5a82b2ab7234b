"""The baseline AGLA loop: one request at a time, on transformers, with two KV caches.

It uses the plugin's matcher and feature cache, and on a CPU the engine's oneDNN matrix products.
"""

import math
import time
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, Self

import torch
import transformers as hf
from PIL import Image

from agla_vllm.config import AglaConfig
from agla_vllm.matching.batching import BatchedMatcher
from agla_vllm.matching.images import to_rgb
from agla_vllm.matching.loading import load_matcher
from agla_vllm.matching.views import compute_relevances, create_view
from agla_vllm.utils.onednn import use_onednn
from benchmarks.speed.workload import (
    BenchmarkConfig,
    BenchmarkRequest,
    Job,
    JobResult,
    RequestResult,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class HFModel:
    model: Any
    processor: Any

    @classmethod
    def from_pretrained(cls, name: str, engine_args: dict[str, Any]) -> Self:
        dtype = engine_args.get("dtype", "float32" if DEVICE == "cpu" else "auto")
        model = hf.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype).to(DEVICE)
        if DEVICE == "cpu" and model.dtype == torch.float32:
            use_onednn(model.requires_grad_(False))
        processor_kwargs = engine_args.get("mm_processor_kwargs", {})
        return cls(model, hf.AutoProcessor.from_pretrained(name, **processor_kwargs))

    @torch.no_grad()
    def generate_logits(
        self, images: list[Image.Image], text: str
    ) -> Generator[torch.Tensor, Any, None]:
        """Yield each step's logits. The caller passes the sampled token back with `send`."""
        content = [*({"type": "image"} for _ in images), {"type": "text", "text": text}]
        messages = [{"role": "user", "content": content}]
        prompt = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = self.processor(text=prompt, images=images, return_tensors="pt")
        output = self.model(**inputs.to(DEVICE, self.model.dtype), logits_to_keep=1)
        # Qwen-VL stores a prompt's position offset on the model, which both sequences use.
        rope_deltas = getattr(self.model.model, "rope_deltas", None)
        while True:
            token_id = yield output.logits[0, -1].float()
            self.model.model.rope_deltas = rope_deltas
            output = self.model(torch.tensor([[token_id]], device=DEVICE), cache=output.cache)


class HFRunner:
    def __init__(self, config: BenchmarkConfig) -> None:
        self._config = AglaConfig.parse(config.agla_options)
        if self._config.view in ("feature", "noise"):
            raise ValueError(
                f"The transformers arm does not support view={self._config.view!r}. Choose "
                "another view, or omit this arm from --arms."
            )
        self._model = HFModel.from_pretrained(config.model, config.engine_args)
        self._matcher = None
        if self._config.has_matcher:
            matcher = load_matcher(self._config.matcher, DEVICE)
            self._matcher = BatchedMatcher(matcher, use_worker_thread=False)
        eos_ids = self._model.model.generation_config.eos_token_id
        self._stop_token_ids = {self._model.processor.tokenizer.eos_token_id}
        self._stop_token_ids.update(eos_ids if isinstance(eos_ids, list) else [eos_ids])

    def run(self, job: Job) -> JobResult:
        start_time = time.perf_counter()
        results = [self._run_request(request, job) for request in job.requests]
        return JobResult(time.perf_counter() - start_time, results)

    def close(self) -> None:
        """Do nothing: this runner has no engine process to shut down."""

    def _run_request(self, request: BenchmarkRequest, job: Job) -> RequestResult:
        start_time, result = time.perf_counter(), RequestResult(is_paired=True)
        images = list(map(to_rgb, request.image_paths))
        view = create_view(self._config, request.text, matcher=self._matcher)
        view_images = [
            view(image, *compute_relevances([image], view, self._matcher, job.cache_salt))
            for image in images
        ]
        primary_weight, sibling_weight = self._config.weights
        log_beta = math.log(self._config.beta) if self._config.beta else -math.inf
        for choice_index in range(job.sampling_params["n"]):
            primary = self._model.generate_logits(images, request.text)
            sibling = self._model.generate_logits(view_images, request.text)
            token_id = None
            for _ in range(job.sampling_params["max_tokens"]):
                primary_logits, sibling_logits = primary.send(token_id), sibling.send(token_id)
                fused_logits = primary_weight * primary_logits + sibling_weight * sibling_logits
                fused_logits[primary_logits < primary_logits.max() + log_beta] = -torch.inf
                token_id = _sample_token(fused_logits, job.sampling_params["temperature"])
                result.add_tokens(choice_index, [token_id], time.perf_counter() - start_time)
                if token_id in self._stop_token_ids:
                    break
        return result


def _sample_token(logits: torch.Tensor, temperature: float) -> int:
    return int((logits / temperature).softmax(0).multinomial(1) if temperature else logits.argmax())
