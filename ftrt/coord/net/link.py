"""A rank's driver: its state machine, on rank 0 the manager server's too, and their sockets.

Whoever holds the link's lock drives them. The training thread sends its requests and, if the reply
is prompt, reads it too, so that a steady round wakes no other thread. A background thread does the
rest.
"""

import contextlib
import logging
import os
import select
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Literal

from ftrt import _net
from ftrt.coord.machines.members import Peer, first_few
from ftrt.coord.machines.rank import Rank
from ftrt.coord.machines.replica import LIGHTHOUSE, RETURN_S, Outgoing, Replica
from ftrt.coord.messages import (
    Ask,
    Die,
    Farewell,
    Finished,
    FromRank,
    Heartbeat,
    Join,
    Probe,
    Probed,
    Profile,
    Refusal,
    Remark,
    RemarkKind,
    ToRank,
    ToReplica,
    Waiting,
)
from ftrt.coord.net import probe
from ftrt.coord.net.dealer import Dealer, await_greeting, wait_readable
from ftrt.coord.net.pulse import Pulse
from ftrt.coord.net.router import Router

logger = logging.getLogger("ftrt")

LIGHTHOUSE_OPTION = "lighthouse_addr or FTRT_LIGHTHOUSE"
CLOSE_LINGER_MS = 200
PROMPT_S = 0.005
"""How long the training thread waits on the socket itself, with the lock held."""


class Link:
    """The part that every rank has. Use it as `with link:` around any use of `rank`."""

    def __init__(self, rank: Rank, dealer: Dealer, heartbeat_interval_s: float) -> None:
        self.rank = rank
        self.progress = 0
        """Raised by whichever thread moves a heal's bytes."""
        self.waits = 0.0, 0.0
        """The `blocked_s` and `waited_s` of the next heartbeat."""
        self.news: deque[tuple[RemarkKind | Literal["partition"], str]] = deque(maxlen=64)
        """For this rank's log and telemetry. The reader removes them."""
        self._dealer = dealer
        self._interval_s = heartbeat_interval_s
        self._changed = threading.Condition()
        self._closed = False
        self._wake = os.pipe()
        self._nudged = False
        self._poller = select.epoll()
        """What wakes the background thread."""
        self._poller.register(self._wake[0], select.EPOLLIN)
        self._dialed: list[int] = []
        self._muted = False
        """The training thread will read the next reply, so it need not wake the background one."""
        self._thread: threading.Thread | None = None

    @property
    def connected(self) -> bool:
        return self._dealer.connected

    @property
    def server(self) -> tuple[str, str]:
        """The random name and the address of the other end: in rank 0, of the lighthouse."""
        return self._dealer.server, self._dealer.place

    @property
    def may_close(self) -> bool:
        """False in rank 0 until the others have heard of the end: a close drops what is unread."""
        return True

    def start(self, watch: Callable[[], None]) -> None:
        """`watch` is called in the background, without the lock, on every tick and message."""
        self._thread = threading.Thread(
            target=self._run, args=(watch,), name="ftrt-link", daemon=True
        )
        self._thread.start()

    def __enter__(self) -> Rank:
        self._changed.acquire()
        return self.rank

    def __exit__(self, *_: object) -> None:
        try:
            if self.rank.outbox and not self._closed:
                # Other ranks depend on rank 0 to pass replies on while it computes.
                self._mute(self.rank.join.world_size == 1 and type(self.rank.outbox[-1]) is Ask)
                self._pump()
        finally:
            self._changed.release()

    def wait(self, ready: Callable[[], object], timeout_s: float) -> bool:
        """Block until `ready()`, which is called with the lock held."""
        with self._changed:
            until = time.monotonic() + min(timeout_s, PROMPT_S)
            while self._muted and not self._closed and (now := time.monotonic()) < until:
                wait_readable(self._dialed[:1], until - now)
                self._dealer.receive()
            self._mute(False)
            return bool(self._changed.wait_for(ready, timeout_s))

    def remark(self, kind: RemarkKind, text: str) -> None:
        """Tell the job's operators, here and at the lighthouse."""
        with self as rank:
            self.news.append((kind, text))
            rank.outbox.append(Remark(kind, text))

    def obstacle(self) -> Waiting | None:
        """What a request that has no reply is waiting for."""
        waiting = self.rank.waiting
        if waiting is not None and (refusal := self._dealer.refusal):
            return Waiting(f"{waiting.reason} ({refusal})", waiting.starved)
        return waiting

    def close(self) -> None:
        with self._changed:
            if self._closed:
                return
            self._closed = True
            self.rank.receive(Refusal("the manager has shut down"))
            self._changed.notify_all()
            self._nudge()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()
        self._close_sockets()
        self._poller.close()
        for descriptor in self._wake:
            os.close(descriptor)

    def _run(self, watch: Callable[[], None]) -> None:
        try:
            self._serve(watch)
        except Exception as error:  # or the training thread would wait for answers for ever
            logger.exception("the thread that talks to the other replicas failed")
            with self._changed:
                self._deliver(Refusal(f"its background thread failed: {error!r}"))

    def _serve(self, watch: Callable[[], None]) -> None:
        tick_at = time.monotonic()
        while True:
            with self._changed:
                if self._closed:
                    return
                if self._nudged:
                    self._nudged = not os.read(self._wake[0], 1)
                now = time.monotonic()
                soon = self._poll(now)
                if now - tick_at > self._dealer.heartbeat_timeout_s:
                    stood = f"rank {self.rank.join.rank} ran no Python for {now - tick_at:.1f} s"
                    self.remark("stall", f"{stood}: a call held the GIL, or it was suspended")
                if now >= tick_at:
                    tick_at = now + min(self._interval_s, self._dealer.heartbeat_timeout_s / 4)
                    self._tick(now)
                    self._pump()
                elif self.rank.outbox:
                    self._pump()
                self._watch_descriptors()
            watch()
            self._poller.poll(0.001 if soon else tick_at - now)

    def _watch_descriptors(self) -> None:
        """The dealer has a new list each time it dials."""
        if self._dialed is not self._dealer.descriptors:
            for descriptor in self._dialed:
                with contextlib.suppress(OSError):  # closed already
                    self._poller.unregister(descriptor)
            self._dialed, self._muted = self._dealer.descriptors, False
            for descriptor in self._dialed:
                self._poller.register(descriptor, select.EPOLLIN)

    def _mute(self, muted: bool) -> None:
        if muted != self._muted and self._dialed is self._dealer.descriptors and not self._closed:
            self._muted = muted
            self._poller.modify(self._dialed[0], 0 if muted else select.EPOLLIN)

    def _deliver(self, message: ToRank) -> None:
        if isinstance(message, Die):
            time.sleep(0.02)  # lets the notices to the other ranks out
            os.kill(os.getpid(), signal.SIGKILL)
        healthy = self.rank.fault is None
        self.rank.receive(message)
        self._mute(False)
        self._changed.notify_all()
        if healthy and self.rank.fault and threading.current_thread() is not self._thread:
            self._nudge()

    def _nudge(self) -> None:
        """Have the background thread look again now."""
        if not self._nudged:
            self._nudged = bool(os.write(self._wake[1], b"."))

    def _poll(self, now: float) -> bool:
        raise NotImplementedError

    def _tick(self, now: float) -> None:
        raise NotImplementedError

    def _pump(self) -> None:
        """Send the rank's messages, then read: a ZeroMQ send can swallow a wake-up."""
        raise NotImplementedError

    def _close_sockets(self) -> None:
        self._dealer.close(CLOSE_LINGER_MS)


class LeaderLink(Link):
    """Rank 0: it runs the manager server, and is the replica's only connection to the outside."""

    def __init__(
        self,
        rank: Rank,
        profile: Profile,
        lighthouse_address: str,
        heartbeat_interval_s: float,
        connect_timeout_s: float,
    ) -> None:
        dealer = Dealer(
            lighthouse_address,
            LIGHTHOUSE_OPTION,
            ToReplica,
            lambda: self._route(self._replica.lighthouse_connected()),
            self._from_lighthouse,
            lambda silent: self._route(self._replica.lighthouse_lost()),
        )
        super().__init__(rank, dealer, heartbeat_interval_s)
        self._replica = Replica(profile, rank.join.world_size, dealer.address)
        self._pulse = Pulse()
        self._router: Router | None = None
        self._peers: dict[int, Peer] = {}
        self._ranks: dict[Peer, int] = {}
        self._heard_at: dict[int, float] = {}
        self._informed: set[int] = set()
        self._unreachable: list[str] = []
        try:
            with self as own:
                own.connected()
            with self:
                advice = f"start it, or check {LIGHTHOUSE_OPTION}"
                await_greeting(dealer, connect_timeout_s, "the lighthouse", advice)
        except BaseException:
            self.close()
            raise

    @property
    def may_close(self) -> bool:
        all_joined = len(self._heard_at) == self.rank.join.world_size - 1
        return all_joined and self._informed.issuperset(self._peers)

    def serve_ranks(self, host: str, port: int) -> str:
        """Listen for the other ranks, and return the address."""
        self._router = Router(
            host,
            port,
            "port= or FTRT_MANAGER_PORT",
            FromRank | Farewell,
            self._dealer.heartbeat_timeout_s,
            self._from_peer,
            self._peer_lost,
        )
        for descriptor in self._router.descriptors:
            self._poller.register(descriptor, select.EPOLLIN)
        return _net.join_address(host, self._router.port)

    def _from_lighthouse(self, message: ToReplica) -> None:
        if not isinstance(message, Probe):
            self._route(self._replica.from_lighthouse(message))
            return
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting
            threading.Thread(target=self._probe, args=[message], daemon=True).start()

    def _probe(self, order: Probe) -> None:
        places = probe.unreachable(order.addresses, self._dealer.heartbeat_timeout_s)
        found = [order.addresses[place] for place in places]
        with self._changed:
            if found and found != self._unreachable:
                self.news.append(("partition", f"it cannot reach {first_few(found)}"))
            self._unreachable = found
            if not self._closed:
                self._dealer.send(Probed(order.serial, places))
                self._pump()

    def _route(self, outgoing: Outgoing) -> None:
        own: list[ToRank] = []
        for destination, message in outgoing:
            if destination == LIGHTHOUSE:
                self._dealer.send(message)
                self._pulse.spoke(time.monotonic())
            elif destination == 0:
                own.append(message)  # type: ignore[arg-type]
            elif self._router is not None and destination in self._peers:
                self._router.send(self._peers[destination], message)
        for message in own:  # last, since it may be the order to die
            self._deliver(message)

    def _from_peer(self, peer: Peer, message: FromRank | Farewell) -> None:
        assert self._router is not None
        if isinstance(message, Join) and peer not in self._ranks:
            if refusal := self._replica.refusal(message):
                self._router.send(peer, refusal)
                return
            if message.rank in self._peers:
                self._peer_lost(self._peers[message.rank])
            self._peers[message.rank], self._ranks[peer] = peer, message.rank
        if (rank := self._ranks.get(peer)) is not None:
            self._heard_at[rank] = time.monotonic()
            if isinstance(message, Farewell):
                self._informed.add(rank)
                self._changed.notify_all()
            else:
                self._route(self._replica.from_rank(rank, message))

    def _peer_lost(self, peer: Peer) -> None:
        if (rank := self._ranks.pop(peer, None)) is not None:
            del self._peers[rank]
            now = time.monotonic()
            silent = now - self._heard_at[rank] > self._dealer.heartbeat_timeout_s / 2
            self._route(self._replica.rank_lost(rank, silent, now))
            self._changed.notify_all()

    def _poll(self, now: float) -> bool:
        self._dealer.poll(now)
        soon = self._router is not None and self._router.poll(now)
        if self._router is not None:
            self._dealer.receive()
        return soon

    def _tick(self, now: float) -> None:
        self._route(self._replica.from_rank(0, Heartbeat(0, self.progress, *self.waits)))
        roster, timeout_s = self.rank.roster, self._dealer.heartbeat_timeout_s
        for outgoing in self._replica.tick(now):
            if not isinstance(beat := outgoing[1], Heartbeat) or self._pulse.is_due(
                beat, len(roster.keys) if roster else 0, timeout_s, now
            ):
                self._route([outgoing])

    def _pump(self) -> None:
        while self.rank.outbox:
            self._route(self._replica.from_rank(0, self.rank.outbox.pop(0)))
        self._dealer.receive()
        if self._router is not None and self._router.poll(time.monotonic()):
            self._nudge()

    def _close_sockets(self) -> None:
        super()._close_sockets()
        if self._router is not None:
            self._router.close(CLOSE_LINGER_MS)


class FollowerLink(Link):
    """Any other rank: it talks to rank 0."""

    def __init__(
        self, rank: Rank, address: str, heartbeat_interval_s: float, connect_timeout_s: float
    ) -> None:
        dealer = Dealer(
            address,
            "rank 0's address",
            ToRank,
            self._found,
            self._deliver,
            self._lost,
            pings_count=True,
        )
        super().__init__(rank, dealer, heartbeat_interval_s)
        self._dead_at: float | None = None
        try:
            with self:
                advice = "check that it is running, and hostname= or FTRT_HOST there"
                await_greeting(dealer, connect_timeout_s, "rank 0 of this replica", advice)
        except BaseException:
            self.close()
            raise

    def obstacle(self) -> Waiting | None:
        if not self._dealer.connected:
            return Waiting(f"rank 0 at {self._dealer.address}, which is unreachable", True)
        return super().obstacle()

    def _deliver(self, message: ToRank) -> None:
        super()._deliver(message)
        if isinstance(message, Refusal | Finished):
            self._dealer.send(Farewell())

    def _found(self) -> None:
        self._dead_at = None
        self.rank.outbox.clear()
        self.rank.connected()

    def _lost(self, silent: bool) -> None:
        self._dead_at = None if silent else time.monotonic() + RETURN_S
        if self.rank.ended is None:
            self.rank.disconnected()
        else:
            self.rank.released = True
        self._changed.notify_all()

    def _poll(self, now: float) -> bool:
        self._dealer.poll(now)
        return False

    def _tick(self, now: float) -> None:
        if self._dead_at is not None and now >= self._dead_at:
            self.rank.released = True
            self._deliver(Refusal("rank 0 of this replica died; restart the whole replica"))
        self.rank.outbox.append(Heartbeat(0, self.progress, *self.waits))

    def _pump(self) -> None:
        while self.rank.outbox:
            messages, self.rank.outbox = self.rank.outbox, []
            for message in messages:
                self._dealer.send(message)
            self._dealer.receive()
