"""The one handle on an operation in flight."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future

from ftrt.comm import streams
from ftrt.comm._threads import spawn
from ftrt.errors import RuntimeTimeoutError


class _ReportingFuture(Future[Any]):
    """Tells `report` what a callback raises, which PyTorch keeps in a future nobody may read."""

    def __init__(self, report: Callable[[Exception], None]) -> None:
        super().__init__()
        self._report = report

    def then(self, callback: Callable[[Future[Any]], Any]) -> Future[Any]:
        report, chained = self._report, _ReportingFuture(self._report)

        def run(future: Future[Any]) -> None:
            try:
                value = callback(future)
            except Exception as error:
                report(error)
                chained.set_exception(error)
            else:
                chained.set_result(value)

        super().add_done_callback(run)
        return chained

    def add_done_callback(self, callback: Callable[[Future[Any]], None]) -> None:
        self.then(callback)


class Work(dist.Work):
    """An operation in flight.

    `finish` blocks until the operation has ended, and returns its value or raises. It runs once:
    on the thread that calls `wait()`, or in the background once somebody has asked for a future,
    polled, or waited with a timeout. `order_stream`, if given, makes the current device stream
    wait for the operation without blocking the host. `report`, if given, is told what the future's
    callbacks raise. `device` is where `finish` starts kernels, if not on the current device.
    """

    def __init__(
        self,
        finish: Callable[[], Any],
        order_stream: Callable[[], object] | None = None,
        report: Callable[[Exception], None] | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        self._report = report
        self._finish: Callable[[], Any] | None = finish
        self._order_stream = order_stream
        # Held while `finish` and the future's callbacks run; a callback may wait on this work.
        self._finishing = threading.RLock()
        self._state = threading.Lock()
        self._ended = False
        self._value: Any = None
        self._error: Exception | None = None
        self._future: Future[Any] | None = None
        self._waiter: threading.Thread | None = None
        self._stream = streams.current_stream(device)
        self._event: torch.Event | None = None

    @classmethod
    def done(cls, value: Any = None) -> "Work":
        work = cls(lambda: value)
        work.wait()
        return work

    @classmethod
    def all(cls, works: list["Work"], value: Any = None) -> "Work":
        """Ends when all of `works` have, with the first of their errors or else with `value`."""

        def finish() -> Any:
            for work in works:
                work._settle()
            for work in works:
                work.wait()
            return value

        return cls(finish, report=works[0]._report if works else None)

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        """Block until the operation has ended and its callbacks have run; raise its error.

        When `timeout` passes first, `TimeoutError` is raised and the operation goes on.
        """
        if timeout:  # c10d passes zero for "none"
            seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
            self._wait_in_background(seconds)
        self._settle()
        if self._event is not None:
            torch.accelerator.current_stream(self._event.device).wait_event(self._event)
        if self._error is not None:
            raise self._error
        return True

    def result(self) -> Any:
        """Wait, and return the operation's value."""
        self.wait()
        return self._value

    def get_future(self) -> Future[Any]:
        """A future of the value, which completes whether or not anyone calls `wait()`."""
        with self._state:
            if self._future is None:
                self._future = _ReportingFuture(self._report) if self._report else Future()
                if self._ended:
                    if self._event is not None:
                        self._event.synchronize()
                    self._complete(self._future)
        self._start_waiter()
        return self._future

    def is_completed(self) -> bool:
        self._start_waiter()
        return self._ended

    def is_success(self) -> bool:
        return self._ended and self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self, timeout: timedelta | None = None) -> None:
        """Order later work on the current stream after this, blocking the host only if need be."""
        order_stream = self._order_stream
        if order_stream is None or self._future is not None:
            self.wait(timeout)
        else:
            order_stream()

    def _wait_in_background(self, seconds: float) -> None:
        self._start_waiter()
        if self._waiter is not None and not self._ended:
            self._waiter.join(seconds)
            if not self._ended:
                raise RuntimeTimeoutError(f"the operation is still running after {seconds:g} s")

    def _start_waiter(self) -> None:
        with self._state:
            if self._waiter is None and not self._ended:
                self._waiter = spawn("work", self._settle_on_own_stream)

    def _settle_on_own_stream(self) -> None:
        if self._stream is not None:
            torch.accelerator.set_stream(self._stream)
        self._settle()

    def _settle(self) -> None:
        with self._finishing:
            finish, self._finish = self._finish, None
            if finish is None:
                return
            try:
                self._value = finish()
            except Exception as error:
                self._error = error
            except BaseException as interrupt:
                self._error = RuntimeError(f"interrupted by {type(interrupt).__name__}")
                raise
            finally:
                self._publish()

    def _publish(self) -> None:
        stream = self._stream and torch.accelerator.current_stream(self._stream.device)
        if stream is not None:
            self._event = stream.record_event()
        with self._state:
            self._ended = True
            self._order_stream = None
            future = self._future
        if future is not None:
            if stream is not None:
                stream.synchronize()  # the future's value may be read on any stream
            self._complete(future)
            if stream is not None:
                self._event = stream.record_event()

    def _complete(self, future: Future[Any]) -> None:
        if self._error is None:
            future.set_result(self._value)
        else:
            future.set_exception(self._error)
