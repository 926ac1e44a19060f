"""A server's socket, which reports connections, deaths and whole messages.

It has no thread and never blocks: a driver calls `poll` when one of `descriptors` is readable,
after sending (ZeroMQ's descriptors are edge-triggered, and a send can swallow the edge), and
regularly.
"""

import contextlib
import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import zmq
import zmq.backend

from ftrt import _env, _net
from ftrt.coord import wire
from ftrt.coord.machines.members import Peer
from ftrt.coord.messages import Greeting, Message, Refusal
from ftrt.coord.net import traffic
from ftrt.coord.net.monitored import Monitored, curve_keys
from ftrt.errors import ConfigError

MAX_BAD_MESSAGES = 16
MAX_BURST = 20_000
"""The most messages that one peer may send in a second while the server is behind."""
MAX_BURST_AFTER_FLOOD = 100
"""The limit for new peers while a flood is being discarded: the flooder may have reconnected."""
BATCH = 4096
"""Messages read in one `poll`, so that a flood cannot starve the timers."""
MANY_PEERS = 64
"""With this many peers or more, one that was just sent a message is not also sent `_ALIVE`."""
SILENCE_CHECK_S = 0.05

# Plain ints: pyzmq's enums cost microseconds on every use.
_NOBLOCK, _MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_send: Any = zmq.backend.Socket.send
_ALIVE = b""
"""An empty frame: a client's first word, and a server's sign of life."""


@dataclass(slots=True)
class _Connection:
    descriptor: int
    ip: str
    since: float
    account: traffic.Account
    heard_at: float
    """It was alive at this time. Pings count only once the timeout would otherwise expire."""
    bad_messages: int = 0
    burst: int = 0
    burst_number: int = 0
    sent_at_keepalive: int = -1
    muted: bool = False
    """Whatever else it has sent is thrown away."""
    hung_up: bool = False


class Router:
    """A peer that is silent for the heartbeat timeout is disconnected."""

    def __init__(
        self,
        host: str,
        port: int,
        option: str,
        accepted: Any,
        heartbeat_timeout_s: float,
        on_message: Callable[[Peer, Any], None],
        on_disconnect: Callable[[Peer], None],
    ) -> None:
        listener = _net.listen(host, port, option)
        self.ip, self.port = listener.getsockname()[:2]
        self._decoder = wire.Decoder(accepted)
        self._timeout_s = heartbeat_timeout_s
        self._greeting = Greeting(heartbeat_timeout_s, secrets.token_hex(12))
        self._on_message, self._on_disconnect = on_message, on_disconnect
        self._peers: dict[Peer, _Connection] = {}
        self._by_descriptor: dict[int, set[Peer]] = {}
        self._owners: dict[int, _Connection] = {}
        """Who has each descriptor now. Earlier holders' messages may still be queued."""
        self._suspects: dict[Peer, float] = {}
        self._gone: list[Peer] = []
        self._keepalive_at = self._silence_check_at = self._wary_until = self._now = 0.0
        self._burst_number = 0
        self._growth = traffic.Growth()
        self._strangers: dict[int, traffic.Account] = {}
        """By descriptor, the connections that have not yet finished a message."""

        self._link = Monitored(zmq.ROUTER, wire.MAX_REQUEST_BYTES)
        self.descriptors = self._link.descriptors
        router = self._socket = self._link.socket
        router.router_mandatory = True
        router.router_handover = True
        # A peer answers pings in ZeroMQ's own thread, so it stays alive while it holds the GIL.
        self._ping_s = max(0.001, heartbeat_timeout_s / 3)
        router.heartbeat_ivl = min(int(self._ping_s * 1000), 2**31 - 1)
        # ZeroMQ's own timeout scans every peer's timer for each answer, so the kernel is asked.
        router.heartbeat_timeout = 0
        self.has_secret = (secret := _env.text("FTRT_SECRET")) is not None
        if secret is not None:
            router.curve_server = True
            router.curve_secretkey = curve_keys(secret)[1]
        listener.setblocking(False)
        self._link.connections.add(listener.fileno())
        router.use_fd = listener.detach()
        router.bind(f"tcp://{_net.join_address(self.ip, self.port)}")

    def is_local(self, peer: Peer) -> bool:
        connection = self._peers.get(peer)
        return bool(connection and (connection.ip == self.ip or _net.is_loopback(connection.ip)))

    def send(self, peer: Peer, message: Message) -> None:
        self.send_encoded(peer, wire.encode(message))

    def send_encoded(self, peer: Peer, frame: "bytes | zmq.Frame") -> None:
        """A `zmq.Frame` is shared between the peers that it is sent to, not copied."""
        if (connection := self._peers.get(peer)) is not None:
            connection.account.sent += len(frame)
        try:
            _send(self._socket, peer, _MORE)
            _send(self._socket, frame, _NOBLOCK, isinstance(frame, bytes))
        except zmq.Again:
            self._hang_up(peer)  # it does not read; a gap in what it gets would be worse
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            self._gone.append(peer)

    def poll(self, now: float) -> bool:
        """Deliver what has arrived. True if it must be called again within a millisecond or so."""
        paused, self._now = now - self._now > self._timeout_s / 2, now
        self._take_events()
        if paused or now >= self._silence_check_at:
            self._hang_up_on_the_silent(paused)
        # Descriptors are reused at once, so only a failed send proves a death.
        for peer, since in list(self._suspects.items()):
            self.send_encoded(peer, _ALIVE)
            if now - since > 0.25:
                del self._suspects[peer]
        if now >= self._keepalive_at:
            self._keepalive_at = now + min(self._timeout_s / 5, max(1.0, len(self._peers) / 100))
            self._burst_number += 1
            for peer, connection in self._peers.items():
                idle = connection.account.sent == connection.sent_at_keepalive
                if idle or len(self._peers) < MANY_PEERS:
                    self.send_encoded(peer, _ALIVE)
                connection.sent_at_keepalive = connection.account.sent
        for count in range(BATCH):
            if not count % 64 and (grown := self._growth.noticed(time.monotonic())):
                self._audit(grown)
            # Asking first costs a system call a message; not asking, an exception a batch.
            if (count > 1 or self._link.readable()) and (sender := self._next_peer()):
                self._read(sender)
            elif self._gone:
                self._drop(self._gone.pop())
            else:
                self._burst_number += 1
                return bool(self._suspects)
        return True

    def _hang_up_on_the_silent(self, paused: bool) -> None:
        """`paused`: this process did not run, so it may have sent no pings to answer."""
        now = earliest = self._now
        for peer, connection in self._peers.items():
            if paused:
                connection.heard_at = now
            elif now - connection.heard_at >= self._timeout_s:
                with contextlib.suppress(OSError), traffic.borrowed(connection.descriptor) as tcp:
                    connection.heard_at = now - traffic.silence_s(tcp)
                if now - connection.heard_at >= self._timeout_s:
                    self._hang_up(peer)
            earliest = min(earliest, connection.heard_at)
        self._silence_check_at = max(now + SILENCE_CHECK_S, earliest + self._timeout_s)

    def _take_events(self) -> None:
        for event, descriptor in self._link.events():
            if event == zmq.EVENT_DISCONNECTED:
                self._strangers.pop(descriptor, None)
                self._owners.pop(descriptor, None)
                self._suspects |= dict.fromkeys(self._by_descriptor.get(descriptor, ()), self._now)

    @property
    def peers(self) -> int:
        return len(self._peers)

    def _next_peer(self) -> Peer | None:
        try:
            return self._socket.recv(_NOBLOCK)
        except zmq.Again:
            return None

    def _read(self, peer: Peer) -> None:
        if (connection := self._peers.get(peer)) is not None:
            frame = self._socket.recv()
        else:
            first = self._socket.recv(copy=False)
            frame = first.bytes
            descriptor, ip = first.get(zmq.SRCFD), str(first.get("Peer-Address"))
            connection = _Connection(
                descriptor, ip, self._now, traffic.Account(self._now), self._now
            )
            self._take_events()
            self._peers[peer] = connection
            self._by_descriptor.setdefault(descriptor, set()).add(peer)
            if descriptor in self._link.connections:
                self._owners[descriptor] = connection
            else:  # it has closed already
                self._suspects[peer] = self._now
        several_frames = self._link.skip_extra_frames()
        if not self._admit(connection, len(frame)):
            self._wary_until = self._now + 1.0
            return self._hang_up(peer)
        try:
            if several_frames:
                raise wire.Malformed("a message must be a single frame")
            message = self._decoder.decode(frame) if frame or connection.account.sent else None
        except wire.Malformed as error:
            connection.bad_messages += 1
            connection.muted = connection.bad_messages > MAX_BAD_MESSAGES
            return self._hang_up(peer) if connection.muted else self.send(peer, Refusal(str(error)))
        if message is None:
            self.send(peer, self._greeting)
        else:
            self._on_message(peer, message)

    def _admit(self, connection: _Connection, size: int) -> bool:
        connection.heard_at = self._now
        connection.account.read += size + traffic.FRAMING_BYTES
        if connection.burst_number != self._burst_number:
            connection.burst_number, connection.burst = self._burst_number, 0
            connection.account.burst_size = None
        connection.burst += 1
        if connection.burst > MAX_BURST_AFTER_FLOOD:
            suspect = self._now < min(self._wary_until, connection.since + 1.0)
            connection.muted |= suspect or connection.burst > MAX_BURST
            connection.account.burst_size = size
        return not connection.muted

    def _audit(self, grown: int) -> None:
        self._take_events()
        for descriptor in self._link.connections:
            if (owner := self._owners.get(descriptor)) is not None:
                account = owner.account
            else:
                account = self._strangers.setdefault(descriptor, traffic.Account(self._now))
            with contextlib.suppress(OSError), traffic.borrowed(descriptor) as tcp:
                if self._is_ours(tcp) and account.overdrawn(tcp, self._ping_s, self._now, grown):
                    traffic.cut(tcp)
                    if owner is not None:
                        owner.muted = True

    def _is_ours(self, tcp: socket.socket) -> bool:
        return bool(tcp.getsockname()[1:2] == (self.port,) and tcp.getpeername())

    def _hang_up(self, peer: Peer) -> None:
        """ZeroMQ cannot close one connection, so shut its descriptor, if the peer still owns it."""
        connection = self._peers.get(peer)
        if connection is None or connection.hung_up:
            return
        connection.hung_up = True
        with contextlib.suppress(OSError), traffic.borrowed(connection.descriptor) as tcp:
            self._take_events()
            if self._owners.get(connection.descriptor) is connection and self._is_ours(tcp):
                traffic.cut(tcp)

    def _drop(self, peer: Peer) -> None:
        if (connection := self._peers.pop(peer, None)) is not None:
            self._suspects.pop(peer, None)
            self._by_descriptor[connection.descriptor].discard(peer)
            self._on_disconnect(peer)

    def close(self, linger_ms: int = 0) -> None:
        # ZeroMQ closes in the background, and the port must be free when this returns.
        self._link.close(linger_ms)
        for _ in range(200):
            with contextlib.suppress(ConfigError), _net.listen(self.ip, self.port, ""):
                return
            time.sleep(0.001)
