"""The lighthouse as a pure state machine: an event and the time go in, messages come out."""

from ftrt.coord.machines.interludes import Interludes
from ftrt.coord.machines.job import Job, LighthouseSettings
from ftrt.coord.machines.members import Member, Peer, listed
from ftrt.coord.machines.membership import Membership
from ftrt.coord.machines.rounds import Rounds
from ftrt.coord.messages import (
    Abort,
    Ask,
    Die,
    Drain,
    Fail,
    Fault,
    FromReplica,
    Heartbeat,
    Hello,
    Interlude,
    Leave,
    Probed,
    Quit,
    Receive,
    Remark,
    Report,
    Roster,
    ToReplica,
    Withdraw,
)

Outgoing = list[tuple[Peer, ToReplica]]

EXPLAIN_AFTER_S = 1.0


class Lighthouse:
    """Call `tick` at least four times per heartbeat timeout: a long gap counts as a freeze."""

    def __init__(self, settings: LighthouseSettings, incarnation: str, now: float) -> None:
        self.job = Job(settings, incarnation, now)
        self._membership = Membership(self.job)
        self.rounds = Rounds(self.job, self._membership)
        self._interludes = Interludes(self.job)
        self._stalls = 0

    def receive(self, peer: Peer, message: FromReplica, now: float) -> Outgoing:
        self._advance(now)
        if isinstance(message, Hello):
            self._membership.hello(peer, message)
            self._confirm_waiting()
        elif member := self._membership.by_peer.get(peer):
            member.heard_at = now
            match message:
                case Heartbeat():
                    self._heartbeat(member, message)
                    return self._flush()
                case Ask():
                    self._ask(member, message)
                case Withdraw() if member in self.job.asking and member.ask.turn == message.turn:
                    self._membership.unask(member)
                case Fail():
                    self._fail(member, message)
                case Interlude() | Quit():
                    self._interludes.heard(member, message)
                case Probed():
                    self.rounds.reach.heard(member, message)
                case Remark():
                    text = f"{member.name}: {message.text}"
                    self.job.record(message.kind, text, member.name, warning=True)
                case Report():
                    if message.of != "step" or member in self.job.incumbents:
                        self.job.reports.append(message)
                    return self._flush()
                case Leave() if message.serial is None or message.serial >= member.serial:
                    self._membership.leave(member, message)
        elif isinstance(message, Leave) and not message.drain:
            self.job.saving.discard(peer)
        elif isinstance(message, Report) and message.of == "checkpoint":
            self.job.reports.append(message)  # the last one is written after leaving
        self._decide()
        return self._flush()

    def disconnected(self, peer: Peer, now: float) -> Outgoing:
        self._advance(now)
        self._membership.disconnected(peer)
        self._confirm_waiting()
        self._decide()
        return self._flush()

    def tick(self, now: float) -> Outgoing:
        self._advance(now)
        self._membership.expire_absent()
        self._give_up_stalled_heal()
        self.rounds.reach.tick()
        self._decide()
        self._explain_wait()
        return self._flush()

    def order(self, key: str, order: Die | Drain) -> Outgoing:
        """Pass an operator's order on to a member."""
        self.job.send(self.job.members[key], order)
        return self._flush()

    def _decide(self) -> None:
        self._interludes.settle()
        self.rounds.decide()

    def _flush(self) -> Outgoing:
        outgoing, self.job.outbox = self.job.outbox, []
        return outgoing

    def _advance(self, now: float) -> None:
        job = self.job
        pause, job.now = now - job.now, now
        if pause > job.settings.heartbeat_timeout_s / 2:
            job.progress_at += pause
            if job.deadline is not None:
                job.deadline += pause
            self._membership.thawed()

    def _confirm_waiting(self) -> None:
        if self.job.quorum is not None and self.job.quorum.intact:
            for member in sorted(self.job.asking, key=lambda member: member.order):
                self.rounds.confirm(member)

    def _heartbeat(self, member: Member, heartbeat: Heartbeat) -> None:
        member.heartbeat, member.heartbeat_at = heartbeat, self.job.now
        if heartbeat.progress > member.progress:
            member.progress, self.job.progress_at = heartbeat.progress, self.job.now
        self._membership.voted(member, heartbeat.voted_attempt)

    def _ask(self, member: Member, ask: Ask) -> None:
        job, quorum = self.job, self.job.quorum
        if ask.turn < member.ask.turn:
            return
        if ask.turn > member.ask.turn:
            self._close_turn(member, ask)
            member.ask, member.asked_at, member.answer, member.told = ask, job.now, None, None
        elif member.answer is not None:
            job.send(member, member.answer)
            return
        job.asking.add(member)
        job.awaited.discard(member)
        self._membership.voted(member)
        if member in job.incumbents:
            if member.version is not None:
                job.step = max(job.step, member.version.step)
            else:
                job.incumbents.remove(member)
                if not job.incumbents:
                    job.recall_holders()
        if quorum is not None and member.key in quorum.keys:
            if ask.resigned and (ask.quorum_id, ask.attempt) == (quorum.roster.id, quorum.attempt):
                quorum.intact = False  # the others may still be voting
            elif not ask.intact or ask.quorum_id != quorum.roster.id:
                job.abort_quorum(f"{member.name} did not finish the step")
            elif self.rounds.confirm(member):
                return
        if member in job.incumbents:
            self.rounds.start_clock(ask.waited_s)

    def _close_turn(self, member: Member, ask: Ask) -> None:
        """Update the member's failure counts from how its last turn ended."""
        job, fault = self.job, ask.fault
        if fault is None:
            if ask.intact:
                member.strikes = member.failed_attempts = 0
            if ask.heals > member.ask.heals:
                self._stalls = 0
                if ask.healed_step and isinstance(member.answer, Receive):
                    job.heal_s = job.now - member.receiving_since
        elif fault.kind == "own":
            job.strike(member, None)
        elif fault.kind in ("export", "transfer"):
            self._heal_failed(member, fault)
        if member in job.healing:
            job.healing.discard(member)
            job.progress_at = job.now

    def _heal_failed(self, member: Member, fault: Fault) -> None:
        job, heal = self.job, member.heal
        if member not in job.healing:
            return
        job.record("failure", f"a heal failed in {member.name}: {fault.cause}", member.name, True)
        if heal is not None and heal.keys[0] != member.key:
            self._strike_joiner(member, heal, fault.cause)
            for donor in job.among(heal.keys[:1]):
                donor.donor_failures += 1
        else:
            self._donor_failed(member, f"its donor {member.name} failed: {fault.cause}")

    def _donor_failed(self, donor: Member, cause: str) -> None:
        """Count the failure against the joiners: the donor may hold the only copy of the state."""
        job = self.job
        donor.donor_failures += 1
        if donor.heal is not None:
            joiners = job.among(donor.heal.keys[1:])
        else:
            joiners = [m for m in job.asking if m.ask.can_move and m.version != donor.version]
        for joiner in sorted(joiners, key=lambda member: member.order):
            self._strike_joiner(joiner, donor.heal, cause)

    def _strike_joiner(self, joiner: Member, heal: Roster | None, cause: str) -> None:
        if heal is None or joiner.struck_for is not heal:
            joiner.struck_for = heal
            self.job.strike(joiner, cause)

    def _fail(self, member: Member, fail: Fail) -> None:
        job, quorum = self.job, self.job.quorum
        cause = f"{member.name} failed: {fail.fault.cause}"
        if member.heal is not None and member.heal.id == fail.roster_id:
            job.abort_heal(member, cause)
        elif quorum and quorum.roster.id == fail.roster_id and job.in_quorum(member):
            if not quorum.aborted:
                quorum.first_failure = member.key, fail.fault
                job.record("failure", cause, member.name, warning=True)
            job.abort_quorum(cause)

    def _give_up_stalled_heal(self) -> None:
        job = self.job
        if not job.healing:
            return
        # It doubles, so that an export slower than every timeout still gets through in the end.
        patience = 2 ** min(self._stalls, 10) * max(
            job.settings.join_timeout_s, *(member.profile.patience_s for member in job.healing)
        )
        if job.now - job.progress_at < patience:
            return
        self._stalls += 1
        cause = f"the heal of {listed(job.healing)} made no progress for {patience:.0f} s"
        job.record("failure", cause, warning=True)
        stalled, job.healing = sorted(job.healing, key=lambda member: member.order), set()
        for member in stalled:
            if member.heal is not None:
                job.send(member, Abort(member.heal.id, cause))
            if member.heal is None or member.heal.keys[0] == member.key:
                self._donor_failed(member, cause)
            elif all(other.key != member.heal.keys[0] for other in stalled):
                self._strike_joiner(member, member.heal, cause)

    def _explain_wait(self) -> None:
        job = self.job
        if not job.asking:
            return
        of_round = self.rounds.waiting_for()
        for member in sorted(job.asking, key=lambda member: member.order):
            waiting = self.rounds.reach.waiting_of(member) or of_round
            due = waiting.starved or member.told or job.now - member.asked_at >= EXPLAIN_AFTER_S
            if due and member.told != waiting:
                member.told = waiting
                job.send(member, waiting)
