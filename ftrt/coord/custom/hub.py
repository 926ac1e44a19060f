"""The one thread that drives the sockets of all the public clients in a process."""

import asyncio
import os
import threading
import time
from collections.abc import Callable

from ftrt.coord.net.dealer import Dealer, await_greeting
from ftrt.errors import Refused

_loops: dict[int, asyncio.AbstractEventLoop] = {}
_starting = threading.Lock()


class Rejected(Refused, RuntimeError):
    """The server said no. Code that was written for torchft catches a `RuntimeError`."""


def _loop() -> asyncio.AbstractEventLoop:
    with _starting:
        if (loop := _loops.get(os.getpid())) is None:
            loop = _loops[os.getpid()] = asyncio.SelectorEventLoop()
            threading.Thread(target=loop.run_forever, name="ftrt-clients", daemon=True).start()
        return loop


def connect(dealer: Dealer, timeout_s: float, server: str, option: str) -> None:
    try:
        await_greeting(dealer, timeout_s, server, f"start it, or check {option}")
    except Refused as error:
        raise Rejected(str(error)) from None


class Driven:
    """Calls `poll` in the hub's thread when a descriptor is readable, and when it asks to be.

    `poll` is told the time, and returns the descriptors and the seconds until its next call.
    """

    def __init__(self, poll: Callable[[float], tuple[list[int], float]]) -> None:
        self._poll = poll
        self._loop, self._pid = _loop(), os.getpid()
        self._descriptors: list[int] = []
        self._timer: asyncio.TimerHandle | None = None
        self._stopped = False
        self._loop.call_soon_threadsafe(self._run)

    @property
    def inherited(self) -> bool:
        """Made before a fork, so neither the thread nor the sockets are ours."""
        return self._pid != os.getpid()

    def stop(self, close: Callable[[], None]) -> None:
        """Call `close` in the hub's thread. This does not block, so a finalizer may use it."""
        if not self.inherited:
            self._loop.call_soon_threadsafe(self._stop, close)

    def _stop(self, close: Callable[[], None]) -> None:
        if not self._stopped:
            self._stopped = True
            self._watch([])
            if self._timer is not None:
                self._timer.cancel()
            close()

    def _run(self) -> None:
        descriptors, delay_s = self._poll(time.monotonic())
        if descriptors != self._descriptors:
            self._watch(descriptors)
            delay_s = 0  # a new socket signals only once it has been asked for its state
        if self._timer is not None and self._timer.when() > self._loop.time() + delay_s:
            self._timer.cancel()
            self._timer = None
        if self._timer is None:
            self._timer = self._loop.call_later(delay_s, self._ring)

    def _ring(self) -> None:
        self._timer = None
        self._run()

    def _watch(self, descriptors: list[int]) -> None:
        for descriptor in self._descriptors:
            self._loop.remove_reader(descriptor)
        for descriptor in descriptors:
            self._loop.add_reader(descriptor, self._run)
        self._descriptors = descriptors
