import threading

import pytest
import torch

from agla_vllm.config import ViewOptions
from agla_vllm.matching.batching import MAX_QUEUED_IMAGES, BatchedMatcher
from agla_vllm.matching.loading import load_matcher
from agla_vllm.matching.views import compute_relevances, create_view
from benchmarks.tiny_models import make_test_image


def submit_image(batched_matcher, seed, *args):
    return batched_matcher.submit_images([make_test_image(seed)], *args)[0]


@pytest.fixture
def matcher(tiny_siglip):
    """Records encoder batch sizes, blocks until `unblock_event`, and raises on the query "bad"."""
    matcher = load_matcher(tiny_siglip, "cpu")
    encode_images, tokenize_query = matcher.encode_images, matcher.tokenize_query
    matcher.batch_sizes = []
    matcher.started_event, matcher.unblock_event = threading.Event(), threading.Event()

    def record_and_encode(pixel_values):
        matcher.batch_sizes.append(len(pixel_values))
        matcher.started_event.set()
        matcher.unblock_event.wait()
        return encode_images(pixel_values)

    matcher.encode_images = record_and_encode
    matcher.tokenize_query = lambda query: 1 / 0 if query == "bad" else tokenize_query(query)
    yield matcher
    matcher.unblock_event.set()


def submit_while_blocked(matcher, jobs, **options):
    """Queue `jobs`, each the arguments of `submit_image`, while another batch is running."""
    batched_matcher = BatchedMatcher(matcher, **options)
    submit_image(batched_matcher, 99, "w1")
    matcher.started_event.wait()
    futures = [submit_image(batched_matcher, *job) for job in jobs]
    matcher.unblock_event.set()
    return futures


def test_queued_jobs_share_a_batch_that_encodes_equal_images_once(matcher):
    for future in submit_while_blocked(matcher, [(i % 3, f"w{i}") for i in range(6)]):
        future.result()
    assert matcher.batch_sizes == [1, 3]


def test_jobs_on_one_image_at_different_resolutions_get_separate_grids(matcher):
    jobs = [(0, "w1", None, use_high_resolution) for use_high_resolution in (False, True, False)]
    futures = submit_while_blocked(matcher, jobs)
    assert [len(future.result().grid) for future in futures] == [6, 12, 6]
    assert matcher.batch_sizes == [1, 1, 1]


def test_failing_job_does_not_fail_the_rest_of_its_batch(matcher):
    succeeding, failing = submit_while_blocked(matcher, [(0, "w1"), (1, "bad")])
    assert succeeding.result().grid.shape == (6, 6)
    assert isinstance(failing.exception(), ZeroDivisionError)


def test_hanging_job_does_not_fail_the_rest_of_its_batch(matcher):
    tokenize_query, hang_event = matcher.tokenize_query, threading.Event()

    def hang_or_tokenize(query):
        if query == "hang":
            hang_event.wait()
        return tokenize_query(query)

    matcher.tokenize_query = hang_or_tokenize
    futures = submit_while_blocked(matcher, enumerate(["w1", "hang", "w2"]), batch_timeout_s=2)
    errors = [future.exception() for future in futures]
    hang_event.set()
    assert matcher.batch_sizes == [1, 3]
    assert errors[0] is errors[2] is None and isinstance(errors[1], TimeoutError)


def test_long_and_short_queries_share_a_batch(matcher):
    for future in submit_while_blocked(matcher, enumerate(["w1 " * 170, "w2"] * 2)):
        future.result()
    assert matcher.batch_sizes == [1, 4]


def test_compute_relevances_runs_the_matcher_only_for_a_view_that_needs_it(matcher):
    matcher.unblock_event.set()
    batched_matcher = BatchedMatcher(matcher, use_worker_thread=False)
    images = list(map(make_test_image, range(3)))
    for view_name, grid_size in (("centre", 1), ("pixel", 6), ("zoom", 12)):
        view = create_view(ViewOptions(view=view_name), "w1")
        relevances = compute_relevances(images, view, batched_matcher)
        assert [len(relevance.grid) for relevance in relevances] == [grid_size] * 3
    assert matcher.batch_sizes == [3, 3]


def test_image_ids_replace_the_pixels_as_the_feature_cache_key(matcher):
    matcher.unblock_event.set()
    batched_matcher = BatchedMatcher(matcher)
    batch_counts = []
    for seed, image_id in ((0, "a"), (1, "a"), (0, "b")):
        submit_image(batched_matcher, seed, "w1", None, False, [image_id]).result()
        batch_counts.append(len(matcher.batch_sizes))
    assert batch_counts == [1, 1, 2]


def test_sleeping_matcher_is_woken_by_a_job_but_not_by_a_probe(matcher):
    matcher.unblock_event.set()
    batched_matcher = BatchedMatcher(matcher)
    batched_matcher.sleep()
    batched_matcher.probe().result()
    assert matcher.is_offloaded
    submit_image(batched_matcher, 0, "w1").result()
    assert not matcher.is_offloaded


def test_siglip_embeds_a_phrase_once_per_cache_salt(matcher):
    matcher.unblock_event.set()
    batched_matcher, forward_calls = BatchedMatcher(matcher), []
    matcher.model.text_model.register_forward_hook(lambda *_: forward_calls.append(1))
    call_counts, grids = [], []
    for cache_salt in "aab":
        grids.append(submit_image(batched_matcher, 0, "w1", cache_salt).result().grid)
        call_counts.append(len(forward_calls))
    assert call_counts == [1, 1, 2]
    assert torch.equal(grids[0], grids[1])


def test_full_queue_blocks_callers(matcher):
    batched_matcher = BatchedMatcher(matcher)
    for seed in range(MAX_QUEUED_IMAGES):
        submit_image(batched_matcher, seed, "w1")
    caller = threading.Thread(target=submit_image, args=(batched_matcher, 0, "w1"))
    caller.start()
    caller.join(0.5)
    assert caller.is_alive()
    matcher.unblock_event.set()
    caller.join()


def test_out_of_memory_error_clears_the_feature_cache(matcher):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    matcher.unblock_event.set()
    batched_matcher = BatchedMatcher(matcher)
    submit_image(batched_matcher, 0, "w1").result()
    matcher.compute_relevance = raise_out_of_memory
    for _ in range(2):
        error = submit_image(batched_matcher, 0, "w1").exception()
        assert isinstance(error, torch.OutOfMemoryError)
    assert matcher.batch_sizes == [1, 1]


def test_hung_blip_pass_does_not_affect_the_next_pass(tiny_blip):
    matcher, unblock_event = load_matcher(tiny_blip, "cpu"), threading.Event()
    batched_matcher = BatchedMatcher(matcher, batch_timeout_s=1)
    expected = submit_image(batched_matcher, 0, "w1 w2").result().grid
    with matcher.model.itm_head.register_forward_pre_hook(lambda *_: unblock_event.wait() and None):
        assert isinstance(submit_image(batched_matcher, 1, "w3 w4").exception(), TimeoutError)
    assert torch.equal(submit_image(batched_matcher, 0, "w1 w2").result().grid, expected)
    unblock_event.set()


def test_feature_cache_is_keyed_by_pixels_and_salt_and_is_bounded(matcher):
    matcher.unblock_event.set()
    bytes_per_image = 37 * 128 * 4
    batched_matcher = BatchedMatcher(matcher, cache_bytes=2 * bytes_per_image)

    def is_cache_miss(seed, cache_salt=None):
        num_batches = len(matcher.batch_sizes)
        submit_image(batched_matcher, seed, "w1", cache_salt).result()
        return len(matcher.batch_sizes) > num_batches

    assert [is_cache_miss(0), is_cache_miss(0), is_cache_miss(0, "tenant")] == [True, False, True]
    assert [is_cache_miss(1), is_cache_miss(0)] == [True, True]
