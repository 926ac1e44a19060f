"""A loop over a loader's shares: mends, steps that overlap a heal, quotas, and blame."""

from ftrt.coord.machines.dealing import batches_of
from ftrt.coord.messages import Claim, Compute, Fault, Train
from ftrt.train.core.machine import Effect, Event
from tests.simulator import loops
from tests.simulator.driver import TIMEOUT_S
from tests.simulator.training import Exit
from tests.simulator.truth import require

BATCHES, SHORT_STEP, MAX_MENDS = 7, 4, 5


class Process(loops.Process):
    def __init__(self, world, replica, index):
        super().__init__(world, replica, index)
        self._shares = world.shape.loop == "shares"
        self._overlaps = self._shares and not world.shape.heals_use_group
        self._held, self._flaw, self._suspect, self._convictions = [], None, False, 0
        """The batches in the kept gradient, and why that is not finite."""
        self.mended_turn = 0

    def _count(self):
        return SHORT_STEP if self.weights.step % 6 == 5 else BATCHES

    def _claim(self, held=None):
        if not self._shares:
            return None
        facts = self._count(), BATCHES, self.world.shape.ranks, self.replica.batch_s
        return Claim(*facts, self._overlaps, held, held is not None and self._suspect)

    # A donor that serves in the background.

    def _send(self, send):
        if self._overlaps:
            self._offer = send.roster.id
        else:
            yield from super()._send(send)

    def _answered(self, answer):
        if not isinstance(answer, Compute):
            self._offer = None

    # The runtime.

    def _perform(self, effect):
        if effect is not Effect.MEND:
            return (yield from super()._perform(effect))
        rank = self.rank
        rank.resign()
        self._vote(reduced=self._update is not None)
        yield from self._reply("verdict")
        require(not rank.finish_step(False), "4: a turn that is mended commits nothing")
        if rank.ended is not None:
            self._end()
        self._update = self._answer = None
        rank.ask(False, False, self._fingerprint(), self._claim(tuple(self._held)))
        if self.index == 0:
            self.replica.asked_with[rank.turn] = self.weights
        yield from self._join_for_share()
        self._offer = None
        return Event.BEGUN

    def _join_for_share(self):
        """The loader raises a round's timeout, so no rank goes on into a forward pass alone."""
        withdrawn = self._withdrawals
        yield from self._join()
        if self._withdrawals > withdrawn and self.world.shape.sharded:
            raise Exit("a timeout in a share's round")

    def _decide(self, stepped, all_skip):
        yield from super()._decide(stepped, all_skip)
        self._offer = None

    # The script.

    def _call_batches(self):
        rank, world = self.rank, self.world
        self._forward_on = self.weights
        yield from self._join_for_share()
        self._held, self._flaw, self._suspect = [], None, False
        self._reported = self._overflowed = False
        yield from self._feed(Event.FORWARD)
        yield from self._forward()
        self._compute(self._dealt())
        dealt = self._contributors()
        if self._strikes("error"):
            rank.fail(Fault("own", "out of memory"))
            self._reported = True
            self._advance(Event.REPORT)
            if world.rng.random() < 0.5:  # the script has left the inner loop
                return
        for mends_left in range(MAX_MENDS, -1, -1):
            flaws = yield from self._reduce_share()
            allotment = getattr(self._answer, "allotment", None)
            retrial = allotment is not None and allotment.retrial
            mends = flaws is None or (bool(flaws) and not retrial and len(rank.roster.keys) > 1)
            kept = bool(mends_left) and not self._reported
            suspect = mends and bool(self._flaw) and not retrial
            rank.review("mend" if mends else "nothing", kept, suspect)
            yield from self._reply("reviewed")
            if rank.reviewed.need != "mend":
                break
            self._suspect |= rank.reviewed.suspect
            yield from self._feed(Event.MEND)
            if not isinstance(self._answer, Train):
                return
            allotment = self._answer.allotment
            if self._suspect and allotment.place is not None and allotment.contributors < dealt:
                world.counts["suspects left alone"] += 1
                rank.fail(Fault("others", "the step could not be mended"))
                return
            yield from self._compute_more(allotment.batches)
        if rank.reviewed.need == "drop":
            rank.fail(Fault("others", "the step could not be mended"))
        else:
            self._judge(flaws, allotment)

    def _contributors(self):
        if allotment := getattr(self._answer, "allotment", None):
            return allotment.contributors
        return len(self.rank.roster.keys) if isinstance(self._answer, Train) else 0

    def _dealt(self):
        answer, roster = self._answer, self.rank.roster
        if not isinstance(answer, Train | Compute):
            return ()
        if answer.allotment is not None:
            self.world.counts["overlapped shares"] += isinstance(answer, Compute)
            self.world.counts["new shares in a mend"] += isinstance(answer, Train)
            self.world.counts["padding beside a heal"] += answer.allotment.place is None
            return answer.allotment.batches
        self.world.counts["shares by quota"] += bool(roster.quotas)
        place = roster.keys.index(self.replica.key)
        return batches_of(place, len(roster.keys), self._count(), roster.quotas)

    def _compute(self, batches):
        require(set(self._held).isdisjoint(batches), "13: no survivor runs a batch twice")
        self._held += batches
        if batches and self.passes == self.replica.sick_in_pass:
            self._flaw = "device"
        elif 2 in batches and self.world.shape.odd_steps and self.weights.step % 5 == 1:
            self._flaw = self._flaw or "sample"

    def _compute_more(self, batches):
        self.world.counts["mends"] += 1
        self.mended_turn, ranks = self.rank.turn, self.replica.ranks
        if batches and self.world.shape.sharded:
            yield lambda: all(o.mended_turn >= self.mended_turn or o.dead for o in ranks)
        self._compute(batches)

    def _reduce_share(self):
        """The flaws in the sum, or None if there is no sum."""
        answer, world = self._answer, self.world
        if not isinstance(answer, Train):
            return None
        counts = answer.allotment is None or answer.allotment.place is not None
        parts = world.gradients.setdefault((answer.quorum_id, answer.attempt, self.index), {})
        parts[self] = (list(self._held), self._flaw) if counts else ([], None)
        self._update = yield from self._reduce(answer)
        self._advance(Event.AVERAGED)
        if self._update is None:
            return None
        summed = sorted(batch for batches, _ in parts.values() for batch in batches)
        require(summed == list(range(self._count())), f"13: each batch counts once, not {summed}")
        return {flaw for _, flaw in parts.values() if flaw}

    def _judge(self, flaws, allotment):
        counts = self.world.counts
        counts["mended steps"] += allotment is not None
        if flaws:
            counts["bad batches"] += 1
            self._overflowed = True  # all skip alike
        elif allotment is not None and allotment.place is None:
            require(self._flaw == "device", "14: only a sick replica is blamed")
            counts["sick replicas"] += 1
            self._convictions += 1
            self.rank.sick = True

    def _call_retire(self):
        if self._convictions > 1:
            self.world.counts["retirements"] += 1
            self.replica.has_excuse = True
            self.rank.leave(None, done=False)
            yield from self._wait(lambda: self.rank.released, TIMEOUT_S)
            raise Exit("retired")
