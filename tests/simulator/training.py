"""A replica's processes, each running a model of what the Manager does in an attempt.

The training thread is a generator. It yields the condition that it waits for, or None.
"""

import math

from ftrt.coord.messages import (
    Export,
    Fault,
    Finished,
    Receive,
    Send,
    SitOut,
    Train,
)
from tests.simulator.driver import TIMEOUT_S, Driver
from tests.simulator.network import TICK_S
from tests.simulator.truth import GARBAGE, Weights, require

QUORUM_TIMEOUT_S = 8.0


class Exit(Exception):
    pass


class Replica:
    def __init__(self, world, slot, key, job, process_type):
        self.world, self.slot, self.key, self.job = world, slot, key, job
        self.name = f"r{slot}"
        self.start = Weights(key) if world.shape.init_sync else world.common_start
        self.asked_with = {}
        """Turn -> rank 0's weights when it asked."""
        self.votes = {}
        self.heard_turn, self.heard_invalid = 0, False
        self.link_closed = False
        """A connection between its ranks closed, which is death unless it is soon back."""
        self.lost_state = False
        self.has_excuse = False
        self.finished = False
        self.shrink_only = False
        self.stop_at = math.inf
        self.batch_s, self.sick_in_pass = 0.1, None
        self.unreachable = False
        """Cut off from the other replicas."""
        self.answers_probes = False
        """Only the network of its collectives and heals is cut."""
        self.ranks = [process_type(world, self, index) for index in range(world.shape.ranks)]

    @property
    def is_silent(self):
        return self.unreachable and not self.answers_probes

    @property
    def alive(self):
        return not any(process.dead for process in self.ranks)


class Collectives:
    """One rank's process group in one quorum, shared by all its members."""

    def __init__(self, size):
        self.size, self.broken, self.entries = size, False, {}


class Process(Driver):
    def __init__(self, world, replica, index):
        super().__init__(world, replica, index)
        self.weights, self.damage = replica.start, 0
        """`damage` is silent corruption: only an audit's fingerprint sees it."""
        self.stuck_until = 0.0
        self.mishap, self.chronic = None, False
        self.commits = self.passes = self.attempts = 0
        self.blocked, self._withdrawals = True, 0
        self._answer = self._update = self._forward_on = None
        self._collectives, self._sequence = None, 0
        self._offer, self._fetched = None, set()
        self.until, self.deadline = None, math.inf
        """The training thread can move once the condition holds, or at the deadline."""
        self._thread = self._train()

    def pump(self):
        if self.rank.outbox:
            super().pump()
        if self.rank.fault is not None and isinstance(self.rank.answer, Train):
            self._abort_collectives()

    def _abort_collectives(self):
        if self._collectives is not None:
            self._collectives.broken, self._collectives = True, None

    def die(self, silently=False):
        """`silently`: its machine is gone, so nothing closes its connections."""
        self.dead = self.replica.lost_state = self.replica.has_excuse = True
        self._offer = None
        if not silently:
            self._abort_collectives()
        self.world.bury(self, silently)

    def move(self):
        try:
            self.until = next(self._thread)
        except Exit as reason:
            self.world.log(f"{self} exits: {reason}")
            self.pump()
            self.die()
        else:
            self.pump()

    # The training thread.

    def _strikes(self, mishap):
        if self.mishap != mishap:
            return False
        self.mishap = mishap if self.chronic else None
        self.world.log(f"{self}: {mishap}")
        return True

    def _wait(self, until, timeout_s):
        self.deadline = self.world.now + timeout_s
        yield until
        self.deadline = math.inf

    def _reply(self, field):
        """Wait for the rank's answer or verdict."""
        rank, starved_s = self.rank, 0.0

        def answered():
            return rank.answer or rank.ended

        def decided():
            return rank.verdict or rank.ended

        def reviewed():
            return rank.reviewed or rank.ended

        replied = answered if field == "answer" else decided if field == "verdict" else reviewed
        while not replied():
            if self._strikes("impatience"):
                self.world.counts["withdrawals"] += 1
                self._withdrawals += 1
                rank.withdraw()
                return
            yield from self._wait(replied, TICK_S)
            cut_off = self.index and self.connection is None
            starved = cut_off or (rank.waiting and rank.waiting.starved)
            starved_s = starved_s + TICK_S if starved else 0.0
            if starved_s > QUORUM_TIMEOUT_S and getattr(rank, field) is None:
                self.world.counts["quorum timeouts"] += 1
                self._withdrawals += 1
                rank.withdraw()
                states = {process.weights for process in self.replica.ranks}
                if len(states) > 1 or GARBAGE in states:  # otherwise the user tries again
                    raise Exit("a quorum timeout, with no state to go on with")
        if getattr(rank, field) is None:
            self._end()

    def _end(self):
        ended = self.rank.ended
        if isinstance(ended, Finished):
            self.replica.finished = True
        else:
            self.world.truth.ends(self, ended)
            self.world.counts["ended replicas"] += self.index == 0
        self.rank.leave(str(ended))
        raise Exit(ended)

    def _train(self):
        rank = self.rank
        while self.weights.step < self.replica.stop_at:
            if rank.ended is not None:
                self._end()
            yield from self._step()
            yield
        self.world.counts["clean leaves"] += 1
        self.replica.finished = self.replica.has_excuse = True
        rank.leave(None)
        yield from self._wait(lambda: rank.released, TIMEOUT_S)
        raise Exit("done")

    def _fingerprint(self):
        every, step = self.world.shape.audit_every, self.weights.step
        return self.damage if every and step and step % every == 0 else None

    def _claim(self):
        return None

    def _answered(self, answer):
        """At a boundary."""

    def _ask(self, blocking):
        rank = self.rank
        rank.ask(blocking, self.replica.shrink_only, self._fingerprint(), self._claim())
        if self.index == 0:
            self.replica.asked_with[rank.turn] = self.weights

    def _begin(self, can_move):
        rank, world = self.rank, self.world
        wanted = can_move and (rank.must_block or world.shape.blocks)
        self.blocked = wanted and not self._strikes("no heal")
        self._update, self._answer = None, None
        self._ask(self.blocked)
        while self.blocked:
            yield from self._reply("answer")
            answer = rank.answer
            self._answered(answer)
            if rank.step_begins:
                break
            if world.shape.heals_use_group and isinstance(answer, Send | Receive):
                rank.group_replaced()
                self._abort_collectives()
            if isinstance(answer, Export):
                yield from self._export()
            elif isinstance(answer, Send):
                yield from self._send(answer)
            elif isinstance(answer, Receive):
                yield from self._receive(answer)
            else:
                yield
            if rank.ended is not None:
                self._end()
            self._ask(True)
        self.attempts += 1

    def _join(self):
        rank, world = self.rank, self.world
        if self._answer is not None:
            return
        yield from self._reply("answer")
        self._answer = answer = rank.answer
        stays = rank.step_begins or isinstance(answer, Train | SitOut)
        require(stays, "2: state was to move during a forward pass")
        if not isinstance(answer, Train):
            world.counts["sat out"] += isinstance(answer, SitOut)
            return
        world.truth.trains(self, answer, self._forward_on)
        if answer.roster is not None:
            self._abort_collectives()
            self._collectives, self._sequence = world.collectives(answer.roster, self.index), 0

    def _decide(self, stepped, all_skip):
        rank, world = self.rank, self.world
        yield from self._join()
        answer, update = self._answer, self._update
        self._vote(reduced=update is not None)
        yield from self._reply("verdict")
        if not rank.finish_step(stepped, all_skip):
            world.counts["dropped steps"] += 1
            return
        world.truth.commits(self, rank.turn)
        origin = world.origin_of(answer.quorum_id)
        before = self.weights
        self.weights = before.after((update or "local") if stepped else "skipped", origin)
        if not stepped and self._forward_on is before:  # the same numbers, under another name
            self._forward_on = self.weights
        self.commits += 1
        world.committed(self, answer)
        if self._strikes("logged loss"):
            yield
            rank.fail(Fault("collective", "a collective after the vote failed"))

    def _forward(self):
        self.passes += 1
        self._forward_on = self.weights
        ranks = self.replica.ranks
        if self.world.shape.sharded and len(ranks) > 1:
            yield lambda: all(other.passes >= self.passes or other.dead for other in ranks)

    def _vote(self, reduced=True):
        self.rank.vote(reduced)
        if self.rank.fault is None:
            self.replica.votes.setdefault(self.rank.turn, set()).add(self.index)

    def _reduce(self, train):
        """Returns the update, if a reduction gave one."""
        rank, world = self.rank, self.world
        if rank.fault is not None or not world.reduces(self.weights.step):
            return None
        group, began, replica = self._collectives, world.now, self.replica
        if group is None:
            rank.fail(Fault("collective", "the process group was aborted"))
            return None
        self._sequence += 1
        entries = group.entries.setdefault(self._sequence, {})

        def failed():
            return rank.fault or rank.ended or (group.broken and world.shape.peers_notice)

        if replica.unreachable and group.size > 1:
            yield from self._wait(lambda: not replica.unreachable or failed(), TIMEOUT_S)
        if not replica.unreachable or group.size == 1:
            entries[self] = self.weights
            if len(entries) == group.size:
                world.truth.reduced(train.quorum_id, entries)
            left_s = began + TIMEOUT_S - world.now
            yield from self._wait(lambda: len(entries) == group.size or failed(), left_s)
        if len(entries) == group.size and not self._strikes("collective"):
            return ",".join(sorted(process.replica.key for process in entries)) + (
                f"@{train.quorum_id}.{self._sequence}"
            )
        timed_out = len(entries) < group.size and not failed()
        world.counts["collective timeouts"] += timed_out
        rank.fail(Fault("timeout" if timed_out else "collective", "allreduce"), world.now - began)
        return None

    def _export(self):
        yield
        if self._strikes("export"):
            self.rank.fail(Fault("export", "a save hook raised"))
        else:
            self.rank.exported(repr(self))

    def _send(self, send):
        rank, joiners = self.rank, len(send.roster.keys) - 1
        self._offer, self._fetched = send.roster.id, set()

        def over():
            return len(self._fetched) == joiners or rank.fault or rank.ended

        progress = None
        while not over() and progress != self._progress:
            progress = self._progress
            yield from self._wait(over, TIMEOUT_S)
        if not over():
            rank.fail(Fault("transfer", "no joiner came"))
        self._offer = None

    def _receive(self, receive):
        rank, world = self.rank, self.world
        donor = world.by_key[receive.roster.keys[0]].ranks[self.index]
        require(receive.metadata[self.index] == repr(donor), "2: each rank has its donor's address")

        def flowing():
            apart = self.replica.unreachable or donor.replica.unreachable
            return donor._offer == receive.roster.id and not (apart or donor.frozen)

        received, slow = None, self._strikes("slow transfer")
        chunks = 6 if slow else 2
        for chunk in range(chunks):
            yield from self._wait(lambda: flowing() or donor.dead or rank.fault, TIMEOUT_S)
            if rank.fault or not flowing() or (chunk and self._strikes("transfer")):
                rank.fail(Fault("transfer", "the stream broke off"))
                world.counts["broken heals"] += 1
                break
            if receive.in_place:
                rank.overwriting()
                self.weights, self.replica.lost_state = GARBAGE, True
            self._progress += 1
            donor._progress += 1
            if slow:
                self.stuck_until = world.now + 1.0
        else:
            received = donor.weights, donor.damage
            donor._fetched.add(self)
        self._vote()
        yield from self._reply("verdict")
        if rank.verdict.fault is None:
            world.truth.commits(self, rank.turn)
            rank.overwriting()
            if self._strikes("load"):
                self.weights, self.replica.lost_state = GARBAGE, True
                rank.fail(Fault("transfer", "a load hook raised"))
                return
            self.weights, self.damage = received
            rank.healed()
            world.healed(self, receive)
