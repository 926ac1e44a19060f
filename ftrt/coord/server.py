"""The lighthouse's driver: its state machines on a ROUTER socket, in a thread with uvloop."""

import asyncio
import logging
import secrets
import socket
import threading
import time
from collections.abc import Iterable
from typing import Any

import uvloop
import zmq

from ftrt import _env, _limits, _net
from ftrt.coord import wire
from ftrt.coord.custom.assembly import Assembly
from ftrt.coord.custom.messages import Members, ToAssembly
from ftrt.coord.machines.job import Event, LighthouseSettings
from ftrt.coord.machines.lighthouse import Lighthouse
from ftrt.coord.machines.members import Member, Peer
from ftrt.coord.messages import (
    MAX_REPLICAS,
    Die,
    Dismiss,
    Drain,
    FromReplica,
    GetStatus,
    GiveUp,
    Hello,
    Kill,
    Message,
    Refusal,
)
from ftrt.coord.monitor.observer import Observer
from ftrt.coord.monitor.orders import Replica, Verb, process_of
from ftrt.coord.net.monitored import allow_many_descriptors
from ftrt.coord.net.reach import Reach
from ftrt.coord.net.router import MANY_PEERS, Router
from ftrt.coord.status import PassedOn, StatusReply
from ftrt.errors import ConfigError

logger = logging.getLogger("ftrt.lighthouse")

JOIN_TIMEOUT_MS = 60_000
QUORUM_TICK_MS = 100
HEARTBEAT_TIMEOUT_MS = 5000
RULES: dict[str, _limits.Rule[Any]] = {
    "min_replicas": _limits.whole(1, MAX_REPLICAS),
    "join_timeout_ms": _limits.milliseconds(0),
    "quorum_tick_ms": _limits.milliseconds(1),
    "heartbeat_timeout_ms": _limits.milliseconds(1),
}
"""For the arguments, and for the flags of the same names."""
REST_PER_WORK = 50
"""After updating timelines or the status, wait this many times as long before the next update."""
STEADY_REST_PER_WORK = 500
ALWAYS_FRESH_REPLICAS = 32
PAUSE_PER_PEER_S = 8e-6
LONGEST_PAUSE_S = 0.016

_Request = FromReplica | ToAssembly | GetStatus | Kill | Dismiss | GiveUp


def _seconds(name: str, milliseconds: float | None, default: int) -> float:
    given = default if milliseconds is None else milliseconds
    return min(float(RULES[name].argument(name, given)) / 1000, _limits.LONGEST_POLL_S)


class LighthouseServer:
    """Decides each round which replicas train together. It runs in a thread until `shutdown`."""

    def __init__(
        self,
        bind: str,
        min_replicas: int,
        join_timeout_ms: float | None = None,
        quorum_tick_ms: float | None = None,
        heartbeat_timeout_ms: float | None = None,
    ) -> None:
        min_replicas = RULES["min_replicas"].argument("min_replicas", min_replicas)
        host, port = _net.split_address(bind, "bind")
        heartbeat_s = _seconds("heartbeat_timeout_ms", heartbeat_timeout_ms, HEARTBEAT_TIMEOUT_MS)
        settings = LighthouseSettings(
            min_replicas,
            _seconds("join_timeout_ms", join_timeout_ms, JOIN_TIMEOUT_MS),
            heartbeat_s,
        )
        self._tick_s = min(
            _seconds("quorum_tick_ms", quorum_tick_ms, QUORUM_TICK_MS), heartbeat_s / 5
        )
        incarnation, now = secrets.token_hex(12), time.monotonic()
        epoch_s = time.time() - now
        self._machine = Lighthouse(settings, incarnation, now)
        self._assembly = Assembly(settings, incarnation, now, epoch_s)
        if port == 0:  # no running job can know this address
            self._machine.job.settled_at = 0.0
        self._observer = Observer(self._machine, self._assembly, now, epoch_s)
        self._sampled_at = now
        self._sample_cost_s, self._eventful = 0.0, False
        self._statuses: dict[GetStatus, tuple[zmq.Frame, float]] = {}
        """Replies, and until when they will do."""
        self._members: tuple[Members, zmq.Frame] | None = None
        self._reach = Reach()
        allow_many_descriptors()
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
            self._loop.add_reader(descriptor, self._on_readable)
        self._loop.call_soon(self._tick)
        self._loop.run_forever()
        for descriptor in self._router.descriptors:
            self._loop.remove_reader(descriptor)
        self._loop.close()
        self._router.close()

    def _on_readable(self) -> None:
        # Waking for each of a crowd's requests costs more than the requests do. The pause is a
        # small part of the time that answering them all takes.
        if self._router.peers >= MANY_PEERS:
            time.sleep(min(self._router.peers * PAUSE_PER_PEER_S, LONGEST_PAUSE_S))
        self._poll()

    def _poll(self) -> None:
        if self._repoll is not None:
            self._repoll.cancel()
        again = self._router.poll(time.monotonic())
        self._repoll = self._loop.call_later(0.001, self._poll) if again else None
        if self._eventful:
            self._sample()

    def _tick(self) -> None:
        self._loop.call_later(self._tick_s, self._tick)
        now = time.monotonic()
        self._send(self._machine.tick(now))
        self._send(self._assembly.tick(now))
        self._notice(now)
        self._observer.notice_custom(now)
        self._poll()
        self._sample()

    def _notice(self, now: float) -> None:
        """After anything that a machine has handled."""
        while events := self._machine.job.events or self._assembly.events:
            self._record(events.popleft(), custom=events is self._assembly.events)
        self._observer.notice(now)

    def _record(self, event: Event, custom: bool = False) -> None:
        event, self._eventful = self._observer.record(event, custom), True
        level = logging.WARNING if event.warning else logging.INFO
        logger.log(level, "%s", event.text if event.text.isprintable() else repr(event.text))
        if event.kind in ("finished", "failed"):  # the launcher may exit on seeing it
            self._statuses.clear()

    def _sample(self, up_to_date: bool = False) -> None:
        rest_s = self._sample_cost_s * (REST_PER_WORK if self._eventful else STEADY_REST_PER_WORK)
        if (now := time.monotonic()) >= self._sampled_at + min(rest_s, 5.0) or up_to_date:
            worked = time.thread_time()
            self._observer.sample(now)
            self._sampled_at, self._sample_cost_s = now, time.thread_time() - worked
            self._eventful = False

    def _send(self, outgoing: Iterable[tuple[Peer, Message]]) -> None:
        for peer, message in outgoing:
            if type(message) is not Members:
                self._router.send(peer, message)
                continue
            if self._members is None or self._members[0] is not message:
                self._members = message, zmq.Frame(wire.encode(message))
            self._router.send_encoded(peer, self._members[1])

    def _on_disconnect(self, peer: Peer) -> None:
        now = time.monotonic()
        self._send(self._machine.disconnected(peer, now))
        self._send(self._assembly.disconnected(peer, now))
        self._notice(now)

    def _on_message(self, peer: Peer, message: _Request) -> None:
        now = time.monotonic()
        if isinstance(message, FromReplica):
            self._send(self._machine.receive(peer, message, now))
            self._notice(now)
            if type(message) is Hello:
                self._reach.hear(message.profile, self._router.is_local(peer))
                self._repeat_order(message.profile.key, now)
        elif isinstance(message, ToAssembly):
            self._send(self._assembly.receive(peer, message, now))
            if self._assembly.events:
                self._notice(now)
            self._observer.notice_custom(now)
        elif isinstance(message, GetStatus):
            self._router.send_encoded(peer, self._encoded_status(message, now))
        elif isinstance(message, Kill | Dismiss):
            self._router.send(peer, self._obey(peer, message, now))
        else:
            self._record(Event(now, "failed", message.cause, warning=True))
            self._router.send(peer, PassedOn())

    def _encoded_status(self, request: GetStatus, now: float) -> zmq.Frame:
        if request not in self._statuses or now >= self._statuses[request][1]:
            worked, fresh_s = time.thread_time(), 0.0
            self._sample(up_to_date=True)
            status = self._observer.status(time.monotonic(), request.curves)
            frame = zmq.Frame(wire.encode(StatusReply(status)))
            if len(status.replicas) + len(status.gone) > ALWAYS_FRESH_REPLICAS:
                fresh_s = min((time.thread_time() - worked) * REST_PER_WORK, 2.0)
            self._statuses[request] = frame, now + fresh_s
        return self._statuses[request][0]

    def _obey(self, peer: Peer, request: Kill | Dismiss, now: float) -> Message:
        """An order that names a process takes effect once, however often it is given."""
        verb: Verb = "kill" if isinstance(request, Kill) else "drain"
        name, orders = request.replica_id[:200], self._observer.orders
        if not self._router.has_secret and not self._router.is_local(peer):
            return Refusal(f"without FTRT_SECRET, replicas can be {verb}ed only from loopback")
        if (earlier := orders.find(request.process)) and earlier.verb in (verb, "kill"):
            return PassedOn(earlier.process, earlier.outcome == "ended")
        self._sample(up_to_date=True)
        replica = self._observer.tracks.find(request.replica_id, request.process)
        if replica is None and request.process:
            return Refusal(f"that process of {name!r} is no longer connected")
        if replica is None or (isinstance(replica, Member) and replica.peer is None):
            return Refusal(f"no replica named {name!r} is connected")
        if not isinstance(replica, Member) and verb == "drain":
            return Refusal(f"{name!r} has no Manager, so it cannot drain")
        if not (process := process_of(replica)):
            return Refusal(f"{name!r} is an id of a LighthouseClient, not a process")
        self._pass_on(verb, replica, now)
        text = f"{verb}ing {name} at an operator's request"
        self._record(Event(now, verb, text, replica.name, warning=True))
        return PassedOn(process)

    def _pass_on(self, verb: Verb, replica: Replica, now: float) -> None:
        self._observer.orders.add(verb, replica, now)
        if isinstance(replica, Member):
            order = Die() if verb == "kill" else Drain("operator")
            self._send(self._machine.order(replica.key, order))
        elif replica.managed_by is not None:
            self._router.send(replica.managed_by, Die())

    def _repeat_order(self, key: str, now: float) -> None:
        """A replica that was frozen or cut off may have missed it."""
        member = self._machine.job.members.get(key)
        if member is not None and (order := self._observer.orders.find(process_of(member))):
            self._pass_on(order.verb, member, now)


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
    return _net.outward_host() or _net.LOOPBACK
