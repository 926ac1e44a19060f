"""Sleeping until there is work or a signal."""

import contextlib
import signal
import socket
import time
from collections.abc import Callable
from types import FrameType
from typing import Self

from ftrt.coord.net.dealer import wait_readable

_LONGEST_SLEEP_S = 3600.0
_ECHO_S = 0.1
"""`timeout` sends SIGTERM to its child and then to its process group. Both count as one."""


class Signals(contextlib.ExitStack):
    """While entered, SIGINT, SIGTERM and SIGHUP are noted in `received` and end a `sleep`."""

    def __enter__(self) -> Self:
        self.received: list[int] = []
        self._echo_until = 0.0
        self._bell, self._ear = map(self.enter_context, socket.socketpair())
        self._bell.setblocking(False)
        self._ear.setblocking(False)
        self.also_wake_on: Callable[[], list[int]] = list
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # it is ignored under nohup
            numbers.append(signal.SIGHUP)
        for number in numbers:
            self.callback(signal.signal, number, signal.signal(number, self._note))
        return self

    def is_urgent(self) -> bool:
        """A second signal means: wait for nobody."""
        return len(self.received) > 1

    def wake(self) -> None:
        with contextlib.suppress(OSError):
            self._bell.send(b"!")

    def sleep(self, seconds: float) -> None:
        wait_readable([self._ear.fileno(), *self.also_wake_on()], min(seconds, _LONGEST_SLEEP_S))
        with contextlib.suppress(BlockingIOError):
            self._ear.recv(4096)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGTERM:
            if time.monotonic() < self._echo_until:
                return
            self._echo_until = time.monotonic() + _ECHO_S
        self.received.append(number)
        self.wake()
