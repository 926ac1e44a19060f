"""A job: replicas, a lighthouse, the network between them, and a clock."""

import random
from collections import Counter
from dataclasses import dataclass

from ftrt.coord.machines.job import LighthouseSettings
from ftrt.coord.machines.lighthouse import Lighthouse
from ftrt.coord.messages import Report
from tests.simulator.draining import Replica
from tests.simulator.network import HEARTBEAT_TIMEOUT_S, TICK_S, Connection
from tests.simulator.training import Collectives
from tests.simulator.truth import BrokenPromise, Truth, Weights, Witness, require

JOIN_TIMEOUT_S = 3.0
RECOVERY_S = 40.0
"""How long the job may take to train again once the faults have stopped."""


@dataclass(frozen=True)
class Shape:
    replicas: int = 3
    ranks: int = 1
    min_replicas: int = 1
    sync: bool = False
    init_sync: bool = True
    audit_every: int = 0
    peers_notice: bool = True
    """A member's abort fails the others' collective, as in Gloo. In NCCL they wait on."""
    sharded: bool = False
    """A forward pass holds collectives between the ranks of a replica."""
    heals_use_group: bool = False
    odd_steps: bool = False
    """Some steps overflow everywhere, and some have no reduction."""
    loop: str = "bare"
    """One of `loops.LOOPS`."""
    interlude_every: int = 0
    interlude_s: float = 0.0
    """How long a replica works on each run of parts."""

    @property
    def blocks(self):
        """Whether every round does."""
        return self.sync or self.loop == "shares"


class LighthouseProcess:
    def __init__(self, world, number):
        self.world, self.number = world, number
        self.dead = self.frozen = False
        self.gil_held_until = None
        settings = LighthouseSettings(world.shape.min_replicas, JOIN_TIMEOUT_S, HEARTBEAT_TIMEOUT_S)
        self.machine = Lighthouse(settings, f"L{number}", world.now)
        self.witness = Witness(world, number)
        self.connections = {}

    def __repr__(self):
        return f"L{self.number}"

    def from_client(self, connection, message):
        self.connections[connection.peer] = connection
        self.witness.heard(connection, message)
        self._send(self.machine.receive(connection.peer, message, self.world.now))

    def client_lost(self, connection, silent):
        self.witness.heard(connection, None)
        self._send(self.machine.disconnected(connection.peer, self.world.now))

    def tick(self):
        self._send(self.machine.tick(self.world.now))

    def order(self, key, order):
        self._send(self.machine.order(key, order))

    def _send(self, outgoing):
        events, reports = self.machine.job.events, self.machine.job.reports
        while reports:
            self.world.counts[f"{reports.pop().of} reports"] += 1
        if outgoing or events:
            for event in events:
                self.world.events.append(event)
                self.world.counts[f"{event.kind} events"] += 1
                self.world.log(f"{self} records {event.kind}: {event.text}")
            outgoing = [(self.connections[peer], message) for peer, message in outgoing]
            self.witness.said(outgoing, events)
            events.clear()
            for connection, message in outgoing:
                connection.down.send(message)


class World:
    def __init__(self, shape, seed=0, trace=None):
        self.shape, self.rng, self.trace = shape, random.Random(seed), trace
        self.now = 0.0
        self.seconds_apart = 0.0
        """For how long some replica has been cut off in a way that no probe sees."""
        self.counts, self.events = Counter(), []
        self.truth = Truth(self)
        self.common_start = Weights("common")
        self.checkpoint = None
        self.drained_to = None
        """The last checkpoint that a draining replica wrote."""
        self.job = "job1"
        self.lighthouse = LighthouseProcess(self, 1)
        self.by_key, self.processes, self.connections, self.pipes = {}, [], [], []
        self.gradients = {}
        """What each rank put into a share's reduction, by quorum, attempt and rank."""
        self._groups, self._dialled = {}, 0
        self.moved = None
        """The pipe or process that moved last."""
        self.calm = False
        self.furthest_step, self._labels = 0, {}
        self.replicas = [None] * shape.replicas
        for slot in range(shape.replicas):
            self.start(slot)

    def log(self, text):
        if self.trace is not None:
            self.trace(f"{self.now:5.1f}  {text}")

    # Starting and stopping.

    def start(self, slot, resume=False, job=None):
        """As a launcher does: what is left of the slot's last replica is killed first."""
        if self.replicas[slot] is not None:
            self.kill(self.replicas[slot])
        replica = Replica(self, slot, f"{'abcdefgh'[slot]}{len(self.by_key)}", job or self.job)
        self.replicas[slot] = self.by_key[replica.key] = replica
        self.processes += replica.ranks
        if resume and self.checkpoint is not None:
            weights, history = self.checkpoint
            self.counts["resumes"] += 1
            for process in replica.ranks:
                process.weights = weights
                process.rank.load(weights.step, history)
        self.dial()
        return replica

    def kill(self, replica):
        for process in replica.ranks:
            if not process.dead:
                process.die()

    def bury(self, process, silently=False):
        if process in self.processes:
            self.processes.remove(process)
        for connection in self.connections:
            for pipe in (connection.up, connection.down):
                if pipe.reader is process and pipe.open:
                    if silently:
                        connection.sever(self.rng, noticed=())
                    pipe.close()

    def kill_lighthouse(self, silently=False):
        self.lighthouse.dead = True
        self.bury(self.lighthouse, silently)

    def restart_lighthouse(self):
        self.kill_lighthouse()
        self.lighthouse = LighthouseProcess(self, self.lighthouse.number + 1)

    def dial(self):
        for process in self.processes:
            if process.connection is None and not (process.frozen or process.cut):
                server = process.replica.ranks[0] if process.index else self.lighthouse
                if not (server.dead or server.frozen):
                    self._dialled += 1
                    connection = Connection(b"%d" % self._dialled, process, server)
                    self.connections.append(connection)
                    self.pipes += connection.up, connection.down
                    process.connected(connection)

    # Time.

    def move(self):
        """Let one thing happen, if anything can."""
        now = self.now
        able = [pipe for pipe in self.pipes if pipe.queue and pipe.flows(now)]
        for process in self.processes:  # the hottest loop of all, so with no method call
            until = process.until
            due = until is None or until() or now >= process.deadline
            if due and not process.frozen and now >= process.stuck_until:
                able.append(process)
        if able:
            self.moved = able[int(self.rng.random() * len(able))]
            self.moved.move()
        return bool(able)

    def tick(self):
        self.now += TICK_S
        self.seconds_apart += TICK_S * any(
            r.unreachable and r.answers_probes for r in self.replicas
        )
        if not (self.lighthouse.dead or self.lighthouse.frozen):
            self.lighthouse.tick()
        for process in self.processes:
            if process.gil_held_until is not None and self.now >= process.gil_held_until:
                process.release_gil()
            if not process.frozen:
                process.tick()
        for connection in self.connections:
            connection.tick(self.rng)
        if not all(pipe.open for pipe in self.pipes):
            self.connections = [c for c in self.connections if c.up.open or c.down.open]
            self.pipes = [pipe for c in self.connections for pipe in (c.up, c.down)]
        self.dial()

    def work(self, moves, until=None):
        """Time passes when nothing else can happen, and now and then although something can.

        It stops early once a message of the type `until` has arrived somewhere.
        """
        for _ in range(moves):
            if self.rng.random() < 0.02 or not self.move():
                self.tick()
            elif until is not None and isinstance(getattr(self.moved, "last", None), until):
                return

    def run_until(self, done, within_s, promise):
        """With a prompt network. Returns the time that it took."""
        began = self.now
        while True:
            for _ in range(30 * len(self.processes)):
                if done():
                    return self.now - began
                if not self.move():
                    break
            if done():
                return self.now - began
            if self.now - began >= within_s:
                waiting = self.lighthouse.machine.rounds.waiting_for().reason
                raise BrokenPromise(f"{promise}; the lighthouse waits for {waiting}")
            self.tick()
            if self.calm:
                self._restart_the_dead()

    def train(self, steps, replicas=None, within_s=RECOVERY_S):
        """Until each of `replicas` has committed that many more."""
        goals = {p: p.commits + steps for r in replicas or self.replicas for p in r.ranks}
        return self.run_until(
            lambda: all(process.commits >= goal for process, goal in goals.items()),
            within_s,
            f"{steps} more steps in {within_s} s",
        )

    # When the faults stop.

    def mend(self):
        self.lighthouse.frozen = False
        if self.lighthouse.dead:
            self.restart_lighthouse()
        for process in self.processes:
            process.frozen = process.cut = process.replica.unreachable = False
            process.stuck_until, process.mishap, process.chronic = 0.0, None, False
            process.replica.shrink_only = False
        for pipe in self.pipes:
            pipe.held_until = 0.0

    def _restart_the_dead(self):
        if any(event.kind == "finished" for event in self.events):
            self.events.clear()
            self.job += "+"
        for replica in self.replicas:
            if not replica.alive or replica.job != self.job:
                self.start(replica.slot)

    def recover(self):
        """Stop all faults, and demand that everyone trains together again, at full speed."""
        self.log("the faults stop")
        self.mend()
        self.calm = True
        for replica in self.replicas:
            if not replica.finished:
                replica.stop_at = float("inf")
        self._restart_the_dead()
        self.steady, self._steady_steps = None, Counter()
        ranks = self.shape.replicas * self.shape.ranks
        needed = 2 + self.shape.audit_every

        def steady():
            steps = self._steady_steps
            return len(steps) == ranks and min(steps.values()) >= needed

        self.run_until(steady, RECOVERY_S, "training resumes once the faults stop")
        self.calm = False
        if self.shape.audit_every:
            damages = {tuple(p.damage for p in replica.ranks) for replica in self.replicas}
            require(len(damages) == 1, "the audit removes silent differences")

    def committed(self, process, train):
        self.counts["commits"] += 1
        self.furthest_step = max(self.furthest_step, process.weights.step)
        self.counts["offline steps"] += process.replica.ranks[0].connection is None
        self.counts["unchecked steps"] += train.unchecked
        if process.index == 0 and process.weights.step % 3 == 0:
            if self.shape.loop == "shares" and process.replica.key == process.rank.roster.keys[0]:
                step = process.weights.step
                process.rank.outbox.append(Report("checkpoint" if step % 2 else "step", step))
            self.checkpoint = process.weights, process.rank.version.history
        if not self.calm:
            return
        everyone = process.rank.roster.keys == tuple(replica.key for replica in self.replicas)
        if self.steady != train.quorum_id:
            self.steady, self._steady_steps = train.quorum_id, Counter()
        # Promises 3 and 9: a steady round overlaps, and carries no member list.
        if everyone and train.roster is None and process.blocked == self.shape.blocks:
            self._steady_steps[process] += not train.unchecked

    def healed(self, process, receive):
        self.counts["heals in place" if receive.in_place else "staged heals"] += 1
        self.log(f"{process} now holds {process.weights}")

    # What the training loop asks of its surroundings.

    def collectives(self, roster, index):
        return self._groups.setdefault((roster.id, index), Collectives(len(roster.keys)))

    def label(self, weights):
        """Stands for a fingerprint."""
        return self._labels.setdefault(weights, f"w{len(self._labels)}")

    def origin_of(self, quorum_id):
        return int(quorum_id[1:].partition("-")[0])

    def reduces(self, step):
        return not (self.shape.odd_steps and step % 5 == 3) or self.shape.loop == "shares"

    def overflows(self, train):
        return self.shape.odd_steps and train.attempt % 4 == 2
