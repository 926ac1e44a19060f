"""A client's socket, which reports connections, losses and whole messages.

It does not block, and is driven by `poll` in the same way as a `Router`.
"""

import contextlib
import math
import select
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

import zmq

from ftrt import _env, _net
from ftrt.coord import wire
from ftrt.coord.messages import Greeting, Message, Refusal
from ftrt.coord.net import traffic
from ftrt.coord.net.monitored import HANDSHAKE_FAILED, Monitored, curve_keys, make_room
from ftrt.errors import ConfigError, Refused, RuntimeTimeoutError

HANDSHAKE_TRIES = 3
HANDSHAKE_PAUSE_S = 0.2
LOOKUP_PAUSE_S = 2.0

_NOBLOCK = int(zmq.NOBLOCK)  # pyzmq's enums cost microseconds on every use


class _Name:
    """Where a server's name points. A restarted server may be on another machine."""

    def __init__(self, host: str, port: int, option: str) -> None:
        self._host, self._port, self._option = host, port, option
        self.endpoint = self._look_up()
        literal = self.endpoint == f"tcp://{_net.join_address(host, port)}"
        self._due_at = math.inf if literal else time.monotonic() + LOOKUP_PAUSE_S

    def refresh(self, now: float) -> None:
        """Look the name up in the background: a resolver can take longer than a heartbeat."""
        if now >= self._due_at:
            self._due_at = math.inf
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                threading.Thread(target=self._refresh, name="ftrt-lookup", daemon=True).start()

    def _refresh(self) -> None:
        with contextlib.suppress(ConfigError):  # a name may vanish while its server restarts
            self.endpoint = self._look_up()
        self._due_at = time.monotonic() + LOOKUP_PAUSE_S

    def _look_up(self) -> str:
        ip = _net.resolve(self._host, self._option)
        if _net.is_wildcard(ip):
            ip = _net.LOOPBACK if ip == "0.0.0.0" else "::1"
        return f"tcp://{_net.join_address(ip, self._port)}"


class Dealer:
    """It reconnects by itself, and each connection starts with a greeting."""

    def __init__(
        self,
        address: str,
        option: str,
        accepted: Any,
        on_connect: Callable[[], None],
        on_message: Callable[[Any], None],
        on_disconnect: Callable[[bool], None],
        pings_count: bool = False,
    ) -> None:
        """`on_disconnect` is told whether the server fell silent, as opposed to closing.

        With `pings_count`, a server is alive while ZeroMQ's thread is, which needs no GIL.
        """
        self._pings_count = pings_count
        host, port = _net.split_address(address, option)
        self._name = _Name(host, port, option)
        self.address = _net.join_address(host, port)
        self._decoder = wire.Decoder(accepted | Greeting | Refusal)
        self._secret = _env.text("FTRT_SECRET")
        self._on_connect, self._on_message = on_connect, on_message
        self._on_disconnect = on_disconnect
        self.connected = False
        self.server = ""
        """What the server called itself at the latest connection."""
        self.heartbeat_timeout_s = 5.0
        self._heard_at = 0.0
        self._failed_handshakes = 0
        self._unreadable: str | None = None
        self._redial_at: float | None = None
        make_room()
        self._link = self._dial()

    @property
    def descriptors(self) -> list[int]:
        """What to poll. The list changes when a connection is lost."""
        return self._link.descriptors

    @property
    def place(self) -> str:
        """The server's address, in a form that means the same on every machine."""
        ip, port = _net.split_address(self._endpoint.removeprefix("tcp://"), "the address")
        return _net.join_address(socket.gethostname() if _net.is_loopback(ip) else ip, port)

    @property
    def refusal(self) -> str | None:
        """Why the server cannot be talked to, once that is clear."""
        if self._failed_handshakes >= HANDSHAKE_TRIES:
            ours = "is not the one here" if self._secret else "is set there but not here"
            return f"the handshake failed: its FTRT_SECRET {ours}, or it is not an ftrt server"
        return self._unreadable

    def _dial(self) -> Monitored:
        link = Monitored(zmq.DEALER, wire.MAX_REPLY_BYTES)
        dealer = link.socket
        dealer.immediate = True  # or requests would queue up for a restarted server
        dealer.probe_router = True
        dealer.reconnect_ivl = 40
        dealer.connect_timeout = 1000  # or the kernel's back-off outlasts a partition
        dealer.handshake_ivl = 10_000
        if self._secret is not None:
            dealer.curve_serverkey = curve_keys(self._secret)[0]
            dealer.curve_publickey, dealer.curve_secretkey = zmq.curve_keypair()
        self._endpoint = self._name.endpoint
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

    def receive(self) -> None:
        """The part of `poll` that is needed after a send."""
        while self._link.readable():
            frame = self._link.socket.recv()
            self._heard_at = time.monotonic()  # `now` is old if another thread has held the GIL
            if frame:
                self._deliver(frame)

    def poll(self, now: float) -> None:
        self.receive()
        events = {event for event, _ in self._link.events()}
        closed = zmq.EVENT_DISCONNECTED in events
        if any(event & HANDSHAKE_FAILED for event in events):
            self._failed_handshakes += 1
            if self._redial_at is None:
                hopeless = self._failed_handshakes >= HANDSHAKE_TRIES
                self._redial_at = now + HANDSHAKE_PAUSE_S * hopeless
        rejected = self._redial_at is not None and now >= self._redial_at
        if self.connected:
            stale = closed or self._is_silent(now)
        else:
            self._name.refresh(now)
            stale = self._name.endpoint != self._endpoint
        if rejected or stale:
            # A new socket: nothing of the old connection can arrive late, and ZeroMQ itself
            # never tries again after a failed handshake.
            self.receive()
            # Made before the old one is closed, so that drivers see other descriptors.
            old, self._link, self._redial_at = self._link, self._dial(), None
            old.close()
            if self.connected:
                self.connected = False
                self._on_disconnect(not closed)

    def _is_silent(self, now: float) -> bool:
        if self._pings_count and now - self._heard_at > self.heartbeat_timeout_s:
            for descriptor in self._link.connections:
                with contextlib.suppress(OSError), traffic.borrowed(descriptor) as tcp:
                    self._heard_at = time.monotonic() - traffic.silence_s(tcp)
        return now - self._heard_at > self.heartbeat_timeout_s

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
        self.server = message.server
        self._failed_handshakes, self._unreadable, self._redial_at = 0, None, None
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
            raise RuntimeTimeoutError(
                f"no answer from {server} at {dealer.address} in {timeout_s:g} s; {advice}"
            )
        wait_readable(dealer.descriptors, min(0.05, deadline - time.monotonic()))
