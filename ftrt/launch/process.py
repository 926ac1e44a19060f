"""One rank's process on this machine, under a keeper."""

import contextlib
import marshal
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

OnLine = Callable[[bytes], None]

_KEEPER = str(Path(__file__).with_name("keeper.py"))
_FORK_TIMEOUT_S = 10.0
_LONGEST_LINE_BYTES = 1 << 20
# A carriage return ends a line too, so that progress bars show.
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")


class RankProcess:
    def __init__(
        self,
        command: list[str],
        environment: dict[str, str],
        on_stdout: OnLine,
        on_stderr: OnLine,
        on_exit: Callable[[], None],
        fork: Callable[[list[int]], None] | None = None,
    ) -> None:
        """With a spare's `fork`, `environment` is added to the spare's, and OSError is its end."""
        self._channel, theirs = socket.socketpair()
        (stdout, their_stdout), (stderr, their_stderr) = os.pipe(), os.pipe()
        self._pumps = [_in_thread(_pump, stdout, on_stdout), _in_thread(_pump, stderr, on_stderr)]
        self._reports = self._channel.makefile("rb")
        self._keeper = None
        try:
            with theirs, open(their_stdout, "wb"), open(their_stderr, "wb"):
                if fork:
                    self._channel.settimeout(_FORK_TIMEOUT_S)
                    fork([theirs.fileno(), their_stdout, their_stderr])
                else:
                    self._keeper = subprocess.Popen(
                        [sys.executable, "-I", "-S", _KEEPER, str(theirs.fileno())],
                        stdin=subprocess.DEVNULL,
                        stdout=their_stdout,
                        stderr=their_stderr,
                        pass_fds=[theirs.fileno()],
                        start_new_session=True,
                    )
            self._channel.sendall(marshal.dumps((command, environment)))
            self.pid = int(self._reports.readline())
        except (OSError, ValueError) as error:
            self._reports.close()
            self._channel.close()
            raise OSError(f"cannot start a process with {sys.executable}: {error}") from None
        self._channel.settimeout(None)
        self.code: int | None = None
        """The exit status, or minus the signal, once it and all that it started have ended."""
        self.ended_at = 0.0
        self._waiter = _in_thread(self._wait, on_exit)

    def signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            self._channel.send(bytes([number]))

    def is_frozen(self) -> bool:
        try:
            return Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b") ")[2][:1] == b"T"
        except OSError:
            return False

    def close(self) -> None:
        """Kill it if it still runs, and pass on the last of its output."""
        self.signal(signal.SIGKILL)
        # A process that is stuck in a driver cannot be killed, and must not hold up the rest.
        for thread in (self._waiter, *self._pumps):
            thread.join(10)
        self._channel.close()

    def _wait(self, on_exit: Callable[[], None]) -> None:
        try:
            with self._reports:
                code = int(self._reports.readline())
        except (OSError, ValueError):  # the keeper itself was killed
            code = -signal.SIGKILL
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        self.ended_at = time.monotonic()
        self.code = code
        on_exit()
        if self._keeper:
            self._keeper.wait()


def _in_thread(function: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


def _pump(descriptor: int, on_line: OnLine) -> None:
    with open(descriptor, "rb", buffering=0) as pipe:
        held = b""
        while chunk := pipe.read(1 << 16):
            held += chunk
            end = max(held.rfind(b"\n"), held.rfind(b"\r")) + 1
            for line in _LINE.findall(held, 0, end):
                on_line(line)
            held = held[end:]
            if len(held) > _LONGEST_LINE_BYTES:
                on_line(held + b"\n")
                held = b""
        if held:
            on_line(held + b"\n")
