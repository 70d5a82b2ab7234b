import threading
import time
import weakref

import pytest

from agla_vllm.utils import thread_pool
from agla_vllm.utils.thread_pool import TaskTimeoutError, TimeoutThreadPool
from tests.support.server import wait_until


class WeakReferenceable:
    pass


@pytest.fixture
def pool():
    owner = WeakReferenceable()
    yield TimeoutThreadPool(owner, "test", 1)


@pytest.fixture
def unblock_event(pool):
    event = threading.Event()
    yield event
    event.set()


def test_tasks_run_in_priority_order_then_submission_order(pool, unblock_event):
    completed = []
    pool.submit(unblock_event.wait, priority=-9)
    for name, priority in zip("abcd", [1, 0, 1, 0], strict=True):
        pool.submit(lambda name=name: completed.append(name), priority=priority)
    unblock_event.set()
    pool.join()
    assert completed == list("bdac")


def test_run_timeout_fails_the_hung_task_but_not_the_queued_task(pool, unblock_event):
    hung = pool.submit(unblock_event.wait, run_timeout_s=0.5)
    queued = pool.submit(lambda: time.sleep(0.3) or 7, run_timeout_s=0.5)
    with pytest.raises(TaskTimeoutError, match=r"^test task exceeded run_timeout_s=0\.5$"):
        hung.result()
    assert queued.result() == 7


def test_queue_timeout_fails_a_task_without_running_it(pool, unblock_event):
    calls = []
    pool.submit(unblock_event.wait)
    error = pool.submit(lambda: calls.append(1), queue_timeout_s=0.1).exception()
    assert isinstance(error, TaskTimeoutError)
    assert str(error) == "test task was not started within queue_timeout_s=0.1"
    unblock_event.set()
    pool.join()
    assert not calls


def test_pool_rejects_tasks_at_hung_thread_limit(pool, unblock_event, monkeypatch):
    monkeypatch.setattr(thread_pool, "MAX_EXTRA_HUNG_THREADS", 1)
    futures = [pool.submit(unblock_event.wait, run_timeout_s=0.01) for _ in range(3)]
    is_rejected = ["limit of 2 hung threads" in str(future.exception()) for future in futures]
    assert is_rejected == [False, False, True]
    assert pool.is_exhausted
    unblock_event.set()
    wait_until(lambda: not pool.is_exhausted)
    assert pool.submit(lambda: 7).result() == 7


def test_cancelled_and_failed_tasks_release_their_data(pool, unblock_event):
    def submit_failing_task():
        data = WeakReferenceable()
        return pool.submit(lambda: data.missing), weakref.ref(data)

    pool.submit(unblock_event.wait)
    cancelled, cancelled_data_ref = submit_failing_task()
    failed, failed_data_ref = submit_failing_task()
    assert cancelled.cancel()
    assert cancelled_data_ref() is None
    unblock_event.set()
    failed.exception().obj = None  # An AttributeError references the object that raised it.
    wait_until(lambda: failed_data_ref() is None, 5)


def test_threads_exit_when_the_owner_is_garbage_collected():
    owner = WeakReferenceable()
    TimeoutThreadPool(owner, "short-lived", 3)
    del owner
    wait_until(lambda: "short-lived" not in {thread.name for thread in threading.enumerate()}, 5)
