"""Moves a request within the waiting queues of vLLM's scheduler."""

from contextlib import suppress

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request


def dequeue_request(scheduler: Scheduler, request: Request) -> None:
    """Remove `request` from every waiting queue that holds it."""
    for queue in (scheduler.waiting, scheduler.kv_holding_waiting):
        with suppress(ValueError):
            queue.remove_request(request)
    scheduler.deferred_waiting.discard(request)


def prioritize_request(scheduler: Scheduler, request: Request) -> None:
    """Move `request` to the queue that vLLM drains first, even in a pause with mode=wait."""
    if request not in scheduler.kv_holding_waiting:
        dequeue_request(scheduler, request)
        scheduler.kv_holding_waiting.add_request(request)
