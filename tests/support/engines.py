"""Offline engines on the tiny models, in this process."""

import gc
from contextlib import contextmanager
from operator import attrgetter

from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

from agla_vllm.frontend.accessor import get_frontend
from agla_vllm.frontend.metrics import get_metrics

from .server import GPU_MEMORY_UTILIZATION

MAX_MODEL_LEN = 128
SMALL_ENGINE_ARGS = {
    "dtype": "float32",
    "max_model_len": MAX_MODEL_LEN,
    "kv_cache_memory_bytes": 16 << 20,
}
SMALL_ENGINE_ARGS |= {"gpu_memory_utilization": GPU_MEMORY_UTILIZATION, "max_num_seqs": 128}


@contextmanager
def create_llm(model, matcher=None, agla=None, **options):
    """Yield an LLM, then shut it down. AGLA is off unless `matcher` or `agla` is set."""
    agla = agla or (matcher and {"matcher": matcher})
    llm = LLM(
        model, additional_config={"agla": agla} if agla else {}, **(SMALL_ENGINE_ARGS | options)
    )
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        gc.unfreeze()
        cleanup_dist_env_and_memory()


def get_scheduler(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def make_prompt(text, *images, **prompt_fields):
    return {"prompt": text, "multi_modal_data": {"image": list(images)}, **prompt_fields}


def make_params(max_tokens, temperature=0, **options):
    """Return SamplingParams, with the `agla*` options moved into `extra_args`."""
    extra_args = {key: options.pop(key) for key in list(options) if key.startswith("agla")}
    return SamplingParams(
        max_tokens=max_tokens, temperature=temperature, extra_args=extra_args, **options
    )


def get_token_ids(output, choice=0):
    return list(output.outputs[choice].token_ids)


def get_outcome_counts():
    samples = get_metrics().requests.collect()[0].samples
    return {s.labels["outcome"]: int(s.value) for s in samples if s.name.endswith("_total")}


@contextmanager
def count_outcomes():
    """Yield a dict that, on exit, holds the increase of `agla_requests_total` by outcome."""
    before, increases = get_outcome_counts(), {}
    yield increases
    increases.update({k: n - before[k] for k, n in get_outcome_counts().items() if n > before[k]})


def assert_scheduler_is_empty(scheduler):
    attribute_names = (
        "requests",
        "running",
        "waiting",
        "lockstep.pair_by_primary",
        "lockstep.pair_by_request",
        "lockstep.unsynchronized_pairs",
        "parked_requests",
        "unpaired_primaries",
        "kv_cache_manager.retained_requests",
    )
    sizes = {name: len(attrgetter(name)(scheduler)) for name in attribute_names}
    assert sizes == dict.fromkeys(attribute_names, 0)
    assert scheduler.get_request_counts() == (0, 0)
    assert not scheduler.deferred_waiting
    assert scheduler.kv_cache_manager.usage == 0
    encoder_cache = scheduler.encoder_cache_manager
    assert encoder_cache.num_freeable_slots == encoder_cache.cache_size


def assert_no_leaks(llm):
    assert_scheduler_is_empty(get_scheduler(llm))
    assert not get_frontend(llm.llm_engine).dispatcher.primaries
    assert get_frontend(llm.llm_engine).memory_budget.used_bytes == 0
    assert not llm.llm_engine.has_unfinished_requests()
