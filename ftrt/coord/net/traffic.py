"""Finds the connections whose traffic piles up inside ZeroMQ, where no option can bound it.

A receive queue has to be unlimited, a message of endless frames is never delivered, and a send
queue counts messages, not bytes. So when the process grows, the kernel's count of each
connection's bytes is compared with ours.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from ftrt.coord import wire

MAX_UNREAD_BYTES = 64 << 20
MAX_UNSENT_BYTES = wire.MAX_REPLY_BYTES
FRAMING_BYTES = 48
"""At least what ZeroMQ and CURVE add to a message, and the size of a heartbeat."""

_GROWTH_BYTES = 16 << 20
_QUEUE_SLOT_BYTES = 64
_LARGE_REQUEST_BYTES = 2 << 20
_SWELLING = 8
"""Memory that grows so many times faster than one message's bytes come holds tiny frames."""
_LOOK_EVERY_S = 0.02
_LAST_DATA = struct.Struct("=52xI")  # tcpi_last_data_recv, in milliseconds
_COUNTERS = struct.Struct("=120xQQ")  # tcpi_bytes_acked and tcpi_bytes_received


@dataclass(slots=True)
class Account:
    settled_at: float
    read: float = 0
    sent: int = 0
    read_when_settled: float = -1
    received_when_settled: int = 0
    burst_size: int | None = None
    """The size of its messages, while they come faster than they are read."""

    def overdrawn(
        self, tcp: socket.socket, heartbeat_interval_s: float, now: float, grown: int
    ) -> bool:
        """`grown`: the bytes of memory that the process has gained since the last call."""
        info = tcp.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _COUNTERS.size)
        if len(info) < _COUNTERS.size:
            return False
        acknowledged, received = _COUNTERS.unpack(info)
        stuck = self.read == self.read_when_settled
        heartbeats = (now - self.settled_at) / heartbeat_interval_s
        self.read = min(self.read + heartbeats * FRAMING_BYTES, received)
        self.settled_at, self.read_when_settled = now, self.read
        arrived, self.received_when_settled = received - self.received_when_settled, received
        allowed = wire.MAX_REQUEST_BYTES + (1 << 20) if stuck else MAX_UNREAD_BYTES
        if stuck and 0 < arrived * _SWELLING < grown:
            allowed = _LARGE_REQUEST_BYTES
        if self.burst_size is not None:  # a small message takes more memory than bytes
            allowed = allowed * (self.burst_size + 2) // (self.burst_size + _QUEUE_SLOT_BYTES)
        return bool(received - self.read > allowed or self.sent - acknowledged > MAX_UNSENT_BYTES)


class Growth:
    """Tells when this process's memory has grown."""

    def __init__(self) -> None:
        self._look_at, self._lowest = 0.0, 0

    def noticed(self, now: float) -> int:
        """By how many bytes, or 0 if it is too few to matter."""
        if now < self._look_at:
            return 0
        self._look_at = now + _LOOK_EVERY_S
        try:
            with open("/proc/self/statm", "rb", buffering=0) as statm:
                resident = int(statm.read(100).split()[1]) * os.sysconf("SC_PAGE_SIZE")
        except OSError:
            return 0
        grown = resident - self._lowest if resident > self._lowest + _GROWTH_BYTES else 0
        if grown or resident < self._lowest:
            self._lowest = resident
        return grown


@contextlib.contextmanager
def borrowed(descriptor: int) -> Iterator[socket.socket]:
    """ZeroMQ's connection, held so that its number cannot come to mean another meanwhile."""
    copy = os.dup(descriptor)
    try:
        tcp = socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise
    with tcp:
        yield tcp


def silence_s(tcp: socket.socket) -> float:
    """How long ago the peer's last bytes arrived."""
    info = tcp.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA.size)
    return float(_LAST_DATA.unpack(info)[0]) / 1000


def cut(tcp: socket.socket) -> None:
    """With a reset: after a plain close, a peer that is blocked in a send hears nothing."""
    tcp.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    tcp.shutdown(socket.SHUT_RDWR)
