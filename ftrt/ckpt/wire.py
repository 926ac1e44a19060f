"""The little of HTTP that state transfer uses, on sockets that another thread can cut."""

import contextlib
import errno
import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Iterator

from ftrt.ckpt.manifest import BadStream

MAX_HEAD_BYTES = 8 << 10
MAX_STREAMS = 64
TRAILER = b"ftrt:end"
"""Follows the tensors, and is written only if the offer still stands once all are read."""

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def close_on_fork(sock: socket.socket) -> socket.socket:
    """A forked DataLoader worker would otherwise keep its dead parent's connections open."""
    _sockets.add(sock)
    return sock


def _close_inherited() -> None:
    for sock in list(_sockets):
        with contextlib.suppress(OSError):
            os.close(sock.detach())


os.register_at_fork(after_in_child=_close_inherited)


class Connections:
    """The sockets of one offer, receive or server. Once cut, it takes no more."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._open: set[socket.socket] = set()
        self.cut_because: str | None = None

    def __len__(self) -> int:
        return len(self._open)

    def check(self) -> None:
        if self.cut_because is not None:
            raise ConnectionAbortedError(self.cut_because)

    @contextlib.contextmanager
    def holding(self, sock: socket.socket) -> Iterator[None]:
        with self._changed:
            self.check()
            self._open.add(sock)
        try:
            yield
        finally:
            with self._changed:
                self._open.remove(sock)
                self._changed.notify_all()

    def cut(self, reason: str) -> None:
        with self._changed:
            self.cut_because = self.cut_because or reason
            for sock in self._open:
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)

    def wait_closed(self) -> None:
        """After `cut`, which wakes every thread that waits for the other end."""
        with self._changed:
            self._changed.wait_for(lambda: not self._open)

    @contextlib.contextmanager
    def connect(self, ip: str, port: int, timeout: float) -> Iterator[socket.socket]:
        family = socket.AF_INET6 if ":" in ip else socket.AF_INET
        with close_on_fork(socket.socket(family)) as sock, self.holding(sock):
            sock.setblocking(False)
            deadline = time.monotonic() + timeout
            if (code := sock.connect_ex((ip, port))) == errno.EINPROGRESS:
                while not is_ready(sock, select.POLLOUT, 0.02):
                    self.check()
                    if time.monotonic() > deadline:
                        raise TimeoutError
                code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if code:
                raise OSError(code, os.strerror(code))
            self.check()
            sock.settimeout(timeout)
            yield sock


def is_ready(sock: socket.socket, event: int, timeout: float = 0) -> bool:
    poller = select.poll()
    poller.register(sock, event)
    return bool(poller.poll(timeout * 1000))


def send(sock: socket.socket, data: bytes | memoryview) -> None:
    """Unlike in `sendall`, the socket's timeout bounds each silence and not the whole."""
    view = memoryview(data)
    while view:
        view = view[sock.send(view) :]


def send_head(sock: socket.socket, first_line: str, headers: dict[str, object]) -> None:
    lines = [first_line, "Connection: close", *(f"{k}: {v}" for k, v in headers.items())]
    send(sock, "\r\n".join([*lines, "", ""]).encode("latin-1"))


def read_head(sock: socket.socket) -> tuple[list[str], dict[str, str]]:
    """The words of the first line and the headers, leaving the body in the socket."""
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        if len(head) >= MAX_HEAD_BYTES:
            raise BadStream(f"the HTTP head is over the limit of {MAX_HEAD_BYTES} bytes")
        if not (waiting := sock.recv(MAX_HEAD_BYTES - len(head), socket.MSG_PEEK)):
            raise ConnectionError("the connection was closed")
        before, end, _ = (head + waiting).partition(b"\r\n\r\n")
        head += sock.recv(len(before + end) - len(head))
    first, *lines = head.decode("latin-1").split("\r\n")
    fields = (line.partition(":") for line in lines)
    return first.split(), {name.lower(): value.strip() for name, _, value in fields}


def read_into(sock: socket.socket, view: memoryview) -> None:
    while view:
        if not (count := sock.recv_into(view)):
            raise ConnectionError("the stream is truncated: the donor died or withdrew its state")
        view = view[count:]


def read(sock: socket.socket, size: int) -> bytes:
    data = bytearray(size)
    read_into(sock, memoryview(data))
    return bytes(data)
