"""Small things that torchft's users import, and that ftrt itself has no use for."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch
from torch.futures import Future

from ftrt._torch import c10d
from ftrt.ckpt import dtensor
from ftrt.comm.store import connect_store
from ftrt.comm.work import Work
from ftrt.errors import RuntimeTimeoutError

T = TypeVar("T")


def _after(timeout: timedelta, callback: Callable[[], object]) -> threading.Timer:
    timer = threading.Timer(timeout.total_seconds(), callback)
    timer.daemon = True
    timer.start()
    return timer


def _late(timeout: timedelta) -> TimeoutError:
    return RuntimeTimeoutError(f"future did not complete within {timeout}")


def future_timeout(fut: Future[T], timeout: timedelta) -> Future[T]:
    """A future that ends as `fut` does, or with `TimeoutError`."""
    result: Future[T] = Future()
    first = threading.Lock()

    def expire() -> None:
        if first.acquire(blocking=False):
            result.set_exception(_late(timeout))  # type: ignore[arg-type]

    def forward(done: Future[T]) -> None:
        timer.cancel()
        if first.acquire(blocking=False):
            try:
                value = done.wait()
            except Exception as error:
                result.set_exception(error)  # type: ignore[arg-type]
            else:
                result.set_result(value)

    timer = _after(timeout, expire)
    fut.add_done_callback(forward)
    return result


def future_wait(fut: Future[T], timeout: timedelta) -> T:
    done = threading.Event()
    fut.add_done_callback(lambda _: done.set())
    if not done.wait(timeout.total_seconds()):
        raise _late(timeout)
    return fut.wait()


@contextlib.contextmanager
def context_timeout(callback: Callable[[], None], timeout: timedelta) -> Iterator[None]:
    """Call `callback`, in the background, if the block outlasts `timeout`."""
    timer = _after(timeout, callback)
    try:
        yield
    finally:
        timer.cancel()


def stream_timeout(callback: Callable[[], None], timeout: timedelta) -> None:
    """Call `callback` if the work now on the current stream outlasts `timeout`."""
    if torch.accelerator.is_available():
        event = torch.accelerator.current_stream().record_event()
        _after(timeout, lambda: None if event.query() else callback())


def extract_local_tensor(t: torch.Tensor) -> torch.Tensor:
    return dtensor.local(t).detach().clone()


def create_store_client(store_addr: str, timeout: timedelta) -> c10d.Store:
    return connect_store(store_addr, timeout)


def finished_work(result: object) -> Work:
    return Work.done(result)


class MonitoredPipe:
    """A `multiprocessing` pipe whose `recv` times out, and raises the exceptions sent to it."""

    def __init__(self, pipe: "Connection[Any, Any]") -> None:
        self._pipe = pipe

    def send(self, obj: object) -> None:
        self._pipe.send(obj)

    def recv(self, timeout: float | timedelta) -> object:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if not self._pipe.poll(seconds):
            raise RuntimeTimeoutError(f"pipe.recv() timed out after {seconds} seconds")
        received = self._pipe.recv()
        if isinstance(received, Exception):
            raise received
        return received

    def close(self) -> None:
        self._pipe.close()

    def closed(self) -> bool:
        return self._pipe.closed
