"""Creates the front end's components for one engine, and manages their health and sleep."""

from typing import Any

from vllm.utils.mem_constants import GiB_bytes

from agla_vllm.config import AglaConfig
from agla_vllm.frontend.health import MatcherHealth
from agla_vllm.frontend.input_processor import AglaInputProcessor
from agla_vllm.frontend.media_resender import MediaResender
from agla_vllm.frontend.memory_budget import ImageMemoryBudget
from agla_vllm.frontend.metrics import get_metrics
from agla_vllm.frontend.pairing_policy import PairingPolicy
from agla_vllm.frontend.response_reporter import ResponseReporter
from agla_vllm.frontend.sibling_builder import SiblingRequestBuilder
from agla_vllm.frontend.sibling_dispatcher import AsyncSiblingDispatcher, SiblingDispatcher
from agla_vllm.frontend.view_renderer import ViewRenderer
from agla_vllm.frontend.view_scheduler import ViewScheduler
from agla_vllm.matching.batching import FEATURE_CACHE_BYTES, SharedMatcher
from agla_vllm.matching.loading import start_matcher
from agla_vllm.multimodal.cache import MEDIA_CACHE_BYTES, MediaCache
from agla_vllm.multimodal.processor import ViewProcessorPool
from agla_vllm.utils.logging import logger


class AglaFrontend:
    def __init__(
        self, engine: Any, config: AglaConfig, dispatcher_class: type[SiblingDispatcher]
    ) -> None:
        """Call after the engine has started, so that its memory profile excludes the matcher."""
        self.config = config
        self.matcher, matcher_description = _create_matcher(config)
        self._matcher_health = MatcherHealth(self.matcher)
        processor_pool = ViewProcessorPool(engine.renderer)
        self._view_scheduler = ViewScheduler(
            self,
            config,
            self.matcher,
            ViewRenderer(processor_pool, engine.model_config),
            uses_priority=engine.vllm_config.scheduler_config.policy == "priority",
        )

        self.media_cache = MediaCache(engine.renderer)
        self.memory_budget = ImageMemoryBudget(config, engine.vllm_config)
        pairing_policy = PairingPolicy(engine.vllm_config)
        self.input_processor = AglaInputProcessor(
            config, engine.input_processor, pairing_policy, self.memory_budget, self.matcher
        )
        builder = SiblingRequestBuilder(
            self._view_scheduler, engine.input_processor, self.input_processor, self._matcher_health
        )
        self.dispatcher = dispatcher_class(
            builder, self.memory_budget, pairing_policy, engine.engine_core
        )
        self.resender: MediaResender | None = None
        if dispatcher_class is AsyncSiblingDispatcher:  # `LLMEngine` sends requests in order.
            self.resender = MediaResender(
                self._view_scheduler,
                processor_pool,
                engine.engine_core,
                self.memory_budget.max_request_bytes,
            )
        self.reporter = ResponseReporter()
        self._publish_settings(engine.model_config, matcher_description)

    def _publish_settings(self, model_config: Any, matcher_description: str) -> None:
        """Set the metric `agla_info`, and log the start-up line."""
        config = self.config
        values = config.ratio, config.view_size, model_config.multimodal_config.mm_processor_kwargs
        labels = ("" if value is None else value for value in values)
        get_metrics().info.labels(config.matcher, *labels).set(1)
        options = config.model_dump(exclude={"matcher", "matcher_device", "image_memory_gb"})
        logger.info(
            "AGLA is on: %s; up to %.2f GiB of host memory for images; %s",
            matcher_description,
            (self.memory_budget.limit_bytes + MEDIA_CACHE_BYTES) / GiB_bytes,
            " ".join(f"{name}={value}" for name, value in options.items() if value is not None),
        )

    def is_healthy(self) -> bool:
        return self._matcher_health.check_health() and not self._view_scheduler.is_exhausted

    def sleep(self) -> None:
        """Offload the matcher. Waits for the pending views, since each would wake it."""
        self._view_scheduler.join()
        if self.matcher:
            self.matcher.sleep().result()

    def wake_up(self) -> None:
        if self.matcher:
            self.matcher.wake_up().result()


def _create_matcher(config: AglaConfig) -> tuple[SharedMatcher | None, str]:
    """Return the matcher, and its description for the start-up line."""
    if not config.has_matcher:
        return None, "no matcher"
    # Half, so that a job queued behind a hung batch can still finish within config.timeout.
    batch_timeout_s, metrics = config.timeout / 2, get_metrics()
    name, device = config.matcher, config.matcher_device
    if address := config.matcher_ray:
        from agla_vllm.matching.ray_pool import RayMatcherPool

        pool = RayMatcherPool(
            address, config.matcher_replicas, name, device, batch_timeout_s, metrics.observe_batch
        )
        return pool, f"matcher {name} on Ray, on {pool.device}"

    def observe_batch(batch_size: int, num_cache_hits: int) -> None:
        metrics.observe_batch(batch_size, num_cache_hits)
        metrics.observe_gpu_memory(device)

    assert device is not None  # Resolved by `place_matcher`.
    batched_matcher = start_matcher(name, device, batch_timeout_s, observe_batch)
    weight_bytes = sum(weight.nbytes for weight in batched_matcher.matcher.model.parameters())
    return batched_matcher, (
        f"matcher {name} on {device}, with {weight_bytes / GiB_bytes:.2f} GiB of weights and up "
        f"to {FEATURE_CACHE_BYTES / GiB_bytes:.2f} GiB of cached features"
    )
