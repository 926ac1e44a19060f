"""One rank's decisions about its steps, as a pure state machine.

The Manager does the work (collectives, exports, loads) and reports here how it went; what to ask,
whether to block, what to vote and which version results are all decided here.
"""

from msgspec.structs import replace

from ftrt.coord.machines.draining import RankDrain
from ftrt.coord.machines.interludes import RankInterlude
from ftrt.coord.machines.turns import most_telling, roster_id_of, sum_up
from ftrt.coord.messages import (
    Abort,
    Answer,
    Ask,
    Blame,
    Claim,
    Compute,
    Deal,
    Drain,
    DrainCause,
    Export,
    Fail,
    Fault,
    Finished,
    FromRank,
    Handover,
    Join,
    Leave,
    LeaveAt,
    Need,
    Outcome,
    Receive,
    Refusal,
    Released,
    Remark,
    RemarkKind,
    Resume,
    Review,
    Roster,
    Send,
    SitOut,
    ToRank,
    Train,
    Verdict,
    Vote,
    Waiting,
    Withdraw,
)
from ftrt.coord.version import Version

DEFAULT_MAX_RETRIES = 8


class Rank:
    def __init__(self, join: Join, init_sync: bool, max_retries: int | None = None) -> None:
        self.join = join
        self.outbox: list[FromRank] = []
        """For the manager server; the driver empties it."""
        self._init_sync = init_sync
        self._max_retries = DEFAULT_MAX_RETRIES if max_retries is None else max_retries

        self.version: Version = self._start(0)
        self.valid = True
        self.sick = False
        """It has computed wrongly, and the lighthouse has yet to have it healed."""
        self.checked: Version | None = None
        """The last version that the lighthouse let train, after an audit if one was due."""
        self.roster: Roster | None = None
        self._intact = False
        self._sure = False
        self._announced = False
        self._resigned = False
        self._exported: str | None = None
        self._heals = 0
        self._healed_step = 0
        self._own_errors: list[str] = []

        self.turn = 0
        self._request: Ask | Vote | Review | None = None
        """The request that has no reply yet. It is sent again on a new connection."""
        self.answer: Answer | None = None
        self._passes = 0
        self.step_begins = False
        """Stop asking and run a step: to train, or only to join the other ranks' collectives."""
        self.reviewed: Review | None = None
        self.verdict: Verdict | None = None
        self.fault: Fault | None = None
        """The fault that best explains what has gone wrong in this turn."""
        self.waited_s = 0.0
        self.waiting: Waiting | None = None
        self.ended: Refusal | Finished | None = None
        self.released = False
        self.drain = RankDrain(lambda message: self.outbox.append(message))
        self.interlude = RankInterlude(lambda message: self.outbox.append(message))
        self._inner_steps = 0

    def _start(self, step: int) -> Version:
        return Version.start(step, self.join.replica_key if self._init_sync else None)

    def load(self, step: int, history: int | None) -> None:
        """The user has loaded state. Without a history, only its step number is known."""
        version = self._start(step) if history is None else Version(step, history)
        if version.identity != self.version.identity or not self.valid:
            if isinstance(self.answer, Train | Compute):
                self.fail(Fault("others", "other state was loaded"))
            self.withdraw()
            self.version, self.valid, self._intact, self._exported = version, True, False, None

    @property
    def must_block(self) -> bool:
        """Whether the next round may move state, and so cannot overlap the forward pass."""
        return self._announced or not self._intact

    def ask(
        self,
        can_move: bool,
        shrink_only: bool = False,
        fingerprint: int | None = None,
        claim: Claim | None = None,
    ) -> None:
        self.turn += 1
        if not can_move:
            self._exported = None
        self._send(
            ask := Ask(
                self.turn,
                self.version if self.valid else None,
                can_move,
                self._intact,
                self._sure,
                shrink_only=shrink_only,
                exported=self._exported is not None,
                metadata=() if self._exported is None else (self._exported,),
                fingerprint=fingerprint,
                heals=self._heals,
                healed_step=self._healed_step,
                fault=self.fault,
                waited_s=self.waited_s,
                passes=self._passes,
                claim=claim,
                resigned=self._resigned,
                sick=self.sick,
            )
        )
        self._passes += not (can_move or ask.mends)
        self.step_begins = self._resigned = False
        self.answer = self.reviewed = self.verdict = self.fault = self.waiting = None
        self.waited_s = 0.0
        self._offer_to_leave()

    def withdraw(self) -> None:
        """Stop waiting for the answer or the verdict."""
        if (request := self._request) is not None:
            self._request, self._exported = None, None
            self.outbox.append(Withdraw(self.turn))
            if isinstance(request, Ask) and request.can_move:  # any other has counted its step
                self.drain.withdrew(self.turn)
            cause = "it stopped waiting"
            self.answer = self.answer or SitOut(self.turn, cause)
            self._decided(Verdict(self.turn, Fault("others", cause)))
            self._intact = False

    def receive(self, message: ToRank) -> None:
        match message:
            case Train() | Compute() | SitOut() | Export() | Send() | Receive() | Resume():
                if isinstance(self._request, Ask) and message.turn == self.turn:
                    self._answered(self._request, message)
            case Verdict() if message.turn == self.turn and self.verdict is None:
                self._decided(message)
            case Review() if message.turn == self.turn and isinstance(self._request, Review):
                self._request, self.reviewed = None, message
            case Abort():
                if self.roster is not None and message.roster_id == self.roster.id:
                    self._intact = False
                if message.roster_id == roster_id_of(self.answer):
                    self.fault = self.fault or Fault.of("others", message.cause)
            case Waiting() if self._request is not None:
                self.waiting = message
            case Blame():
                self._count_error(message.cause, at_least=2)
            case Refusal() | Finished():
                self.ended = self.ended or message
            case Released():
                self.released = True
            case Drain():
                self.drain.begin(message.cause, self.point)
            case Deal() | Outcome():
                self.interlude.receive(message)
            case LeaveAt():
                self.drain.agree(message)
            case Handover() if self.drain.saves is None:
                self.drain.saves = message.save
        self._offer_to_leave()

    def _decided(self, verdict: Verdict) -> None:
        self.verdict, self.reviewed = verdict, self.reviewed or Review(self.turn, "drop")
        if not isinstance(self._request, Ask):
            self._request = None

    def _answered(self, ask: Ask, answer: Answer) -> None:
        others_began = isinstance(answer, SitOut) and answer.passes > ask.passes
        if (others_began or isinstance(answer, Train | Compute)) and not ask.mends:
            self._passes, self.step_begins = ask.passes + 1, True
        self._request, self.answer, self.waiting = None, answer, None
        if isinstance(answer, Train):
            self._announced, self._exported = answer.heal_next, None
            if not answer.unchecked:
                self.checked, self.sick = ask.version, False
            self.interlude.trains(answer)
            if answer.roster is not None:
                self.roster, self._intact = answer.roster, True
        elif isinstance(answer, Compute | SitOut | Receive):
            self._intact, self._exported = False, None
            if isinstance(answer, Compute):
                self.interlude.trains(answer)

    def connected(self) -> None:
        self.join = replace(self.join, serial=self.join.serial + 1)
        self.outbox.append(self.join)
        self.waiting = None
        if self._request is not None:
            self.outbox.append(self._request)
        self.drain.repeat()

    def disconnected(self) -> None:
        self._intact = False
        if roster_id_of(self.answer) is not None or isinstance(self.answer, Compute):
            self.fail(Fault("others", "rank 0 of this replica is gone"))

    def fail(self, fault: Fault, waited_s: float = 0.0) -> None:
        """Something went wrong in this turn. A step that is already decided stands."""
        self.waited_s = max(self.waited_s, waited_s)
        roster_id, earlier = roster_id_of(self.answer), self.fault
        if earlier is not None and fault.kind != "own":
            return  # most likely the effect of the abort that the earlier one caused
        self.fault = most_telling([earlier, fault])
        if not isinstance(self.answer, Export | Send):
            self._intact = False
        if roster_id is not None and earlier is None:
            self.outbox.append(Fail(roster_id, fault))

    def review(self, need: Need, kept: bool, suspect: bool) -> None:
        """At a share's end, so that all ranks go on alike. `reviewed` then says how."""
        if self.reviewed is not None:
            return
        own = Review(self.turn, need, kept, suspect)
        if not isinstance(self.answer, Train | Compute):
            self.reviewed = Review(self.turn, "drop")
        elif self.join.world_size == 1:
            self.reviewed = sum_up([own], self.fault is not None)
        elif need == "drop":  # the others' reviews cannot change that
            self.reviewed = own
            self.outbox.append(own)
        else:
            self._send(own)

    def resign(self) -> None:
        """Before the vote: do not commit this step, but let the other replicas do so."""
        self._resigned = True

    def remark(self, kind: RemarkKind, text: str) -> None:
        self.outbox.append(Remark(kind, Fault.of("own", text).cause))

    def vote(self, reduced: bool = True) -> None:
        """Vote on the step, or on loading a heal's state. `reduced`: a reduction has finished."""
        answer = self.answer
        alone = self.roster is not None and len(self.roster.keys) == 1
        if isinstance(answer, Train) and answer.unchecked and not reduced and not alone:
            self.fail(Fault("others", "a step with no reduction needs the lighthouse"))
        if isinstance(answer, Compute):
            self.fail(Fault("others", "a step that overlaps a heal must be mended"))
        if isinstance(answer, SitOut):
            self.verdict = Verdict(self.turn, self.fault or Fault.of("others", answer.reason))
        elif self.verdict is None:
            self._send(Vote(self.turn, self.fault))

    def finish_step(self, stepped: bool, all_skip: bool = False) -> bool:
        """Apply the verdict. `all_skip`: every replica is known to skip the optimizer alike."""
        assert self.verdict is not None
        if (fault := self.verdict.fault) is not None:
            self._intact = self._resigned = False
            self.fault = most_telling([self.fault, fault])
            if self.fault is not None and self.fault.kind == "own":
                self._count_error(self.fault.cause)
            return False
        if self._resigned:
            self._intact = False
            return False
        train, roster = self.answer, self.roster
        assert isinstance(train, Train) and roster is not None
        self.version = self.version.committed(roster.id, roster.number, train.attempt, stepped)
        self._sure = stepped or all_skip
        self._own_errors.clear()
        return True

    def exported(self, metadata: str) -> None:
        self._exported = metadata

    def group_replaced(self) -> None:
        """A heal has reconfigured the process group, so the quorum must form it again."""
        self._intact = False

    def overwriting(self) -> None:
        """A heal is about to write into this rank's own state."""
        self.valid = False

    def healed(self) -> None:
        assert isinstance(self.answer, Receive)
        self.version, self.valid, self.sick = self.answer.version, True, False
        self._heals += 1
        self._healed_step = self.version.step

    @property
    def point(self) -> int:
        """How many steps it has begun, dropped and inner ones included. All ranks count alike."""
        return self._passes + self._inner_steps

    def begin_inner_step(self) -> None:
        """One of LocalSGD's or DiLoCo's, of which an attempt holds many."""
        self._inner_steps += 1
        self._offer_to_leave()

    def begin_drain(self, cause: DrainCause) -> None:
        self.drain.begin(cause, self.point)
        self._offer_to_leave()

    def _offer_to_leave(self) -> None:
        if self.drain.causes:
            healing = isinstance(self.answer, Receive)
            self.drain.offer(self.point, held_up=self.waiting is not None or healing)

    def depart(self) -> None:
        """Leave without ending the job. Save if `drain.saves` then says so, and call `leave`."""
        self._request = None
        self.drain.offer(self.point, held_up=True)  # its script may have left the loop by itself
        self.drain.leave = Leave(True, version=self.version if self.valid else None, drain=True)
        self.outbox.append(self.drain.leave)

    def leave(self, cause: str | None, idle: bool = False, done: bool = True) -> None:
        """Leave the job for good. `cause` is what went wrong; without one, `done` may end it."""
        self._request = None
        reason = Fault.of("own", cause or "").cause
        version = self.version if self.valid and done else None
        self.outbox.append(Leave(cause is None, reason, version, idle=idle))

    def _send(self, request: Ask | Vote | Review) -> None:
        self._request = request
        self.outbox.append(request)

    def _count_error(self, cause: str, at_least: int = 1) -> None:
        self._own_errors += [cause] * max(1, at_least - len(self._own_errors))
        if len(self._own_errors) > self._max_retries and self.ended is None:
            self.ended = Refusal(
                f"giving up after {len(self._own_errors)} errors of this replica's own in a row "
                f"(max_retries={self._max_retries}). The first: {self._own_errors[0]}"
            )
