"""Whole lines to the terminal, from any thread."""

import contextlib
import os
import select
import signal
import threading
from collections.abc import Iterator

STDOUT, STDERR = 1, 2

_lock = threading.Lock()


def write(descriptor: int, data: bytes) -> None:
    # A closed terminal or pipe is no reason to end a job.
    with _lock, contextlib.suppress(OSError):
        while data:
            try:
                data = data[os.write(descriptor, data) :]
            except BlockingIOError:
                select.select([], [descriptor], [])


def show(text: str, descriptor: int = STDOUT) -> None:
    write(descriptor, text.encode(errors="backslashreplace") + b"\n")


def say(text: str) -> None:
    """A line in the launcher's own voice."""
    show(f"[ftrt] {text}", STDERR)


class Trouble:
    """Survives an OSError in work that is repeated, and warns once for each spell of them."""

    def __init__(self, consequence: str) -> None:
        self._consequence = consequence
        self._has_warned = False

    @contextlib.contextmanager
    def survived(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                say(f"warning: {error}; {self._consequence}")
            self._has_warned = True
        else:
            self._has_warned = False


def printable(text: str) -> str:
    """Text from the network, with what a terminal would obey spelled out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"
