"""The monitored pipe between a group and its child, and what travels over it."""

import builtins
import contextlib
import select
import socket
import struct
import threading
import traceback
from typing import Any

import msgspec

from ftrt.comm.generation import Configuration
from ftrt.errors import ConfigError, RuntimeTimeoutError

_LENGTH = struct.Struct("=Q")


class Prepare(msgspec.Struct, tag=True):
    """The first message to a child: get ready to be configured."""

    device: str
    environment: dict[bytes, bytes] | None


class Ready(msgspec.Struct, tag=True):
    pid: int


class Configure(msgspec.Struct, tag=True):
    configuration: Configuration
    environment: dict[bytes, bytes] | None


class Share(msgspec.Struct, tag=True):
    """A buffer that later calls name by its index. Host memory comes as a descriptor."""

    size: int
    cuda_handle: list[Any] | None = None


class Call(msgspec.Struct, tag=True):
    number: int
    name: str
    buffer: int
    args: list[Any]
    timeout_seconds: float


class Done(msgspec.Struct, tag=True):
    """The end of a call, or with number 0, of `Configure`."""

    number: int
    error_type: str | None = None
    error_text: str = ""

    @classmethod
    def failed(cls, number: int, error: BaseException) -> "Done":
        text = str(error) or "".join(traceback.format_exception(error))
        return cls(number, type(error).__name__, text)

    def raise_error(self) -> None:
        if self.error_type == "ConfigError":
            raise ConfigError(self.error_text)
        if self.error_type in ("TimeoutError", "RuntimeTimeoutError"):
            raise RuntimeTimeoutError(self.error_text)
        if self.error_type in ("TypeError", "ValueError"):
            raise getattr(builtins, self.error_type)(self.error_text)
        if self.error_type is not None:
            raise RuntimeError(self.error_text)


Message = Prepare | Ready | Configure | Share | Call | Done
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


class Pipe:
    """Messages and descriptors over a Unix socket. The other side's end is seen at once."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._sending = threading.Lock()
        self.descriptors: list[int] = []
        """Those that have arrived, for the receiver to take."""

    def send(self, message: Message, descriptor: int | None = None) -> None:
        body = msgspec.msgpack.encode(message)
        data = _LENGTH.pack(len(body)) + body
        with self._sending:
            if descriptor is not None:
                data = data[socket.send_fds(self._socket, [data], [descriptor]) :]
            self._socket.sendall(data)

    def receive(self, timeout_seconds: float | None = None) -> Message:
        """The next message; `EOFError` once the other side is gone."""
        if timeout_seconds is not None and not self._poll(select.POLLIN, timeout_seconds):
            raise RuntimeTimeoutError(
                f"the group's subprocess was silent for {timeout_seconds:g} s"
            )
        return _decoder.decode(self._read(*_LENGTH.unpack(self._read(_LENGTH.size))))

    def hung_up(self, within_seconds: float | None = 0.0) -> bool:
        return self._poll(select.POLLHUP, within_seconds)

    def interrupt(self) -> None:
        """Make sends and receives on both sides fail."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()  # a forked process may hold a copy
        with self._sending:
            self._socket.close()

    def _poll(self, event: int, seconds: float | None) -> bool:
        poller = select.poll()
        try:
            poller.register(self._socket, event)
        except ValueError:  # closed
            return True
        return bool(poller.poll(None if seconds is None else min(seconds * 1000, 2**31 - 1)))

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            try:
                part, descriptors, _, _ = socket.recv_fds(self._socket, size - len(data), 1)
            except OSError:
                part, descriptors = b"", []
            if not part:
                raise EOFError("the group's subprocess died")
            self.descriptors += descriptors
            data += part
        return data
