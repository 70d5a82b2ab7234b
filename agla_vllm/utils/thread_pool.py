"""A thread pool with task priorities and timeouts, which replaces threads that hang."""

import ctypes
import heapq
import itertools
import math
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

Result = TypeVar("Result")

MAX_EXTRA_HUNG_THREADS = 8  # A pool rejects tasks once `num_threads` plus this many are hung.
WATCHDOG_INTERVAL_S = 0.25
SHUTDOWN_TIMEOUT_S = 5  # A thread that is inside torch when Python exits can abort the process.


class TaskTimeoutError(TimeoutError):
    """A task exceeded a timeout, or was rejected because too many earlier tasks are hung."""


class _Task(NamedTuple):
    function: Callable[[], Any]
    submit_time: float
    queue_timeout_s: float
    run_timeout_s: float


class _RunningTask(NamedTuple):
    start_time: float
    run_timeout_s: float


class TimeoutThreadPool:
    """Runs tasks on daemon threads, which exit when `owner` is garbage collected.

    Python cannot stop a thread, so one whose task times out is abandoned and replaced.
    """

    def __init__(self, owner: object, name: str, num_threads: int) -> None:
        self._name, self._num_threads = name, num_threads
        self._condition = threading.Condition()
        self._queue: list[tuple[int, int, Future[Any]]] = []  # Priority, sequence number, future.
        self._sequence_numbers = itertools.count()
        # Separate from `_queue`, so that a cancelled task releases its data immediately.
        self._waiting: dict[Future[Any], _Task] = {}
        self._running: dict[Future[Any], _RunningTask] = {}
        self._num_hung_threads = 0
        self._closed = threading.Event()
        for target in [self._run_worker] * num_threads + [self._run_watchdog]:
            self._start_thread(target)
        weakref.finalize(owner, self.close)

    @property
    def is_exhausted(self) -> bool:
        """Whether the hung thread limit is reached. Every task fails until a hung thread exits."""
        return self._num_hung_threads >= self._max_hung_threads

    @property
    def _max_hung_threads(self) -> int:
        return self._num_threads + MAX_EXTRA_HUNG_THREADS

    def submit(
        self,
        function: Callable[[], Result],
        run_timeout_s: float = math.inf,
        priority: int = 0,
        queue_timeout_s: float = math.inf,
    ) -> Future[Result]:
        """Queue a call of `function`. The lowest `priority` value runs first.

        The future fails with `TaskTimeoutError` if the call does not start within
        `queue_timeout_s`, or runs for longer than `run_timeout_s`.
        """
        future = Future[Result]()
        future.add_done_callback(self._remove_waiting_task)
        with self._condition:
            task = _Task(function, time.monotonic(), queue_timeout_s, run_timeout_s)
            self._waiting[future] = task
            heapq.heappush(self._queue, (priority, next(self._sequence_numbers), future))
            self._condition.notify_all()
        return future

    def join(self, timeout_s: float | None = None) -> None:
        """Block until no task is waiting or running, or until `timeout_s` has elapsed."""
        with self._condition:
            self._condition.wait_for(lambda: not (self._waiting or self._running), timeout_s)

    def close(self) -> None:
        """Discard the waiting tasks, and wait up to SHUTDOWN_TIMEOUT_S for the running ones."""
        with self._condition:
            self._closed.set()
            self._waiting.clear()
            self._condition.notify_all()
        self.join(SHUTDOWN_TIMEOUT_S)

    def _remove_waiting_task(self, future: Future[Any]) -> None:
        with self._condition:
            if self._waiting.pop(future, None):
                self._condition.notify_all()

    def _start_thread(self, target: Callable[[], None]) -> None:
        threading.Thread(target=target, name=self._name, daemon=True).start()

    def _run_worker(self) -> None:
        while not self._closed.is_set() and self._run_next_task():
            pass
        if not self._closed.is_set():
            # glibc keeps freed memory in this thread's arena, and the replacement thread
            # allocates as much again.
            with suppress(AttributeError):
                ctypes.CDLL(None).malloc_trim(0)

    def _run_next_task(self) -> bool:
        """Wait for a task and run it. Returns False if this thread must exit."""
        with self._condition:
            self._condition.wait_for(lambda: self._queue or self._closed.is_set())
            if self._closed.is_set():
                return False
            future = heapq.heappop(self._queue)[-1]
            task = self._waiting.pop(future, None)
            if task is None or not future.set_running_or_notify_cancel():
                self._condition.notify_all()
                return True
            self._running[future] = _RunningTask(time.monotonic(), task.run_timeout_s)

        if self.is_exhausted:
            message = (
                f"{self._name} task was rejected: the limit of {self._max_hung_threads} hung "
                "threads is reached. Retry later, or restart the server."
            )
            future.set_exception(TaskTimeoutError(message))
        else:
            run_and_set_result(future, task.function)

        with self._condition:
            is_replaced = self._running.pop(future, None) is None
            self._num_hung_threads -= is_replaced
            self._condition.notify_all()
        return not is_replaced

    def _run_watchdog(self) -> None:
        while not self._closed.wait(WATCHDOG_INTERVAL_S):
            self._fail_timed_out_tasks()

    def _fail_timed_out_tasks(self) -> None:
        """Fail each task that exceeded a timeout, and replace its thread if it was running."""
        messages: dict[Future[Any], str] = {}
        with self._condition:
            now = time.monotonic()
            for future, (start_time, run_timeout_s) in list(self._running.items()):
                if now - start_time > run_timeout_s:
                    messages[future] = f"{self._name} task exceeded run_timeout_s={run_timeout_s:g}"
                    del self._running[future]
                    self._num_hung_threads += 1
                    self._start_thread(self._run_worker)
                    self._condition.notify_all()
            for future, task in list(self._waiting.items()):
                if now - task.submit_time > task.queue_timeout_s:
                    messages[future] = (
                        f"{self._name} task was not started within "
                        f"queue_timeout_s={task.queue_timeout_s:g}"
                    )
                    self._remove_waiting_task(future)
        for future, message in messages.items():
            with suppress(InvalidStateError):
                future.set_exception(TaskTimeoutError(message))


def run_and_set_result(future: Future[Result], function: Callable[[], Result]) -> None:
    """Call `function` and store its result or exception in `future`, unless that has timed out."""
    with suppress(InvalidStateError):
        try:
            result = function()
        except Exception as error:
            # The traceback's frames would keep images and activations alive as long as the error.
            error.add_note("".join(traceback.format_tb(error.__traceback__)))
            error.__cause__ = error.__context__ = None
            future.set_exception(error.with_traceback(None))
        else:
            future.set_result(result)
