"""ROUTER and DEALER sockets that report connections, deaths and whole messages.

Neither blocks nor has a thread: a driver calls `poll` when one of `descriptors` is readable, after
sending (ZeroMQ's descriptors are edge-triggered, and a send can swallow the edge), and regularly.
"""

import contextlib
import functools
import hashlib
import os
import select
import socket
import struct
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import zmq
from zmq.utils import z85

from ftrt import _env, _net
from ftrt.coord import wire
from ftrt.coord.members import Peer
from ftrt.coord.messages import Greeting, Message, Refusal
from ftrt.errors import ConfigError, Refused

MAX_BAD_MESSAGES = 16
MAX_QUEUED_REPLIES = 20_000
BATCH = 4096
"""Messages read in one `poll`, so that a flood cannot starve the timers."""

# Plain ints: pyzmq's enums cost microseconds on every use.
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)
_NOBLOCK, _MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_RCVMORE = int(zmq.RCVMORE)
_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
_ALIVE = b""
"""An empty frame: a client's first word, and a server's sign of life."""

_open: "weakref.WeakSet[_Monitored]" = weakref.WeakSet()


@functools.cache
def _context(pid: int) -> "zmq.Context[zmq.Socket[bytes]]":
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, min(65_535, context.get(zmq.SOCKET_LIMIT)))
    return context


@functools.cache
def _keys(secret: str) -> tuple[bytes, bytes]:
    """The servers' CURVE pair. The public half never travels, so knowing it proves the secret."""
    seed = hashlib.pbkdf2_hmac("sha256", os.fsencode(secret), b"ftrt control sockets", 20_000)
    private = z85.encode(seed)
    return zmq.curve_public(private), private


def _release_in_child() -> None:
    """A forked child must not keep its parent's connections open past the parent's death."""
    for monitored in list(_open):
        for descriptor in monitored.connections:
            # Replaced, not closed, so that the number cannot come to mean something else.
            with contextlib.suppress(OSError), open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), descriptor, inheritable=False)
    _open.clear()


os.register_at_fork(after_in_child=_release_in_child)


class _Monitored:
    """A socket, and the TCP connections under it."""

    def __init__(self, kind: int, largest: int) -> None:
        self.socket = _context(os.getpid()).socket(kind)
        self.socket.ipv6 = True
        self.socket.linger = 0
        self.socket.maxmsgsize = largest
        self.socket.rcvhwm = 0  # a heartbeat that meets a full queue aborts the process
        self.socket.sndhwm = MAX_QUEUED_REPLIES
        watched = zmq.EVENT_CONNECTED | zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED
        address = f"inproc://monitor-{os.urandom(8).hex()}"
        self.socket.monitor(address, watched | _HANDSHAKE_FAILED)
        self._monitor = self.socket.context.socket(zmq.PAIR)
        self._monitor.rcvhwm = 0  # a full monitor would stall ZeroMQ's I/O thread
        self._monitor.connect(address)
        self.descriptors: list[int] = [self.socket.fileno(), self._monitor.fileno()]
        self.connections: set[int] = set()
        _open.add(self)

    def events(self) -> list[tuple[int, int]]:
        events = []
        while self._monitor.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
            event, value = struct.unpack("=HI", self._monitor.recv_multipart()[0])
            if event == zmq.EVENT_DISCONNECTED:
                self.connections.discard(value)
            elif event in (zmq.EVENT_CONNECTED, zmq.EVENT_ACCEPTED):
                self.connections.add(value)
            events.append((event, value))
        return events

    def readable(self) -> bool:
        return bool(self.socket.get(_EVENTS) & _POLLIN)  # type: ignore[operator]

    def skip_extra_frames(self) -> bool:
        skipped = False
        while self.socket.get(_RCVMORE):
            self.socket.recv(copy=False)
            skipped = True
        return skipped

    def close(self, linger_ms: int = 0) -> None:
        _open.discard(self)
        self.socket.disable_monitor()
        self._monitor.close(0)
        self.socket.close(linger_ms)


@dataclass
class _Connection:
    descriptor: int
    ip: str
    bad_messages: int = 0


class Router:
    """A server's socket. A peer that is silent for the heartbeat timeout is disconnected."""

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
        self._on_message, self._on_disconnect = on_message, on_disconnect
        self._peers: dict[Peer, _Connection] = {}
        self._by_descriptor: dict[int, set[Peer]] = {}
        self._suspects: dict[Peer, float] = {}
        self._gone: list[Peer] = []
        self._keepalive_at = 0.0

        self._link = _Monitored(zmq.ROUTER, wire.MAX_REQUEST_BYTES)
        self.descriptors = self._link.descriptors
        router = self._socket = self._link.socket
        router.router_mandatory = True
        router.router_handover = True
        # These run in ZeroMQ's own thread, so a peer that holds the GIL stays alive.
        router.heartbeat_ivl = max(1, min(250, int(heartbeat_timeout_s * 100)))
        router.heartbeat_timeout = max(1, min(int(heartbeat_timeout_s * 1000), 2**31 - 1))
        self.has_secret = (secret := _env.text("FTRT_SECRET")) is not None
        if secret is not None:
            router.curve_server = True
            router.curve_secretkey = _keys(secret)[1]
        listener.setblocking(False)
        self._link.connections.add(listener.fileno())
        router.use_fd = listener.detach()
        router.bind(f"tcp://{_net.join_address(self.ip, self.port)}")

    def is_local(self, peer: Peer) -> bool:
        return peer in self._peers and _net.is_loopback(self._peers[peer].ip)

    def send(self, peer: Peer, message: Message) -> None:
        self.send_encoded(peer, wire.encode(message))

    def send_encoded(self, peer: Peer, frame: "bytes | zmq.Frame") -> None:
        """A `zmq.Frame` is shared between the peers that it is sent to, not copied."""
        try:
            self._socket.send(peer, _MORE)
            self._socket.send(frame, _NOBLOCK, copy=isinstance(frame, bytes))
        except zmq.Again:
            self._hang_up(peer)  # it does not read; a gap in what it gets would be worse
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            self._gone.append(peer)

    def poll(self, now: float) -> bool:
        """Deliver what has arrived. True if it must be called again within a millisecond or so."""
        for event, descriptor in self._link.events():
            if event == zmq.EVENT_DISCONNECTED:
                self._suspects |= dict.fromkeys(self._by_descriptor.get(descriptor, ()), now)
        # Descriptors are reused at once, so only a failed send proves a death.
        for peer, since in list(self._suspects.items()):
            self.send_encoded(peer, _ALIVE)
            if now - since > 0.25:
                del self._suspects[peer]
        if now >= self._keepalive_at:
            self._keepalive_at = now + min(self._timeout_s / 5, 1.0)
            for peer in self._peers:
                self.send_encoded(peer, _ALIVE)
        for _ in range(BATCH):
            if self._link.readable():
                self._read()
            elif self._gone:
                self._drop(self._gone.pop())
            else:
                return bool(self._suspects)
        return True

    def _read(self) -> None:
        peer = self._socket.recv()
        if peer in self._peers:
            frame = self._socket.recv()
        else:
            first = self._socket.recv(copy=False)
            frame = first.bytes
            connection = _Connection(first.get(zmq.SRCFD), first.get("Peer-Address"))  # type: ignore[call-overload]
            self._peers[peer] = connection
            self._by_descriptor.setdefault(connection.descriptor, set()).add(peer)
        try:
            if self._link.skip_extra_frames():
                raise wire.Malformed("a message must be a single frame")
            message = self._decoder.decode(frame) if frame else None
        except wire.Malformed as error:
            self._peers[peer].bad_messages += 1
            if self._peers[peer].bad_messages <= MAX_BAD_MESSAGES:
                self.send(peer, Refusal(str(error)))
            else:
                self._hang_up(peer)
            return
        if message is None:
            self.send(peer, Greeting(self._timeout_s))
        else:
            self._on_message(peer, message)

    def _hang_up(self, peer: Peer) -> None:
        """ZeroMQ cannot close one connection, so shut its descriptor while it is surely that."""
        if peer not in self._peers or peer in self._suspects:
            return
        descriptor = self._peers[peer].descriptor
        if self._by_descriptor[descriptor] == {peer} and descriptor in self._link.connections:
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as tcp:
                if tcp.getsockname()[1:2] == (self.port,):
                    tcp.shutdown(socket.SHUT_RDWR)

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


class Dealer:
    """A client's socket. It reconnects by itself, and each connection starts with a greeting."""

    def __init__(
        self,
        address: str,
        option: str,
        accepted: Any,
        on_connect: Callable[[], None],
        on_message: Callable[[Any], None],
        on_disconnect: Callable[[bool], None],
    ) -> None:
        """`on_disconnect` is told whether the server fell silent, as opposed to closing."""
        host, port = _net.split_address(address, option)
        ip = _net.resolve(host, option)
        if _net.is_wildcard(ip):
            ip = _net.LOOPBACK if ip == "0.0.0.0" else "::1"
        self.address = _net.join_address(host, port)
        self._endpoint = f"tcp://{_net.join_address(ip, port)}"
        self._decoder = wire.Decoder(accepted | Greeting | Refusal)
        self._secret = _env.text("FTRT_SECRET")
        self._on_connect, self._on_message = on_connect, on_message
        self._on_disconnect = on_disconnect
        self.connected = False
        self.heartbeat_timeout_s = 5.0
        self._heard_at = 0.0
        self._failed_handshakes = 0
        self._unreadable: str | None = None
        self._link = self._dial()

    @property
    def descriptors(self) -> list[int]:
        """They change when a connection is lost."""
        return self._link.descriptors

    @property
    def refusal(self) -> str | None:
        """Why the server cannot be talked to, once that is clear."""
        if self._failed_handshakes >= 3:
            ours = "is not the one here" if self._secret else "is set there but not here"
            return f"the handshake failed: its FTRT_SECRET {ours}, or it is not an ftrt server"
        return self._unreadable

    def _dial(self) -> _Monitored:
        link = _Monitored(zmq.DEALER, wire.MAX_REPLY_BYTES)
        dealer = link.socket
        dealer.immediate = True  # or requests would queue up for a restarted server
        dealer.probe_router = True
        dealer.reconnect_ivl = 40
        dealer.connect_timeout = 1000  # or the kernel's back-off outlasts a partition
        dealer.handshake_ivl = 10_000
        if self._secret is not None:
            dealer.curve_serverkey = _keys(self._secret)[0]
            dealer.curve_publickey, dealer.curve_secretkey = zmq.curve_keypair()
        dealer.connect(self._endpoint)
        return link

    def send(self, message: Message) -> None:
        """Dropped if there is no connection: the owner repeats what matters on the next one."""
        frame = wire.encode(message)
        if len(frame) > wire.MAX_REQUEST_BYTES:
            raise ValueError(f"a message of {len(frame)} bytes is over {wire.MAX_REQUEST_BYTES}")
        try:  # noqa: SIM105 (on the hot path)
            self._link.socket.send(frame, _NOBLOCK)
        except zmq.Again:
            pass

    def receive(self, now: float) -> None:
        """The part of `poll` that is needed after a send."""
        while self._link.readable():
            frame = self._link.socket.recv()
            self._heard_at = now
            if frame:
                self._deliver(frame)

    def poll(self, now: float) -> None:
        self.receive(now)
        events = {event for event, _ in self._link.events()}
        silent = now - self._heard_at > self.heartbeat_timeout_s
        closed = zmq.EVENT_DISCONNECTED in events
        rejected = any(event & _HANDSHAKE_FAILED for event in events)
        if rejected or (self.connected and (closed or silent)):
            # A new socket: nothing of the old connection can arrive late, and ZeroMQ itself
            # never tries again after a failed handshake.
            self.receive(now)
            self._link.close()
            self._link = self._dial()
            self._failed_handshakes += rejected
            if self.connected:
                self.connected = False
                self._on_disconnect(not closed)

    def _deliver(self, frame: bytes) -> None:
        try:
            message = self._decoder.decode(frame)
        except wire.Malformed as error:
            self._unreadable = str(error)
            return
        if not isinstance(message, Greeting):
            self._on_message(message)
            return
        if self.connected:
            self._on_disconnect(False)
        self.connected, self.heartbeat_timeout_s = True, message.heartbeat_timeout_s
        self._failed_handshakes, self._unreadable = 0, None
        self._on_connect()

    def close(self, linger_ms: int = 0) -> None:
        self.connected = False
        self._link.close(linger_ms)


def wait_readable(descriptors: list[int], timeout_s: float) -> None:
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    poller.poll(max(timeout_s, 0) * 1000)


def await_greeting(dealer: Dealer, timeout_s: float, server: str, advice: str) -> None:
    """Block until connected, before any driver polls `dealer`."""
    deadline = time.monotonic() + timeout_s
    while True:
        dealer.poll(time.monotonic())
        if dealer.connected:
            return
        if dealer.refusal is not None:
            raise Refused(f"cannot talk to {server} at {dealer.address}: {dealer.refusal}")
        if time.monotonic() >= deadline:
            raise TimeoutError(
                f"no answer from {server} at {dealer.address} in {timeout_s:g} s; {advice}"
            )
        wait_readable(dealer.descriptors, min(0.05, deadline - time.monotonic()))
