"""Sends requests concurrently and logs each response, so that a stopped run can resume."""

import queue
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tqdm import tqdm

from agla_vllm.evaluation import EvalError
from agla_vllm.evaluation.client import RequestFailedError, ServerUnreachableError
from agla_vllm.evaluation.store import RequestKey, ResponseLog

MAX_CONSECUTIVE_FAILURES = 50
RESUME_HINT = "Run the same command to resume"

RequestSender = Callable[[RequestKey], dict[str, Any]]  # Returns the fields to log.


def send_requests(
    keys: list[RequestKey],
    send_request: RequestSender,
    response_log: ResponseLog,
    concurrency: int,
    progress_label: str,
    skip_failed: bool,
) -> list[str]:
    """Send the requests that `response_log` lacks. Returns a message for each that failed.

    With `skip_failed`, only connection failures count toward MAX_CONSECUTIVE_FAILURES.
    """
    pending_keys = deque(response_log.get_missing_keys(keys))
    results: queue.SimpleQueue[tuple[RequestKey, Any]] = queue.SimpleQueue()
    fatal_errors: list[BaseException] = []
    failures: list[str] = []
    num_in_flight = num_consecutive_failures = 0

    def run_request(key: RequestKey) -> None:
        try:
            results.put((key, send_request(key)))
        except Exception as error:
            results.put((key, error))

    progress_bar = tqdm(
        desc=progress_label, total=len(keys), initial=len(keys) - len(pending_keys), smoothing=0.02
    )
    with progress_bar, _defer_interrupts(fatal_errors):
        while num_in_flight or (pending_keys and not fatal_errors):
            if pending_keys and not fatal_errors and num_in_flight < concurrency:
                # Daemon threads, so that a second interrupt exits without joining them.
                key = pending_keys.popleft()
                threading.Thread(target=run_request, args=[key], daemon=True).start()
                num_in_flight += 1
                continue
            key, result = results.get()
            num_in_flight -= 1
            if isinstance(result, RequestFailedError):
                arm_name, question_index = key
                failures.append(f"{arm_name}, question {question_index}: {result}")
                progress_bar.set_postfix(failed=len(failures))
                if isinstance(result, ServerUnreachableError) or not skip_failed:
                    num_consecutive_failures += 1
                if num_consecutive_failures == MAX_CONSECUTIVE_FAILURES:
                    summary = f"{num_consecutive_failures} consecutive requests failed"
                    fatal_errors.append(EvalError(f"{summary}: {result}. {RESUME_HINT}."))
            elif isinstance(result, Exception):
                fatal_errors.append(result)
            else:
                response_log.add_record(key, result)
                progress_bar.update()
                num_consecutive_failures = 0
    if fatal_errors:
        raise fatal_errors[0]
    return failures


@contextmanager
def _defer_interrupts(fatal_errors: list[BaseException]) -> Iterator[None]:
    """Append a KeyboardInterrupt to `fatal_errors` on the first signal, and raise on the second.

    The requests in flight can then finish, so that a resumed run does not repeat them.
    """

    def handle_signal(signum: int, _: object) -> None:
        is_repeated = any(isinstance(error, KeyboardInterrupt) for error in fatal_errors)
        if is_repeated and signum != signal.SIGHUP:
            raise KeyboardInterrupt
        fatal_errors.append(KeyboardInterrupt())
        with suppress(OSError):  # The terminal may have closed.
            print(
                "\nFinishing the requests in flight. Press Ctrl-C to abort them.", file=sys.stderr
            )

    is_main_thread = threading.current_thread() is threading.main_thread()
    signums = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup sets SIG_IGN.
        signums.append(signal.SIGHUP)
    previous_handlers = {
        signum: signal.signal(signum, handle_signal) for signum in signums if is_main_thread
    }
    try:
        yield
    finally:
        for signum, handler in previous_handlers.items():
            signal.signal(signum, handler)
