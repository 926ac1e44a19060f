"""The manager server as a pure state machine: it speaks for the ranks of one replica."""

from collections.abc import Collection

from msgspec.structs import replace

from ftrt.coord.machines.draining import ReplicaDrain
from ftrt.coord.machines.interludes import to_repeat
from ftrt.coord.machines.turns import (
    WITHDRAWN,
    merge,
    merge_heartbeats,
    most_telling,
    roster_id_of,
    sum_up,
)
from ftrt.coord.messages import (
    Abort,
    Answer,
    Ask,
    CanLeave,
    Compute,
    Deal,
    Drain,
    Export,
    Fail,
    Fault,
    Finished,
    FromRank,
    FromReplica,
    Handover,
    Heartbeat,
    Hello,
    Interlude,
    Join,
    Leave,
    Outcome,
    Profile,
    Quit,
    Receive,
    Refusal,
    Released,
    Remark,
    Report,
    Resume,
    Review,
    Roster,
    Send,
    SitOut,
    ToRank,
    ToReplica,
    Train,
    Verdict,
    Vote,
    Waiting,
    Withdraw,
)
from ftrt.coord.version import Version

LIGHTHOUSE = -1
"""Stands for the lighthouse where a rank's number is expected."""
RETURN_S = 2.0
"""How long a rank has to reconnect, after a freeze say, before it counts as dead."""

Outgoing = list[tuple[int, FromReplica | ToRank]]


def _waits(ask: Ask) -> bool:
    """Whether the rank begins its next forward pass only once it has the answer."""
    return ask.can_move or (ask.claim is not None and not ask.mends)


def _is_ahead(asks: Collection[Ask]) -> bool:
    """Whether a rank waits to begin a step that is later than another rank's."""
    earliest = min(ask.passes for ask in asks)
    return any(ask.can_move and ask.passes > earliest for ask in asks)


class Replica:
    def __init__(self, profile: Profile, world_size: int, lighthouse_address: str = "") -> None:
        self._profile = profile
        self._world_size = world_size
        self._lighthouse_address = lighthouse_address
        self._outbox: Outgoing = []
        self._connected = False
        self._hellos = 0
        self._joins: dict[int, Join] = {}
        self._lost: dict[int, float | None] = {}
        """Ranks whose connection is gone, each with the time at which it counts as dead."""
        self._heartbeats: dict[int, Heartbeat] = {}
        self._ended: Refusal | Finished | None = None
        """What every later ask is answered with."""
        self._left = False
        self._released = False
        self._drain = ReplicaDrain(world_size, self._to_ranks)
        self._interlude: Interlude | Quit | None = None

        self._turn = 0
        self._asks: dict[int, Ask] = {}
        self._pending: Ask | None = None
        """The merged ask, while it has no answer."""
        self._held_up: Ask | None = None
        """The last merged ask whose ranks were told to wait."""
        self._answer: Answer | None = None
        self._reviews: dict[int, Review] = {}
        self._reviewed = Review(0, "drop")
        self._votes: dict[int, Vote] = {}
        self._fault: Fault | None = None
        self._last_aborted = ""
        self._verdict = Verdict(0, None)
        self._passes = 0
        """How many steps the furthest rank has begun."""
        self._passes_before = 0
        """The same, in earlier turns only."""

        self._roster: Roster | None = None
        self._attempt = 0
        self._voted_attempt = 0
        self._version: Version | None = None
        """The version that trained in `_attempt`."""
        self._intact = False

    def refusal(self, join: Join) -> Refusal | None:
        """Why a connection may not speak for the rank that it names."""
        rank, size = join.rank, self._world_size
        if join.replica_key != self._profile.key:
            return Refusal("that manager server belongs to another replica")
        if join.world_size != size or rank >= size:
            return Refusal(f"rank {rank} has world_size {join.world_size}, but rank 0 has {size}")
        earlier = self._joins.get(rank, join)
        if earlier.rank_key != join.rank_key:
            return Refusal(f"this replica already had a rank {rank}; restart the whole replica")
        if earlier.serial > join.serial:
            return Refusal(f"rank {rank} has a newer connection")
        return None

    def from_rank(self, rank: int, message: FromRank) -> Outgoing:
        match message:
            case Ask():
                self._ask(rank, message)
            case Vote():
                self._vote(rank, message)
            case Review():
                self._review(rank, message)
            case Heartbeat():
                self._heartbeats[rank] = message
            case Fail():
                self._fail(message.roster_id, message.fault)
            case Withdraw() if message.turn >= self._turn:
                self._open_turn(message.turn)
                self._void_turn(f"rank {rank} {WITHDRAWN}")
            case Join():
                self._join(rank, message)
            case Leave() if message.drain:
                self._depart(rank, message)
            case Leave():
                self._leave(rank, message)
            case Drain():
                self._drain.say(message)
            case Interlude() | Quit():
                self._interlude = message
                self._to_lighthouse(message)
            case Remark():
                self._to_lighthouse(message)
            case Report() if self._connected:  # also after it has left
                self._outbox.append((LIGHTHOUSE, message))
            case CanLeave():
                self._drain.offered(rank, message, self._passes)
        return self._flush()

    def rank_lost(self, rank: int, silent: bool, now: float) -> Outgoing:
        """A silent rank may only be frozen, so it has until the quorum timeout to come back."""
        if self._ended is None:
            cause = f"rank {rank} of this replica is gone"
            self._to_lighthouse(Leave(False, f"its rank {rank} is gone", serial=self._hellos))
            self._lost[rank] = None if silent else now + RETURN_S
            self._break_quorum(cause)
            self._void_turn(cause)
        return self._flush()

    def from_lighthouse(self, message: ToReplica) -> Outgoing:
        match message:
            case Train() | Compute() | SitOut() | Export() | Send() | Receive() | Resume():
                if self._pending is not None and self._pending.turn == message.turn:
                    self._answered(self._pending, message)
                elif isinstance(message, Train | Send | Receive) and not self._got(message):
                    roster_id = roster_id_of(message) or ""
                    self._fail(roster_id, Fault("others", "it had stopped waiting for the round"))
            case Abort():
                self._abort(message.roster_id, Fault.of("others", message.cause))
            case Refusal() | Finished():
                self._end(message)
            case Released():
                self._release()
            case Waiting():
                self._hold_up(message)
            case Deal() | Outcome():
                self._interlude = to_repeat(self._interlude, message)
                self._outbox.append((0, message))
            case Drain() | Handover():
                self._drain.say(message)
            case _:
                self._to_ranks(message)
        return self._flush()

    def lighthouse_connected(self) -> Outgoing:
        self._connected = True
        self._introduce()
        return self._flush()

    def lighthouse_lost(self) -> Outgoing:
        self._connected = False
        if self._pending is not None:
            self._forward(self._pending)
        if self._left:
            self._save_unless_answered()
        return self._flush()

    def tick(self, now: float) -> Outgoing:
        for rank, dead_at in self._lost.items():
            if dead_at is not None and now >= dead_at:
                self._end(Refusal(f"rank {rank} of this replica died; restart the whole replica"))
        self._to_lighthouse(merge_heartbeats(self._voted_attempt, self._heartbeats.values()))
        return self._flush()

    def _flush(self) -> Outgoing:
        if self._drain.said or self._drain.leaves:
            self._cut_short()
        outgoing, self._outbox = self._outbox, []
        return outgoing

    def _to_ranks(self, message: ToRank) -> None:
        self._outbox += [(rank, message) for rank in self._joins if rank not in self._lost]

    def _to_lighthouse(self, message: FromReplica) -> None:
        if self._connected and not self._lost and not self._left:
            self._outbox.append((LIGHTHOUSE, message))

    def _introduce(self) -> None:
        if self._ended is None:
            report = self._roster, self._attempt, self._version, self._intact
            self._hellos += 1
            self._to_lighthouse(Hello(self._profile, *report, self._hellos))
            if self._interlude is not None:
                self._to_lighthouse(self._interlude)
        if self._pending is not None and self._connected:
            self._to_ranks(Waiting("the lighthouse's answer", False))
            self._to_lighthouse(self._pending)

    def _join(self, rank: int, join: Join) -> None:
        self._joins[rank] = join
        if rank in self._lost:
            del self._lost[rank]
            self._introduce()
        self._outbox += [(rank, message) for message in self._drain.said]
        self._announce_end()

    def _hold_up(self, waiting: Waiting) -> None:
        if self._pending is not None:
            self._held_up = self._pending
            self._to_ranks(waiting)

    def _cut_short(self) -> None:
        """A replica that drains finishes its step, but waits for no heal and no slow round."""
        slow = self._pending is not None and self._pending is self._held_up
        healing = isinstance(self._answer, Receive) and self._awaits_verdict()
        undecided = self._asks and (self._answer is None or self._awaits_verdict())
        if (self._drain.is_agreed and (slow or healing)) or (self._drain.leaves and undecided):
            self._void_turn("this replica is draining")

    def _depart(self, rank: int, leave: Leave) -> None:
        self._drain.leaves[rank] = leave
        if not self._left and (merged := self._drain.merged()):
            self._cut_short()
            if not self._quit(merged):
                self._save_unless_answered()

    def _save_unless_answered(self) -> None:
        """Nobody can say whether another replica holds the state."""
        merged = self._drain.merged()
        if merged and not any(isinstance(said, Handover) for said in self._drain.said):
            self._drain.say(Handover(save=bool(merged.version and merged.version.step)))

    def _leave(self, rank: int, leave: Leave) -> None:
        if self._released:
            self._outbox.append((rank, Released()))
        if not self._left:
            if leave.clean and leave.idle and self._awaits_verdict():
                self._voted_attempt = self._attempt
                self._verdict = Verdict(self._turn, Fault("others", f"rank {rank} has shut down"))
            # Another rank has left to drain, so the training is not over, whatever this one says.
            self._quit(replace(leave, version=None) if self._drain.leaves else leave)
        elif self._drain.leaves and self._connected:
            self._outbox.append((LIGHTHOUSE, leave))
        how = "has shut down" if leave.clean else f"failed: {leave.cause}"
        self._end(Refusal(f"rank {rank} of this replica {how}"))

    def _quit(self, leave: Leave) -> bool:
        """Leave the job. Returns whether the lighthouse will answer."""
        known = self._connected and not self._lost and self._ended is None
        quorum_id = self._roster.id if self._roster else ""
        self._to_lighthouse(replace(leave, quorum_id=quorum_id, voted_attempt=self._voted_attempt))
        self._left, self._pending = True, None
        needed = self._intact and self._roster is not None and len(self._roster.keys) > 1
        if not leave.clean or not (known or needed):
            self._release()
        return known

    def _release(self) -> None:
        self._released = True
        self._to_ranks(Released())

    def _end(self, reason: Refusal | Finished) -> None:
        if self._ended is None:
            self._ended, self._pending = reason, None
            cause = reason.reason if isinstance(reason, Refusal) else "the job has finished"
            if self._awaits_verdict():
                self._void_turn(cause)
            self._announce_end()
        if self._left and isinstance(reason, Finished):
            self._release()

    def _announce_end(self) -> None:
        # Rank 0 exits on hearing it, and a rank that has yet to join would take that for a crash.
        too_early = isinstance(self._ended, Finished) and len(self._joins) < self._world_size
        if self._ended is not None and not too_early:
            self._to_ranks(self._ended)

    def _open_turn(self, turn: int) -> None:
        if turn > self._turn:
            if self._asks and (self._answer is None or self._awaits_verdict()):
                self._void_turn("the ranks of this replica are out of step")
            self._turn, self._answer, self._fault = turn, None, None
            self._asks, self._reviews, self._votes = {}, {}, {}
            self._passes_before = self._passes

    def _ask(self, rank: int, ask: Ask) -> None:
        if self._ended is not None or self._left:
            return
        self._open_turn(ask.turn)
        begun = ask.passes + (not (ask.can_move or ask.mends))
        self._passes = max(self._passes, begun)
        if ask.turn < self._turn:
            self._passes_before = max(self._passes_before, begun)
            late = SitOut(ask.turn, "the other ranks have moved on", self._passes_before)
            self._outbox.append((rank, late))
        elif self._fault and isinstance(self._answer, Train):
            # The other ranks run their shares of it, and need this one in their collectives.
            abort = Abort(self._answer.quorum_id, self._fault.cause)
            self._outbox += [(rank, self._answer), (rank, abort)]
        elif self._answer is not None:
            again = self._sit_out(ask.turn, self._fault.cause) if self._fault else self._answer
            self._outbox.append((rank, again))
        else:
            self._asks.setdefault(rank, ask)
            if self._lost:
                gone = f"rank {min(self._lost)} of this replica, which does not answer"
                self._outbox.append((rank, Waiting(gone, True)))
        if self._answer is None and self._pending is None:
            self._gather()

    def _gather(self) -> None:
        asks = self._asks
        if any(ask.passes < self._passes_before and _waits(ask) for ask in asks.values()):
            # That rank is in a sharded forward pass, whose collectives need the waiting ranks.
            self._void_turn("another rank of this replica has already begun a step")
        elif len(asks) > 1 and _is_ahead(asks.values()):
            self._void_turn("another rank of this replica has yet to finish a step")
        elif len(asks) > 1 and len({ask.mends for ask in asks.values()}) > 1:
            self._void_turn("only some ranks of this replica could mend the step")
        elif len(asks) == self._world_size and not self._lost:
            merged = merge([asks[index] for index in range(self._world_size)])
            self._intact = self._intact and merged.intact
            quorum_id = self._roster.id if self._roster else ""
            self._forward(
                replace(merged, intact=self._intact, quorum_id=quorum_id, attempt=self._attempt)
            )

    def _sit_out(self, turn: int, reason: str) -> SitOut:
        return SitOut(turn, reason, self._passes)

    def _forward(self, ask: Ask) -> None:
        self._pending = ask
        if self._connected:
            self._to_lighthouse(ask)
        elif self._intact and ask.sure:
            self._answered(ask, Train(ask.turn, ask.quorum_id, ask.attempt + 1, unchecked=True))
        else:
            unreachable = f"the lighthouse at {self._lighthouse_address}, which is unreachable"
            self._hold_up(Waiting(unreachable, True))

    def _got(self, answer: Train | Send | Receive) -> bool:
        """Whether this is a repeat of an answer that was acted on."""
        if isinstance(answer, Train):
            known = self._roster is not None and self._roster.id == answer.quorum_id
            return known and answer.attempt <= self._attempt
        return answer == self._answer or answer.turn < self._turn

    def _answered(self, ask: Ask, answer: Answer) -> None:
        if isinstance(answer, SitOut):
            answer = self._sit_out(answer.turn, answer.reason)
        self._pending, self._answer = None, answer
        if isinstance(answer, Train | Compute) and not ask.mends:
            self._passes = max(self._passes, *(own.passes + 1 for own in self._asks.values()))
        if isinstance(answer, Train):
            if answer.roster is not None:
                self._roster, self._intact, self._voted_attempt = answer.roster, True, 0
            elif not self._intact:
                reason = "its process group failed during the round"
                self._answer = self._sit_out(answer.turn, reason)
                self._fail(answer.quorum_id, Fault("others", reason))
            self._attempt, self._version = answer.attempt, ask.version
        elif isinstance(answer, Compute | SitOut | Receive):
            self._intact = False
        self._to_ranks(self._answer)

    def _awaits_verdict(self) -> bool:
        votes = isinstance(self._answer, Train | Compute | Receive)
        return votes and self._verdict.turn < self._turn

    def _review(self, rank: int, review: Review) -> None:
        if review.turn == self._reviewed.turn:
            self._outbox.append((rank, self._reviewed))
        elif review.turn != self._turn or not self._awaits_verdict():
            self._outbox.append((rank, Review(review.turn, "drop")))
        else:
            self._reviews[rank] = review
            self._sum_up_reviews()

    def _sum_up_reviews(self) -> None:
        """A rank that has voted instead has given its share up."""
        if self._reviews and self._reviewed.turn < self._turn:
            reviews = [*self._reviews.values(), *(Review(self._turn, "drop") for _ in self._votes)]
            total = sum_up(reviews, self._fault is not None)
            if total.need == "drop" or len(reviews) == self._world_size:
                self._reviewed = total
                self._to_ranks(total)

    def _vote(self, rank: int, vote: Vote) -> None:
        if vote.turn == self._turn and self._awaits_verdict():
            self._votes[rank] = vote
            self._sum_up_reviews()
            if len(self._votes) == self._world_size:
                votes = self._votes.values()
                self._decide(most_telling([*(vote.fault for vote in votes), self._fault]))
        elif vote.turn == self._verdict.turn:
            self._outbox.append((rank, self._verdict))
        else:
            self._outbox.append((rank, Verdict(vote.turn, Fault("others", "the vote came late"))))

    def _decide(self, fault: Fault | None) -> None:
        if fault is not None and (roster_id := roster_id_of(self._answer)) is not None:
            self._fail(roster_id, fault)
        if isinstance(self._answer, Train):
            self._voted_attempt = self._attempt
        self._verdict = Verdict(self._turn, fault)
        self._to_ranks(self._verdict)

    def _void_turn(self, cause: str) -> None:
        fault = Fault.of("others", cause)
        if self._answer is None:
            if self._pending is not None:
                self._to_lighthouse(Withdraw(self._turn))
            self._pending, self._answer = None, self._sit_out(self._turn, cause)
            self._to_ranks(self._answer)
        elif self._awaits_verdict():
            self._decide(most_telling([self._fault, fault]))
        elif isinstance(self._answer, Send):
            self._fail(self._answer.roster.id, fault)

    def _break_quorum(self, cause: str) -> None:
        if self._roster is not None:
            self._abort(self._roster.id, Fault.of("others", cause))

    def _fail(self, roster_id: str, fault: Fault) -> None:
        if self._fault is None or roster_id != roster_id_of(self._answer):
            self._to_lighthouse(Fail(roster_id, fault))
        self._abort(roster_id, fault)

    def _abort(self, roster_id: str, fault: Fault) -> None:
        in_turn = roster_id == roster_id_of(self._answer) and self._fault is None
        in_quorum = self._intact and self._roster is not None and self._roster.id == roster_id
        if in_turn:
            self._fault = fault
        if in_quorum:
            self._intact = False
        # Pass on aborts of earlier turns too: a donor's rank may still be sending.
        if in_turn or in_quorum or roster_id != self._last_aborted:
            self._last_aborted = roster_id
            self._to_ranks(Abort(roster_id, fault.cause))
