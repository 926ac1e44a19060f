"""When a round may be decided, and what it answers: train, sit out, or heal first."""

from ftrt.coord.machines import recovery
from ftrt.coord.machines.job import Job
from ftrt.coord.machines.members import Member, TrainingQuorum, listed
from ftrt.coord.machines.membership import Membership
from ftrt.coord.machines.reach import Reach
from ftrt.coord.machines.shares import Shares
from ftrt.coord.messages import (
    Abort,
    Export,
    Receive,
    Refusal,
    Resume,
    Send,
    SitOut,
    Train,
    Waiting,
)
from ftrt.coord.version import Version


class Rounds:
    def __init__(self, job: Job, membership: Membership) -> None:
        self._job = job
        self._membership = membership
        self.reach = Reach(job)
        self._shares = Shares(job)

    def start_clock(self, waited_s: float) -> None:
        job = self._job
        timeout = job.settings.join_timeout_s
        # The others come out of the same failed collective a moment later.
        grace = min(timeout, max(0.3, timeout / 20))
        deadline = job.now + max(timeout - waited_s, grace)
        job.deadline = deadline if job.deadline is None else min(job.deadline, deadline)

    def confirm(self, member: Member) -> bool:
        """Answer `Train` at once if other members have begun the attempt, or may do so unasked."""
        job, quorum, ask, version = self._job, self._job.quorum, member.ask, member.version
        if not (quorum and quorum.intact and version and job.in_quorum(member)):
            return False
        begun = ask.attempt < quorum.attempt
        if not begun and not (ask.sure and any(map(job.in_quorum, job.absent))):
            return False
        known = job.history.get(version.step)
        if known != version.history and (known is not None or not ask.sure):
            job.abort_quorum(f"{member.name} holds another version")
            return False
        if begun:
            job.trained(version)
        else:
            quorum.attempt = ask.attempt + 1
            job.begin_attempt(version)
        job.answer(member, Train(ask.turn, quorum.roster.id, ask.attempt + 1, unchecked=True))
        job.awaited.add(member)
        return True

    def decide(self) -> None:
        job = self._job
        self._shares.overlap()
        idle = job.incumbents.isdisjoint(job.asking) if job.incumbents else not job.asking
        if idle or self._aside():
            job.deadline = None
            return
        if job.deadline is None:
            self.start_clock(0.0)
        if job.healing or self._missing():
            return
        self._assign_blame()
        if self.reach.surveying():
            return
        ready = self._ready()
        if self._shortage(ready) or self._resume(ready):
            return
        holders = job.best_holders(ready)
        holders = self._audited([member for member in holders if not member.ask.sick] or holders)
        ready = [member for member in ready if member in job.asking]
        if len(ready) >= job.settings.min_replicas and not self._shares.turn_away_void(holders):
            self._stop_waiting()
            self._answer(ready, holders)

    def waiting_for(self) -> Waiting:
        """Why those who have asked have no answer yet, in one sentence."""
        job = self._job
        alive, needed = len(job.members) - len(job.absent), job.settings.min_replicas
        if alive < needed:
            return Waiting(f"more replicas: {alive} alive, and min_replicas is {needed}", True)
        if job.healing:
            return Waiting(f"{listed(job.healing)} to finish a heal", False)
        if aside := self._aside():
            return Waiting(f"{listed(aside)} to finish {job.aside[aside[0]].task.text}", False)
        if job.saving and not job.incumbents:
            return Waiting("a replica that has drained to write its checkpoint", False)
        if not job.asking:
            return Waiting("a replica to begin its next step", False)
        if self._missing():
            slow = job.awaited if job.incumbents else set(job.members.values()) - job.asking
            return Waiting(f"{listed(slow) or 'the replicas that are starting'} to ask", False)
        return self._shortage(self._ready()) or Waiting("the next round", False)

    def _aside(self) -> list[Member]:
        job = self._job
        return [member for member in job.aside if member in job.incumbents or not job.incumbents]

    def _missing(self) -> bool:
        """Whether someone whom the round still waits for has not asked."""
        job = self._job
        in_time = job.deadline is None or job.now < job.deadline
        if job.incumbents:
            since = job.now - job.settings.reconnect_s
            return in_time and any(m.peer is not None or m.heard_at > since for m in job.awaited)
        if job.now < job.settled_at or (in_time and len(job.asking) < len(job.members)):
            return True
        expected = (member.profile.expected_replicas for member in job.asking)
        if in_time and job.quorum is None and any(len(job.asking) < count for count in expected):
            return True
        # Wait for a member that is backing off: it may hold the only state that is left.
        return any(member.benched_until > job.now for member in job.asking)

    def _ready(self) -> list[Member]:
        job = self._job
        ready = [member for member in job.asking if member.benched_until <= job.now]
        if any(member.ask.shrink_only and member in job.incumbents for member in ready):
            ready = [m for m in ready if m in job.incumbents or job.in_quorum(m)]
        return self.reach.together(sorted(ready, key=lambda member: member.order))

    def _shortage(self, ready: list[Member]) -> Waiting | None:
        job = self._job
        if job.incumbents and job.incumbents.isdisjoint(ready):
            return Waiting(f"a member of the last quorum: {listed(job.incumbents)}", False)
        if len(ready) < job.settings.min_replicas:
            count = f"{len(ready)} of the {job.settings.min_replicas} needed replicas are ready"
            shut_out = len(job.asking) == len(job.members) and all(
                member.benched_until <= job.now for member in job.asking
            )
            if shut_out:
                return Waiting(f"more replicas: {count}, and shrink_only admits no other", True)
            return Waiting(f"more replicas to ask: {count}", False)
        if not any(member.version for member in ready):
            return Waiting("a replica with valid state: every one here lost it in a heal", True)
        return None

    def _resume(self, ready: list[Member]) -> bool:
        """Whether the round is put off, so that newcomers start where the last holder left."""
        job = self._job
        if job.incumbents or any(m.version and m.version.step >= job.saved_step for m in ready):
            return False
        if job.saving:
            return True
        early = [m for m in ready if m.ask.can_move and m.resumed_for != job.saved_step]
        for member in early:
            member.resumed_for, job.deadline = job.saved_step, None
            job.answer(member, Resume(member.ask.turn))
        return bool(early)

    def _assign_blame(self) -> None:
        job, quorum = self._job, self._job.quorum
        if quorum is not None and quorum.first_failure is not None:
            members = [m for m in job.among(quorum.roster.keys) if m in job.asking]
            if culprit := recovery.culprit(quorum, members):
                job.strike(culprit, quorum.first_failure[1].cause)
                for member in members:
                    member.failed_attempts += 1
            quorum.first_failure = None

    def _audited(self, holders: list[Member]) -> list[Member]:
        """The holders, less those whose parameters differ although their version does not."""
        job = self._job
        audited = [member for member in holders if member.ask.fingerprint is not None]
        if len(audited) < 2:
            return holders
        step = _version_of(holders).step
        odd = recovery.odd_ones(audited, job.clean_audit_step)
        right = [member for member in holders if member not in odd]
        if not odd and any(member.ask.healed_step < step for member in audited):
            job.clean_audit_step = step
        for member in right:
            if member.ask.healed_step < step:
                member.odd_at_heals = None
        for member in odd:
            member.outvoted = step, member.ask.fingerprint
            found = f"at step {step} the parameters of {member.name} differ from {listed(right)}"
            if self._shares.tore(member):
                advice = "the script writes to them before the update, so joins no longer overlap"
                job.record("audit", f"{found}: {advice}", member.name, warning=True)
            elif member.odd_at_heals is None:
                member.odd_at_heals = member.ask.heals
                job.record("audit", f"{found}; healing it", member.name, warning=True)
            elif member.odd_at_heals < member.ask.heals:
                job.send(member, Refusal(f"{found} {recovery.KEEPS_DIVERGING}"))
                self._membership.remove(member, "its parameters keep diverging")
        return right

    def _stop_waiting(self) -> None:
        """Keep late members as incumbents: they may hold the last good state if a heal fails."""
        job = self._job
        if job.quorum is not None and not job.incumbents <= job.asking:
            job.quorum.intact = False
        job.awaited, job.deadline = set(), None

    def _answer(self, ready: list[Member], holders: list[Member]) -> None:
        job = self._job
        holding = set(holders)
        behind = [member for member in ready if member not in holding]
        joiners = [member for member in behind if member.ask.can_move]
        donors = [member for member in holders if member.ask.can_move]
        if joiners and donors:
            job.incumbents |= holding
            self._heal(joiners, donors, holders)
            sitting_out = [member for member in behind if not member.ask.can_move]
        elif len(holders) >= job.settings.min_replicas:
            self._train(holders, heal_next=bool(behind))
            sitting_out = [member for member in behind if not member.ask.can_move]
        else:
            job.incumbents |= holding
            sitting_out = [member for member in ready if not member.ask.can_move]
        for member in sitting_out:
            reason = "another replica must be healed first" if member in holding else "it is behind"
            job.answer(member, SitOut(member.ask.turn, reason))
            if member in job.incumbents:
                job.awaited.add(member)
            if job.quorum is not None and job.in_quorum(member):
                job.quorum.intact = False

    def _heal(self, joiners: list[Member], able: list[Member], holders: list[Member]) -> None:
        job, version = self._job, _version_of(holders)
        plan = recovery.spread(joiners, able)
        job.progress_at = job.now
        if exporting := [donor for donor in plan if not donor.ask.exported]:
            for donor in exporting:
                job.answer(donor, Export(donor.ask.turn))
            job.healing = set(exporting)
            return
        for donor, served in plan.items():
            roster = job.new_roster([donor, *served])
            job.answer(donor, Send(donor.ask.turn, roster))
            for joiner in served:
                self._report_heal(joiner, donor, version)
                joiner.receiving_since = job.now
                in_place = recovery.may_heal_in_place(joiner, holders)
                source, odd = (roster, version, donor.ask.metadata), joiner.odd_at_heals is not None
                job.answer(joiner, Receive(joiner.ask.turn, *source, in_place, odd))
            for member in (donor, *served):
                member.heal = roster
                job.healing.add(member)

    def _report_heal(self, joiner: Member, donor: Member, version: Version) -> None:
        job, own = self._job, joiner.ask.version
        job.record(
            "heal", f"healing {joiner.name} from {donor.name} at step {version.step}", joiner.name
        )
        if own is None or own.step == 0 or own.identity == version.identity:
            return
        if (
            own.step >= version.step
            or job.history.get(own.step, own.history) != own.history
            or len({own.origin, version.origin} - {0}) > 1
        ):
            lost = f"{joiner.name} reached step {own.step} by another history, which is dropped"
            job.record("regress", lost, joiner.name, warning=True)

    def _train(self, holders: list[Member], heal_next: bool) -> None:
        job, quorum, version = self._job, self._job.quorum, _version_of(holders)
        if late := job.incumbents - job.asking:
            job.record("late", f"going on without {listed(late)}: late", warning=True)
        same = quorum is not None and quorum.roster.keys == tuple(m.key for m in holders)
        roster, quotas = None, self._shares.quotas(holders, same)
        allotments = self._shares.mend(holders, version.step)
        if not (quorum and quorum.intact and same and quorum.roster.quotas == quotas) or allotments:
            quorum = self._form_quorum(holders, version, quotas)
            roster = quorum.roster
        quorum.attempt += 1
        job.begin_attempt(version)
        job.incumbents, job.awaited, job.ending = set(holders), set(holders), False
        facts = quorum.roster.id, quorum.attempt, roster, heal_next
        for place, member in enumerate(holders):
            allotment = allotments[place] if allotments else None
            job.answer(member, Train(member.ask.turn, *facts, allotment=allotment))

    def _form_quorum(
        self, holders: list[Member], version: Version, quotas: tuple[int, ...]
    ) -> TrainingQuorum:
        job, last = self._job, self._job.quorum
        if last is not None and not last.aborted:
            for member in set(job.among(last.roster.keys)).difference(holders):
                job.send(member, Abort(last.roster.id, "the others went on without this replica"))
        for member in holders:
            if not job.in_quorum(member):
                member.in_quorums_since = job.roster_number + 1
        senior = min(range(len(holders)), key=lambda place: holders[place].in_quorums_since)
        job.quorum = TrainingQuorum(job.new_roster(holders, senior, quotas), attempt=0)
        formed = f"quorum {job.quorum.roster.number} at step {version.step}: {listed(holders)}"
        job.record("quorum", formed)
        return job.quorum


def _version_of(holders: list[Member]) -> Version:
    version = holders[0].version
    assert version is not None
    return version
