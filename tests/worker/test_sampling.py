"""vLLM's sampling features through `AsyncLLM`, lazy and eager, against the oracle."""

import asyncio
import itertools
import threading
from collections import Counter
from threading import Event

import pytest
import torch
from vllm import AsyncEngineArgs
from vllm.exceptions import GenerationError, VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.renderers import BaseRenderer
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from agla_vllm import make_view
from agla_vllm.frontend import view_scheduler
from agla_vllm.frontend.accessor import get_frontend
from agla_vllm.frontend.request_context import RequestContext, set_request_context
from agla_vllm.matching.batching import MAX_BATCH_SIZE
from benchmarks.tiny_models import VOCABULARY, make_test_image, merge_lora
from tests.support.engines import SMALL_ENGINE_ARGS, get_token_ids, make_params, make_prompt
from tests.support.oracle import Oracle
from tests.support.prompts import QUERY, TEXT
from tests.support.server import wait_until

MAX_TOKENS = 16
REQUEST_IDS = map(str, itertools.count())


@pytest.fixture(scope="module")
def run_async():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(scope="module")
def engine(run_async, tiny_llava, tiny_siglip):
    args = AsyncEngineArgs(
        tiny_llava,
        additional_config={"agla": {"matcher": tiny_siglip, "alpha": 1, "beta": 0.1}},
        enable_lora=True,
        lora_dtype="auto",
        scheduling_policy="priority",
        logprobs_mode="processed_logprobs",
        **SMALL_ENGINE_ARGS,
    )
    engine = AsyncLLM.from_engine_args(args)
    yield engine
    engine.shutdown()


@pytest.fixture(scope="module")
def view(tiny_siglip):
    return make_view(make_test_image(2), QUERY, tiny_siglip)


@pytest.fixture(scope="module")
def run_oracle(tiny_llava, view):
    base_oracle = Oracle(tiny_llava)

    def run_oracle(oracle=base_oracle, **options):
        result = oracle.decode_greedy(
            TEXT, [make_test_image(2)], [view], MAX_TOKENS, 1, 0.1, **options
        )
        assert result.num_changed_tokens
        return result

    return run_oracle


async def get_final_output(engine, request, params, **options):
    return [o async for o in engine.generate(request, params, next(REQUEST_IDS), **options)][-1]


@pytest.fixture(params=["lazy", "eager"])
def send_request(request, run_async, engine):
    def send_request(lora=None, **options):
        params = make_params(MAX_TOKENS, agla_pairing=request.param, **options)
        prompt = make_prompt(TEXT, make_test_image(2))
        output = run_async(get_final_output(engine, prompt, params, lora_request=lora))
        assert output.agla == {"applied": True, "paired": True}
        return output

    return send_request


def test_processed_logprobs_are_the_fused_distribution(send_request, run_oracle):
    expected, (actual,) = run_oracle(), send_request(logprobs=3).outputs
    assert list(actual.token_ids) == expected.tokens
    for step, fused in zip(actual.logprobs, expected.fused_logprobs, strict=True):
        values = [entry.logprob for entry in step.values()]
        assert values == pytest.approx(fused[list(step)].tolist(), abs=2e-3)


def test_a_stop_string_ends_the_pair(send_request, run_oracle):
    expected = run_oracle().tokens
    stop = " ".join(VOCABULARY[token] for token in expected[9:11])
    (actual,) = send_request(stop=stop).outputs
    assert (list(actual.token_ids), actual.finish_reason) == (expected[:11], "stop")
    assert actual.stop_reason == stop


def test_min_tokens_masks_a_stop_token_before_the_plausibility_mask(send_request, run_oracle):
    stop = run_oracle().tokens[2]

    def mask_token(logits, output_token_ids):
        if len(output_token_ids) < 9:
            logits[stop] = -torch.inf

    assert len(get_token_ids(send_request(stop_token_ids=[stop]))) <= 3
    assert (
        get_token_ids(send_request(stop_token_ids=[stop], min_tokens=9))
        == run_oracle(stop_token_ids=[stop], adjust=mask_token).tokens
    )


def test_penalties_precede_the_mask_and_count_tokens_from_before_pairing(send_request, run_oracle):
    def apply_penalties(logits, output_token_ids):
        for token in {*map(VOCABULARY.index, TEXT.split()), *output_token_ids}:
            logits[token] *= 0.8 if logits[token] < 0 else 1.25
        for token, count in Counter(output_token_ids).items():
            logits[token] += 1.5 * count + 2

    # These values reward repeated tokens, which the tiny model seldom generates otherwise.
    actual = get_token_ids(
        send_request(repetition_penalty=0.8, frequency_penalty=-1.5, presence_penalty=-2)
    )
    assert actual == run_oracle(adjust=apply_penalties).tokens != run_oracle().tokens


def test_logit_bias_applies_before_the_plausibility_mask(send_request, run_oracle):
    def add_bias(logits, _):
        logits[40:60] += 3

    actual = get_token_ids(send_request(logit_bias=dict.fromkeys(range(40, 60), 3.0)))
    assert actual == run_oracle(adjust=add_bias).tokens != run_oracle().tokens


def test_bad_words_apply_before_the_plausibility_mask(send_request, run_oracle):
    first, second = run_oracle().tokens[3:5]

    def mask_token(logits, output_token_ids):
        if output_token_ids[-1:] == [first]:
            logits[second] = -torch.inf

    actual = get_token_ids(send_request(bad_words=[f"{VOCABULARY[first]} {VOCABULARY[second]}"]))
    assert actual == run_oracle(adjust=mask_token).tokens != run_oracle().tokens


def test_both_members_run_with_the_requests_lora(send_request, run_oracle, tiny_llava, tiny_lora):
    lora_oracle = Oracle(tiny_llava)
    merge_lora(lora_oracle.model, tiny_lora)
    actual = get_token_ids(send_request(lora=LoRARequest("adapter", 1, tiny_lora)))
    assert actual == run_oracle(lora_oracle).tokens != run_oracle().tokens
    assert get_token_ids(send_request()) == run_oracle().tokens


def test_a_failed_lora_request_is_removed_from_the_lora_gauge(
    run_async, engine, tiny_lora, monkeypatch
):
    monkeypatch.setattr(view_scheduler, "compute_relevances", lambda *_: 1 / 0)
    params = make_params(MAX_TOKENS, agla_beta=0.8, agla_pairing="lazy")
    lora, outputs = LoRARequest("adapter", 1, tiny_lora), []

    async def collect_outputs():
        async for output in engine.generate(
            make_prompt(TEXT, make_test_image(2)), params, "x", lora_request=lora
        ):
            outputs.append(output)

    with pytest.raises(GenerationError, match="ZeroDivisionError"):
        run_async(collect_outputs())
    assert outputs
    assert not engine.output_processor.lora_states.requests


def test_a_hung_view_processor_fails_its_request_and_blocks_no_other_view(
    run_async, engine, run_oracle, monkeypatch
):
    scheduler, started, released = get_frontend(engine)._view_scheduler, Event(), Event()
    process_tokens = BaseRenderer._process_tokens

    def hang_on_salt(self, prompt, **kwargs):
        if prompt.get("cache_salt") == "hang":
            started.set()
            released.wait()
        return process_tokens(self, prompt, **kwargs)

    async def send_requests():
        prompt = make_prompt(TEXT, make_test_image(2))
        (rendered,) = await engine.renderer.render_cmpl_async([prompt | {"cache_salt": "hang"}])
        monkeypatch.setattr(BaseRenderer, "_process_tokens", hang_on_salt)
        with monkeypatch.context() as patch:
            patch.setattr(scheduler, "_timeout_per_image_s", 1)
            params = make_params(2, agla_beta=0)
            hung_task = asyncio.create_task(get_final_output(engine, rendered, params))
            await asyncio.to_thread(started.wait)
        output = await get_final_output(engine, prompt, make_params(MAX_TOKENS))
        with pytest.raises(GenerationError, match="agla-render task exceeded run_timeout_s=1"):
            await hung_task
        await engine.check_health()
        return output

    try:
        assert get_token_ids(run_async(send_requests())) == run_oracle().tokens
    finally:
        released.set()


@pytest.mark.parametrize("keys", [{"agla_pairing": "lazy"}, {"agla_pairing": "eager"}, {"agla": 0}])
def test_a_request_that_overtakes_the_one_with_its_image_is_sent_again(run_async, engine, keys):
    async def send_in_reverse_order():
        image = make_test_image(80 + len(str(keys)))
        prompts = [make_prompt(TEXT, image) for _ in range(2)]
        with_image, without_image = await engine.renderer.render_cmpl_async(prompts)
        assert without_image["mm_kwargs"]["image"] == [None]
        outputs = []
        for rendered in (without_image, with_image):
            # As in a route, only the request's own task keeps the source alive.
            with set_request_context(RequestContext()):
                outputs.append(await get_final_output(engine, rendered, make_params(8, **keys)))
            await engine.reset_prefix_cache()
            await engine.reset_encoder_cache()
        return outputs

    resent, expected = run_async(send_in_reverse_order())
    assert (get_token_ids(resent), resent.agla) == (get_token_ids(expected), expected.agla)
    assert len(get_token_ids(resent)) == 8
    assert not get_frontend(engine).resender._entries


def test_each_choice_of_n_is_exact(send_request, run_oracle):
    output = send_request(temperature=1, top_k=1, n=3, output_kind=RequestOutputKind.FINAL_ONLY)
    assert [get_token_ids(output, i) for i in range(3)] == [run_oracle().tokens] * 3


def test_a_high_priority_request_gets_its_view_first_and_all_are_exact(
    run_async, engine, run_oracle, monkeypatch
):
    rendered_seeds, semaphore = [], threading.Semaphore(0)
    compute_relevances = view_scheduler.compute_relevances
    dispatcher = get_frontend(engine).dispatcher

    def record_and_block(images, view, *args):
        rendered_seeds.append(view.rng.bit_generator.seed_seq.entropy)
        semaphore.acquire()
        return compute_relevances(images, view, *args)

    async def wait_until_async(condition):
        await asyncio.to_thread(wait_until, condition)

    def start_request(seed, priority):
        params = make_params(MAX_TOKENS, seed=seed, agla_pairing="eager")
        prompt = make_prompt(TEXT, make_test_image(2))
        return asyncio.create_task(get_final_output(engine, prompt, params, priority=priority))

    async def send_requests():
        tasks = [start_request(1, priority=5) for _ in range(MAX_BATCH_SIZE + 2)]
        await wait_until_async(lambda: len(dispatcher._park_times) == len(tasks))
        tasks.append(start_request(2, priority=0))
        await wait_until_async(lambda: len(dispatcher._park_times) == len(tasks))
        semaphore.release()
        await wait_until_async(lambda: len(rendered_seeds) > MAX_BATCH_SIZE)
        semaphore.release(len(tasks))
        return await asyncio.gather(*tasks)

    monkeypatch.setattr(view_scheduler, "compute_relevances", record_and_block)
    actual = [get_token_ids(output) for output in run_async(send_requests())]
    assert actual == [run_oracle().tokens] * (MAX_BATCH_SIZE + 3)
    assert rendered_seeds[MAX_BATCH_SIZE:] == [2, 1, 1]


def test_a_rejected_request_does_not_fail_one_that_shares_its_uncached_image(run_async, engine):
    async def send_both():
        requests = [make_prompt(TEXT, make_test_image(77)) for _ in range(2)]
        invalid, valid = await engine.renderer.render_cmpl_async(requests)
        assert valid["mm_kwargs"]["image"] == [None]  # It relies on the first to send the image.
        with pytest.raises(VLLMValidationError):
            await get_final_output(engine, invalid, make_params(2, agla_beta=2))
        return await get_final_output(engine, valid, make_params(2))

    assert run_async(send_both()).outputs[0].finish_reason == "length"
