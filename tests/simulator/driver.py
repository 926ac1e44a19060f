"""One rank's real state machines, behind a model of the links that drive them."""

from ftrt.coord.machines.rank import Rank
from ftrt.coord.machines.replica import LIGHTHOUSE, RETURN_S, Replica
from ftrt.coord.messages import (
    Heartbeat,
    Join,
    Probe,
    Probed,
    Profile,
    Refusal,
    Remark,
)
from tests.simulator.network import HEARTBEAT_TIMEOUT_S

TIMEOUT_S = 4.0
"""Of a collective, and of a transfer that makes no progress."""


class Driver:
    def __init__(self, world, replica, index):
        self.world, self.replica, self.index = world, replica, index
        shape = world.shape
        self.rank = Rank(Join(index, shape.ranks, replica.key, f"k{index}"), shape.init_sync)
        self.dead = self.frozen = self.cut = False
        self.gil_held_until = None
        """It is frozen until then, but its connections live."""
        self._probes = []
        self.connection = None
        self._progress = 0
        self._leader_dead_at = None
        self.server, self._followers = None, {}
        if index == 0:
            store = f"host{replica.slot}:1"
            profile = Profile(replica.key, replica.name, replica.job, "", store, 0, TIMEOUT_S)
            self.server = Replica(profile, shape.ranks)
            self.rank.connected()
            self.pump()

    def __repr__(self):
        return f"{self.replica.key}/{self.index}"

    def connected(self, connection):
        self.connection = connection
        if self.server is not None:
            self._route(self.server.lighthouse_connected())
        else:
            self._leader_dead_at = None
            self.rank.outbox.clear()
            self.rank.connected()
            self.pump()

    def from_server(self, connection, message):
        if isinstance(message, Probe):
            self._probes.append((message, self.world.now + HEARTBEAT_TIMEOUT_S))
            self._answer_probes()
        elif self.server is not None:
            self._route(self.server.from_lighthouse(message))
        else:
            self.rank.receive(message)
        self.pump()

    def _answer_probes(self):
        probes, self._probes = self._probes, []
        for probe, due_at in probes:
            targets = [self.world.replicas[int(address[4:-2])] for address in probe.addresses]
            cut = [n for n, to in enumerate(targets) if to.is_silent or self.replica.is_silent]
            if cut and self.world.now < due_at:
                self._probes.append((probe, due_at))
            elif self.connection is not None:
                self.world.counts["probes that found a cut"] += bool(cut)
                self.connection.up.send(Probed(probe.serial, tuple(cut)))

    def release_gil(self):
        self.frozen, self.gil_held_until = False, None
        self.rank.outbox.append(Remark("stall", "a call held the GIL"))

    def server_lost(self, connection, silent):
        self.connection = None
        if self.server is not None:
            self._route(self.server.lighthouse_lost())
            return
        self._leader_dead_at = None if silent else self.world.now + RETURN_S
        self.replica.link_closed |= not silent
        if self.rank.ended is None:
            self.rank.disconnected()
        else:
            self.rank.released = True

    def from_client(self, connection, message):
        index = connection.client.index
        current = self._followers.get(index)
        if isinstance(message, Join) and current is not connection:
            if refusal := self.server.refusal(message):
                connection.down.send(refusal)
                return
            if current is not None:
                self.client_lost(current, silent=False)
            self._followers[index] = connection
        if self._followers.get(index) is connection:
            self._route(self.server.from_rank(index, message))

    def client_lost(self, connection, silent):
        index = connection.client.index
        if self._followers.get(index) is connection:
            del self._followers[index]
            self.replica.link_closed |= not silent
            self._route(self.server.rank_lost(index, silent, self.world.now))

    def tick(self):
        now = self.world.now
        if self._probes:
            self._answer_probes()
        if self.server is not None:
            self.server.from_rank(0, Heartbeat(progress=self._progress))
            self._route(self.server.tick(now))
        elif self._leader_dead_at is not None and now >= self._leader_dead_at:
            self.rank.released = True
            self.rank.receive(Refusal("rank 0 of this replica died"))
        elif self._progress:
            self.rank.outbox.append(Heartbeat(progress=self._progress))
        self.pump()

    def pump(self):
        rank = self.rank
        while rank.outbox:
            messages, rank.outbox = rank.outbox, []
            for message in messages:
                if self.server is not None:
                    if self.world.trace is not None:
                        self.world.log(f"{self} -> itself: {message}")
                    self._route(self.server.from_rank(0, message))
                elif self.connection is not None:
                    self.connection.up.send(message)

    def _route(self, outgoing):
        for destination, message in outgoing:
            if destination == LIGHTHOUSE:
                self.connection.up.send(message)
            elif destination == 0:
                self.rank.receive(message)
            elif destination in self._followers:
                self._followers[destination].down.send(message)
