"""The lighthouse's driver: its state machine on a ROUTER socket, in a thread with uvloop."""

import asyncio
import logging
import secrets
import socket
import threading
import time

import uvloop

from ftrt import _env, _net
from ftrt.coord.job import Settings
from ftrt.coord.lighthouse import Lighthouse, Outgoing
from ftrt.coord.members import Peer
from ftrt.coord.messages import FromReplica, GetStatus, Kill, Message, Refusal
from ftrt.coord.sockets import Router
from ftrt.coord.status import Killed, Observer, StatusReply
from ftrt.errors import ConfigError

logger = logging.getLogger("ftrt.lighthouse")

JOIN_TIMEOUT_MS = 60_000
QUORUM_TICK_MS = 100
HEARTBEAT_TIMEOUT_MS = 5000

_Request = FromReplica | GetStatus | Kill


def _seconds(name: str, milliseconds: int | None, default: int, lowest: int = 1) -> float:
    if milliseconds is not None and not milliseconds >= lowest:
        raise ConfigError(f"{name} must be at least {lowest}, not {milliseconds}")
    return (default if milliseconds is None else milliseconds) / 1000


class LighthouseServer:
    """Decides each round which replicas train together. It runs in a thread until `shutdown`."""

    def __init__(
        self,
        bind: str,
        min_replicas: int,
        join_timeout_ms: int | None = None,
        quorum_tick_ms: int | None = None,
        heartbeat_timeout_ms: int | None = None,
    ) -> None:
        if min_replicas < 1:
            raise ConfigError(f"min_replicas must be at least 1, not {min_replicas}")
        host, port = _net.split_address(bind, "bind")
        heartbeat_s = _seconds("heartbeat_timeout_ms", heartbeat_timeout_ms, HEARTBEAT_TIMEOUT_MS)
        settings = Settings(
            min_replicas,
            _seconds("join_timeout_ms", join_timeout_ms, JOIN_TIMEOUT_MS, lowest=0),
            heartbeat_s,
        )
        self._tick_s = min(
            _seconds("quorum_tick_ms", quorum_tick_ms, QUORUM_TICK_MS), heartbeat_s / 5
        )
        self._machine = Lighthouse(settings, secrets.token_hex(12), time.monotonic())
        if port == 0:  # no running job can know this address
            self._machine.job.settled_at = 0.0
        self._observer = Observer(self._machine)
        self._router = Router(
            host, port, "--bind", _Request, heartbeat_s, self._on_message, self._on_disconnect
        )
        self._host = _reachable_host(self._router.ip) if _net.is_wildcard(self._router.ip) else host
        self._repoll: asyncio.Handle | None = None
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="ftrt-lighthouse", daemon=True)
        self._stopping = threading.Lock()
        self._thread.start()

    def address(self) -> str:
        return f"tcp://{_net.join_address(self._host, self._router.port)}"

    def shutdown(self) -> None:
        if self._stopping.acquire(blocking=False):
            self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _run(self) -> None:
        for descriptor in self._router.descriptors:
            self._loop.add_reader(descriptor, self._poll)
        self._loop.call_soon(self._tick)
        self._loop.run_forever()
        for descriptor in self._router.descriptors:
            self._loop.remove_reader(descriptor)
        self._loop.close()
        self._report()
        self._router.close()

    def _poll(self) -> None:
        if self._repoll is not None:
            self._repoll.cancel()
        again = self._router.poll(time.monotonic())
        self._repoll = self._loop.call_later(0.001, self._poll) if again else None

    def _tick(self) -> None:
        self._loop.call_later(self._tick_s, self._tick)
        self._send(self._machine.tick(time.monotonic()))
        self._poll()
        self._report()

    def _report(self) -> None:
        events = list(self._machine.job.events)
        self._machine.job.events.clear()
        for event in events:
            level = logging.WARNING if event.warning else logging.INFO
            logger.log(level, "%s", event.text if event.text.isprintable() else repr(event.text))
        self._observer.observe(events, time.monotonic())

    def _send(self, outgoing: Outgoing) -> None:
        for peer, message in outgoing:
            self._router.send(peer, message)

    def _on_disconnect(self, peer: Peer) -> None:
        self._send(self._machine.disconnected(peer, time.monotonic()))

    def _on_message(self, peer: Peer, message: _Request) -> None:
        if isinstance(message, GetStatus):
            self._report()
            self._router.send(peer, StatusReply(self._observer.status(time.monotonic())))
        elif isinstance(message, Kill):
            self._router.send(peer, self._kill(peer, message.replica_id))
        else:
            self._send(self._machine.receive(peer, message, time.monotonic()))

    def _kill(self, peer: Peer, replica_id: str) -> Message:
        if not self._router.has_secret and not self._router.is_local(peer):
            return Refusal("without FTRT_SECRET, replicas can be killed only from loopback")
        member = self._observer.replica_ids().get(replica_id)
        if member is None or member.peer is None:
            return Refusal(f"no replica named {replica_id[:200]!r} is connected")
        self._send(self._machine.kill(member.key))
        return Killed()


def _reachable_host(wildcard: str) -> str:
    """What to tell others when listening on every interface."""
    if named := _env.text("FTRT_HOST"):
        return named
    try:
        ip = _net.resolve(socket.gethostname(), "")
        if not _net.is_loopback(ip) and (wildcard == "::" or ":" not in ip):
            return ip
    except ConfigError:
        pass
    try:
        # An address reserved for documentation: it only picks the default route's interface.
        return _net.route_to("192.0.2.1", "")
    except ConfigError:
        return _net.LOOPBACK
