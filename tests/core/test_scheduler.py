"""The real scheduler, driven by a scripted model."""

import random
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st
from vllm import SamplingParams
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import ManagerConfig
from vllm.v1.request import RequestStatus

from agla_vllm.core.scheduler import MISSING_METADATA_ERROR
from agla_vllm.protocol import AglaMetadata, Role
from benchmarks.scripted_engine import (
    EOS_TOKEN_ID,
    VIEW_ERROR,
    SchedulerTestConfig,
    ScriptedEngine,
    ScriptedRequest,
)
from tests.support.engines import assert_scheduler_is_empty, create_llm, get_scheduler

MAX_IN_FLIGHT_STEPS = 4
CONFIGS = st.builds(
    SchedulerTestConfig,
    pipeline_parallel_size=st.integers(1, 4),
    num_async_steps=st.integers(0, 3),
    # One sequence of max_model_len tokens needs 5 blocks, and two need 9.
    num_blocks=st.sampled_from([5, 6, 7, 8, 9, 10, 13, 40]),
    watermark=st.sampled_from([0, 0, 0.15]),
    max_num_seqs=st.sampled_from([2, 3, 5, 8]),
    token_budget=st.sampled_from([8, 9, 17, 64]),
    policy=st.sampled_from(["fcfs", "priority"]),
    enable_prefix_caching=st.booleans(),
).filter(
    lambda config: config.pipeline_parallel_size + config.num_async_steps <= MAX_IN_FLIGHT_STEPS
)


@pytest.fixture(scope="module")
def template(tiny_llava, tiny_siglip):
    with create_llm(tiny_llava, tiny_siglip) as llm:
        yield get_scheduler(llm)


def make_random_request(rng, request_id):
    suffix_token_ids = tuple(rng.choices([6, 7], k=rng.choice([0, 1, 2, 3, 15, 16])))
    # The encoder cache holds at least 36 tokens, and must fit two images if one ends the prompt.
    image_sizes = [12, 15, 18] + [36] * bool(suffix_token_ids)
    num_image_tokens = rng.choice(image_sizes)
    return ScriptedRequest(
        request_id,
        mode=rng.choice(["lazy", "lazy", "eager", "plain"]),
        prefix_token_ids=(4,) * rng.choice([0, 1, 4]),
        suffix_token_ids=suffix_token_ids,
        image_id=rng.choice("abc"),
        num_image_tokens=num_image_tokens,
        num_view_tokens=rng.choice([num_image_tokens, num_image_tokens, rng.choice(image_sizes)]),
        max_tokens=rng.choice([1, 2, 5, 20, 60]),
        priority=rng.randrange(3),
        view_fails=rng.random() < 0.08,
    )


def abort_requests(engine, request_ids):
    for request in engine.scheduler.finish_requests(request_ids, RequestStatus.FINISHED_ABORTED):
        engine.requests[request.request_id].finish_reason = "abort"


def pause_and_resume(engine, mode):
    """Pause as `EngineCoreProc.pause_scheduler` does, then resume."""
    scheduler = engine.scheduler
    if mode == "abort":
        abort_requests(engine, None)
    scheduler.set_pause_state(PauseState.PAUSED_ALL if mode == "keep" else PauseState.PAUSED_NEW)
    engine.run_until(lambda: not engine.has_work)
    if mode != "keep":
        assert not scheduler.running
        primaries = *scheduler.parked_requests, *scheduler.lockstep.pair_by_primary
        assert not any(primary.num_output_tokens for primary in primaries)
    scheduler.set_pause_state(PauseState.UNPAUSED)


def assert_gauges_count_clients_only(engine):
    stats = engine.scheduler.make_stats()
    gauges = stats.num_running_reqs, stats.num_waiting_reqs, stats.num_skipped_waiting_reqs
    assert min(gauges) >= 0
    assert sum(gauges) == sum(request.finish_reason is None for request in engine.requests.values())


def assert_output_is_exact(request, max_pair_len, max_model_len=64):
    max_len = max_model_len if request.mode == "plain" else max_pair_len
    expected, needs_sibling = request.compute_expected_output(max_len)
    if request.finish_reason in ("stop", "length"):
        assert request.output_token_ids == expected
        assert request.num_sibling_requests == needs_sibling
        return
    assert request.output_token_ids == expected[: len(request.output_token_ids)]
    if request.finish_reason == "error" and request.error == VIEW_ERROR:
        assert request.view_fails
    elif request.finish_reason == "error":
        prompt_len = len(request.build_prompt(is_view="With its AGLA view" in request.error))
        assert f"has {prompt_len} tokens" in request.error
        assert prompt_len >= max_pair_len


@settings(
    max_examples=600,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],  # A seed does not shrink.
    suppress_health_check=list(HealthCheck),
)
@given(config=CONFIGS, seed=st.integers(0, 2**32))
@example(
    config=SchedulerTestConfig(
        num_async_steps=3, num_blocks=10, max_num_seqs=5, token_budget=17, policy="priority"
    ),
    seed=731,
)
@example(
    config=SchedulerTestConfig(num_async_steps=3, num_blocks=10, max_num_seqs=2, token_budget=8),
    seed=1291,
)
def test_every_output_is_exact_through_arrivals_aborts_preemptions_and_pauses(
    template, config, seed
):
    rng, engine = random.Random(seed), ScriptedEngine(template, config)
    scheduler = engine.scheduler
    scheduler._ec_transfer_pending = lambda *_: rng.random() < 0.02  # vLLM skips the request.
    for step_index in range(150):
        if rng.random() < 0.15:
            engine.add_request(make_random_request(rng, f"r{step_index}"))
        if engine.pending_sibling_requests and rng.random() < 0.3:
            engine.send_sibling_response(rng.randrange(len(engine.pending_sibling_requests)))
        if engine.requests and rng.random() < 0.03:
            abort_requests(engine, [rng.choice(list(engine.requests))])
        if rng.random() < 0.01:
            scheduler.reset_prefix_cache(reset_running_requests=True)
        if rng.random() < 0.015:
            pause_and_resume(engine, rng.choice(["wait", "wait", "wait", "keep", "abort"]))
        engine.step()
        assert_gauges_count_clients_only(engine)
    engine.run_to_completion()

    for request in engine.requests.values():
        assert_output_is_exact(request, config.max_pair_len)
    assert_scheduler_is_empty(scheduler)
    assert not engine.worker.request_states


@pytest.mark.parametrize("num_stages", [1, 3])
@pytest.mark.parametrize(
    ("mode", "background_mode"),
    [("plain", "eager"), ("plain", "lazy"), ("eager", "plain"), ("lazy", "plain")],
)
def test_a_request_is_not_starved_by_requests_of_another_mode(
    template, mode, background_mode, num_stages
):
    engine = ScriptedEngine(
        template,
        SchedulerTestConfig(pipeline_parallel_size=num_stages, max_num_seqs=3, num_blocks=10),
    )

    def refill_and_check_finished():
        while sum(request.finish_reason is None for request in engine.requests.values()) < 8:
            index = len(engine.requests)
            engine.add_request(
                ScriptedRequest(
                    f"r{index}", mode if index == 7 else background_mode, image_id=f"image{index}"
                )
            )
        return engine.requests["r7"].finish_reason

    engine.run_until(refill_and_check_finished)
    assert_output_is_exact(engine.requests["r7"], 64)
    assert len(engine.requests) <= 24


def test_a_half_admitted_low_priority_pair_does_not_block_a_high_priority_pair(template):
    engine = ScriptedEngine(template, SchedulerTestConfig(max_num_seqs=3, policy="priority"))
    for name in "ab":
        engine.add_request(ScriptedRequest(name, "plain", priority=5, max_tokens=20))
    low_priority = engine.add_request(ScriptedRequest("low", "eager", priority=9))
    engine.run_until(lambda: len(engine.scheduler.running) == 3)
    assert not low_priority.output_token_ids
    high_priority = engine.add_request(ScriptedRequest("high", "eager", priority=0))

    def refill_and_check_finished():
        while sum(request.finish_reason is None for request in engine.requests.values()) < 8:
            engine.add_request(ScriptedRequest(f"r{len(engine.requests)}", "plain", priority=5))
        return high_priority.finish_reason

    engine.run_until(refill_and_check_finished, max_steps=200)
    assert_output_is_exact(high_priority, 64)


def test_pairs_whose_prompts_end_in_an_image_do_not_deadlock_on_the_encoder_cache(template):
    engine = ScriptedEngine(
        template, SchedulerTestConfig(token_budget=8, enable_prefix_caching=False)
    )
    scheduler = engine.scheduler
    # The encoder cache holds two such images.
    layout = {
        "prefix_token_ids": (4,) * 20,
        "suffix_token_ids": (),
        "num_image_tokens": 18,
        "num_view_tokens": 18,
    }
    requests = [
        engine.add_request(ScriptedRequest(name, "eager", image_id=name, **layout)) for name in "ab"
    ]
    # Stall the first sibling before its image, until the next pair could have overtaken it.
    scheduler._ec_transfer_pending = lambda request, num_computed_tokens: (
        request.request_id.startswith("a/")
        and request.status == RequestStatus.RUNNING
        and scheduler.current_step < 40
    )
    engine.run_to_completion()
    for request in requests:
        assert_output_is_exact(request, 64)


def make_late_pairing_request():
    """Return a lazy request that first needs a sibling after at least three output tokens."""
    requests = (ScriptedRequest("late", image_id=f"image{i}", max_tokens=12) for i in range(99))
    return next(filter(needs_sibling_late, requests))


def needs_sibling_late(request):
    token_ids, needs_sibling = request.compute_expected_output(64)
    _, needs_sibling_early = replace(request, max_tokens=3).compute_expected_output(64)
    return EOS_TOKEN_ID not in token_ids[:3] and needs_sibling and not needs_sibling_early


def test_the_step_after_a_withheld_token_is_dropped_when_its_primary_is_preempted(template):
    engine = ScriptedEngine(template, SchedulerTestConfig(num_async_steps=2))
    request, scheduler = engine.add_request(make_late_pairing_request()), engine.scheduler
    engine.run_until(
        lambda: engine.batch_queue and engine.batch_queue[0][1].sampled_token_ids == [[]]
    )
    assert engine.batch_queue[1][1].sampled_token_ids != [[]]  # This token is invalid.
    scheduler._preempt_request(scheduler.running.pop(), 0)
    engine.run_to_completion()
    assert_output_is_exact(request, 64)


def test_parking_is_not_counted_as_a_preemption_and_lets_the_engine_idle(template):
    engine = ScriptedEngine(template, SchedulerTestConfig())
    request = engine.add_request(make_late_pairing_request())
    for _ in range(20):
        engine.step()
    assert (request.num_sibling_requests, request.finish_reason) == (1, None)
    assert engine.has_work is False

    engine.scheduler.is_draining = True
    assert engine.has_work
    engine.run_to_completion()
    assert_output_is_exact(request, 64)
    assert engine.num_preemptions == 0


def park_primary_with_retained_blocks(template, **config_fields):
    engine = ScriptedEngine(template, SchedulerTestConfig(**config_fields))
    request = engine.add_request(make_late_pairing_request())
    for _ in range(20):
        engine.step()
    assert engine.scheduler.kv_cache_manager.usage > 0
    return engine, request, engine.scheduler.requests[request.request_id]


def test_a_parked_primary_resumes_by_recomputing_two_tokens_and_no_image(template):
    engine, request, primary = park_primary_with_retained_blocks(
        template, enable_prefix_caching=False
    )
    steps, execute_model = [], engine.worker.execute_model
    engine.worker.execute_model = lambda step: steps.append(step) or execute_model(step)
    num_tokens_when_parked = primary.num_output_tokens
    engine.run_to_completion()
    assert_output_is_exact(request, 64)
    assert not any(request.request_id in step.scheduled_encoder_inputs for step in steps)
    num_computed_tokens = sum(
        step.num_scheduled_tokens.get(request.request_id, 0) for step in steps
    )
    assert num_computed_tokens <= 2 + len(request.output_token_ids) - num_tokens_when_parked


def test_a_parked_primary_releases_its_blocks_before_any_request_is_preempted(template):
    engine, request, primary = park_primary_with_retained_blocks(template, num_blocks=9)
    others = [
        engine.add_request(
            ScriptedRequest(name, "plain", image_id=name, suffix_token_ids=(5,) * 40, max_tokens=3)
        )
        for name in "ab"
    ]
    engine.step()
    engine.step()
    assert (len(engine.scheduler.running), primary.num_computed_tokens) == (2, 0)
    engine.run_to_completion()
    for finished_request in (request, *others):
        assert_output_is_exact(finished_request, 64)
    assert engine.num_preemptions == 0


def test_a_prefix_cache_reset_releases_retained_blocks(template):
    engine, request, _ = park_primary_with_retained_blocks(template)
    assert engine.scheduler.reset_prefix_cache()
    engine.worker.kv_cache.clear()
    engine.run_to_completion()
    assert_output_is_exact(request, 64)


def test_a_sibling_shares_the_blocks_before_its_image(template):
    engine = ScriptedEngine(template, SchedulerTestConfig())
    request = engine.add_request(ScriptedRequest("long", "eager", prefix_token_ids=(4,) * 35))
    engine.run_until(lambda: request.output_token_ids)
    primary, sibling = engine.worker.request_states.values()
    is_shared = [primary.block_ids[index] == sibling.block_ids[index] for index in range(3)]
    assert is_shared == [True, True, False]


def test_a_pair_that_has_not_started_stays_queued_in_a_pause(template):
    engine = ScriptedEngine(template, SchedulerTestConfig())
    request = engine.add_request(ScriptedRequest("queued", "eager"))
    while not engine.pending_sibling_requests:
        engine.step()
    engine.send_sibling_response()
    pause_and_resume(engine, "wait")
    assert request.output_token_ids == []
    engine.run_to_completion()
    assert_output_is_exact(request, 64)


def test_a_request_with_images_and_no_metadata_fails(template):
    engine = ScriptedEngine(template, SchedulerTestConfig())
    request = engine.requests["raw"] = ScriptedRequest("raw")
    engine_request = engine.build_engine_request(
        request, AglaMetadata(Role.PLAIN), SamplingParams()
    )
    engine_request.sampling_params.extra_args = None
    engine.scheduler.add_request(engine_request)
    engine.run_to_completion()
    assert (request.finish_reason, request.error) == ("error", MISSING_METADATA_ERROR)
    assert request.output_token_ids == []


@pytest.mark.parametrize("mode", ["lazy", "eager"])
def test_a_prompt_that_does_not_fit_twice_is_a_validation_error(template, mode):
    engine = ScriptedEngine(template, SchedulerTestConfig(num_blocks=5))
    too_long, plain = (
        engine.add_request(ScriptedRequest(name, name, suffix_token_ids=(5,) * 19, image_id=name))
        for name in (mode, "plain")
    )
    engine.run_to_completion()
    assert (too_long.error_code, too_long.num_sibling_requests) == ("validation_error", 0)
    assert "has 32 tokens" in too_long.error and "agla: 0" in too_long.error
    assert plain.output_token_ids == plain.compute_expected_output(64)[0]


def test_a_late_sibling_that_leaves_no_capacity_ends_its_primary_with_length(template):
    engine = ScriptedEngine(template, SchedulerTestConfig(num_blocks=5))
    # The sibling's prompt has 30 tokens, and max_pair_len is 32.
    request = engine.add_request(replace(make_late_pairing_request(), num_view_tokens=28))
    engine.run_to_completion()
    assert (request.finish_reason, request.num_sibling_requests) == ("length", 1)
    assert len(request.output_token_ids) >= 3
    assert_output_is_exact(request, 32)
    assert_scheduler_is_empty(engine.scheduler)


def add_mamba_group(template):
    """Return a template whose KV cache also has a group of recurrent states."""
    (attention_group,) = template.kv_cache_config.kv_cache_groups
    mamba_group = replace(
        attention_group,
        manager_config=ManagerConfig(MambaManager, MambaManager.Params(enable_prefix_caching=True)),
        kv_cache_specs={"mamba": next(iter(attention_group.kv_cache_specs.values()))},
    )
    groups = [attention_group, mamba_group]
    return SimpleNamespace(
        vllm_config=template.vllm_config,
        kv_cache_config=replace(template.kv_cache_config, kv_cache_groups=groups),
        structured_output_manager=template.structured_output_manager,
    )


@pytest.mark.parametrize("num_async_steps", [0, 1, 2])
def test_a_pair_with_recurrent_states_finishes_in_any_cache(template, num_async_steps):
    finish_reasons = set()
    for num_blocks, suffix_len in product(range(8, 22), [1, 3, 18, 34]):
        config = SchedulerTestConfig(num_async_steps=num_async_steps, num_blocks=num_blocks)
        engine = ScriptedEngine(add_mamba_group(template), config)
        request = engine.add_request(
            ScriptedRequest("pair", "eager", suffix_token_ids=(5,) * suffix_len, max_tokens=20)
        )
        engine.run_to_completion()
        finish_reasons.add(request.finish_reason)
    assert {"error", "length"} <= finish_reasons
