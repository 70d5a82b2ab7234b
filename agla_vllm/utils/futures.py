"""Chains futures without holding a thread between them."""

from collections.abc import Generator
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")

Steps = Generator[Future[Any], Any, Result]  # Yields each step's future, and is sent its result.


class ChainedFuture(Future[Result]):
    """The result of a generator of steps. It fails with the first step that fails."""

    def __init__(self, steps: Steps[Result]) -> None:
        super().__init__()
        self._steps = steps
        self._current_step: Future[Any] | None = None
        self._start_next_step(None)

    def cancel(self) -> bool:
        """Cancel the chain if its current step has not started."""
        step = self._current_step
        return self.cancelled() or (step is not None and step.cancel())

    def _start_next_step(self, previous_result: Any) -> None:
        try:
            self._current_step = step = self._steps.send(previous_result)
        except StopIteration as stop:
            self.set_result(stop.value)
        except Exception as error:
            self.set_exception(error)
        else:
            step.add_done_callback(self._finish_step)

    def _finish_step(self, step: Future[Any]) -> None:
        self._current_step = None  # The step's callbacks refer to this object.
        if step.cancelled():
            self._steps.close()
            super().cancel()
        elif error := step.exception():
            self._steps.close()
            self.set_exception(error)
        else:
            self._start_next_step(step.result())
