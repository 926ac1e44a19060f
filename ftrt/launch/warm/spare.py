"""The launcher's hold on one rank's spare."""

import socket
import subprocess
import sys
from pathlib import Path

from ftrt.launch import console
from ftrt.launch.warm import interpreter

_START = f"__import__('importlib').import_module({interpreter.__name__!r}).main()"


class Spare:
    def __init__(
        self, name: str, command: list[str], environment: dict[str, str], listing: Path
    ) -> None:
        """It starts once the live rank has written its imports to `listing`."""
        self._name, self._command, self._environment = name, command, environment
        self.listing = listing
        self.is_ready = False
        self._process: subprocess.Popen[bytes] | None = None

    def tend(self) -> None:
        """Start it when that can be done, and hear what it has to say. It never waits."""
        if self._process is None:
            if self.listing.exists():
                self._start()
            return
        try:
            while message := self._socket.recv(4096):
                if message == interpreter.READY:
                    self.is_ready = True
                else:
                    console.say(f"warning: {self._name}'s spare: {message.decode()}")
        except BlockingIOError:
            return
        except ConnectionResetError:
            pass
        was_ready, how = self.is_ready, console.describe_exit(self.close())
        console.say(f"warning: {self._name}'s spare {how}; restarts are cold until it has another")
        if not was_ready:  # it would only fail again, so wait for the rank's next list
            self.listing.unlink(missing_ok=True)

    def fork(self, descriptors: list[int]) -> None:
        socket.send_fds(self._socket, [b"!"], descriptors)

    def close(self) -> int:
        """The ranks that were forked from it go on."""
        process, self._process, self.is_ready = self._process, None, False
        if process is None:
            return 0
        self._socket.close()
        process.kill()
        return process.wait()

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        with theirs:
            words = [str(theirs.fileno()), str(self.listing), *self._command[1:]]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, *words],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,  # the live rank has shown what these imports print
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
