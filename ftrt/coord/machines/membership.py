"""Replicas arriving, returning, leaving and dying, and the end of a job."""

from ftrt.coord.machines.job import Job
from ftrt.coord.machines.members import Member, Peer, TrainingQuorum, listed
from ftrt.coord.machines.recovery import overrules
from ftrt.coord.messages import (
    MAX_REPLICAS,
    Abort,
    Finished,
    Handover,
    Hello,
    Leave,
    Profile,
    Refusal,
    Released,
    Roster,
    ToReplica,
)
from ftrt.coord.version import Version, origin_of

REMEMBERED_JOBS = 1024


class Membership:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.by_peer: dict[Peer, Member] = {}
        self._leaving: set[Peer] = set()
        """Replicas that are leaving, and wait until `_unfinished` have voted on `_last_attempt`."""
        self._unfinished: set[Member] = set()
        self._last_attempt = "", 0
        self._forgiving_until = job.now

    def hello(self, peer: Peer, hello: Hello) -> None:
        job, profile = self._job, hello.profile
        known = job.members.get(profile.key)
        if peer in self.by_peer or (known is not None and hello.serial < known.serial):
            return
        if refusal := self._refusal(hello):
            job.outbox.append((peer, refusal))
            return
        if profile.job != job.name:
            self._change_hands(profile.job)
            known = None
        member = known or Member(profile, None, job.now)
        if member.peer is not None:
            del self.by_peer[member.peer]
        member.profile, member.peer, member.heard_at, member.told = profile, peer, job.now, None
        member.serial = hello.serial
        job.members[member.key] = self.by_peer[peer] = member
        job.absent.discard(member)
        self.unask(member)  # it asks again, unless it went on without an answer
        if known is None:
            job.record("join", f"{member.name} connected", member.name)
        self._weigh_report(member, hello)

    def unask(self, member: Member) -> None:
        job = self._job
        job.asking.discard(member)
        if member in job.incumbents and member not in job.healing:
            job.awaited.add(member)

    def _refusal(self, hello: Hello) -> ToReplica | None:
        job, profile = self._job, hello.profile
        if overrules(hello.version, job.finished.get(profile.job), job.origin):
            del job.finished[profile.job]
        if profile.job in job.finished:
            return Finished(profile.job)
        reported = hello.roster.keys if hello.roster else ()
        if len(job.members) + len(reported) >= MAX_REPLICAS:
            unknown = {profile.key, *reported} - job.members.keys()
            if len(job.members) + len(unknown) > MAX_REPLICAS:
                return Refusal(f"the lighthouse already has its limit of {MAX_REPLICAS} replicas")
        if hello.roster and (profile.key not in reported or hello.version is None):
            return Refusal("the reported quorum does not include this replica")
        if profile.job != job.name:
            taken = (job.members or job.saving) and not self._was_here_first(hello)
            return _taken(job.name, profile.job) if taken else None
        other = next(iter(self.by_peer.values()), None)
        if other and other.profile.layout != profile.layout:
            return Refusal(
                f"replicas must have the same shape: {profile.name} has {profile.layout}, "
                f"but {other.name} has {other.profile.layout}"
            )
        return None

    def _was_here_first(self, hello: Hello) -> bool:
        """Whether a running job has come back to find another in its place."""
        job, roster = self._job, hello.roster
        if roster is None:
            return False
        return not job.incumbents or (origin_of(roster.id) != job.origin and not job.inherited)

    def _change_hands(self, name: str) -> None:
        job = self._job
        job.ending = False
        if job.members:
            turned_away = f"{_called(name)} is back, so {listed(job.members.values())} must go"
            job.record("failure", turned_away, warning=True)
        for member in list(job.members.values()):
            job.send(member, _taken(name, job.name))
            self._forget(member, "another job is back")
        job.name, job.inherited, job.saved_step = name, False, 0
        job.saving.clear()

    def _weigh_report(self, member: Member, hello: Hello) -> None:
        job, roster, version = self._job, hello.roster, hello.version
        if roster is None or version is None:
            if job.in_quorum(member):
                job.abort_quorum(f"{member.name} lost its connection")
            return
        job.roster_number = max(job.roster_number, roster.number)
        current = job.quorum
        if current is None or current.roster.id != roster.id or not job.incumbents:
            if not self._outranks(roster, version):
                job.send(member, Abort(roster.id, "the job has moved on to another quorum"))
                if job.in_quorum(member):
                    job.abort_quorum(f"{member.name} lost its connection")
                return
            current = self._adopt(roster, version)
        job.inherited |= origin_of(roster.id) != job.origin
        current.attempt = max(current.attempt, hello.attempt)
        if current.aborted or not current.intact or member not in job.incumbents:
            job.abort_quorum(f"{member.name} lost its connection")
            job.send(member, Abort(roster.id, "its quorum has ended"))
        elif job.history.get(version.step, version.history) != version.history or not hello.intact:
            job.abort_quorum(f"{member.name} did not commit its last step")
        else:
            job.trained(version)
        job.step = max(job.step, version.step)

    def _outranks(self, roster: Roster, version: Version) -> bool:
        """Whether a reported quorum, which trained `version`, replaces the one known here."""
        job, current, latest = self._job, self._job.quorum, self._job.latest
        if current is None or latest is None or not job.incumbents:
            return True
        if overrules(version, latest, job.origin) or overrules(latest, version, job.origin):
            return latest.origin == job.origin
        # A lead of one step proves nothing: only part of a quorum may have committed it.
        if abs(version.step - latest.step) > 1:
            return version.step > latest.step
        return current.reported and roster.number > current.roster.number

    def _adopt(self, roster: Roster, version: Version) -> TrainingQuorum:
        """Accept the quorum that a member reports. Its other members are absent, not dead."""
        job = self._job
        if job.quorum is not None and job.quorum.roster.id != roster.id:
            job.abort_quorum("another quorum with more progress has come back")
            job.history.clear()
        if overrules(version, job.latest, job.origin):
            job.step = job.clean_audit_step = 0
            job.record("regress", "the job's real history is back; newcomers' is dropped", "", True)
        for key, name in zip(roster.keys, roster.names, strict=True):
            if key not in job.members:
                job.members[key] = Member(Profile(key, name), None, job.now)
                job.absent.add(job.members[key])
        job.quorum = TrainingQuorum(roster, attempt=0, reported=True)
        job.incumbents = set(job.among(roster.keys))
        job.awaited = job.incumbents - job.asking - job.healing
        job.deadline, job.ending, job.latest = None, False, version
        job.record("quorum", f"picked up quorum {roster.number} of {len(roster.keys)}")
        if job.incumbents & job.asking:
            job.abort_quorum("some of its members have gone on without it")
        return job.quorum

    def leave(self, member: Member, leave: Leave) -> None:
        job, peer, quorum = self._job, member.peer, self._job.quorum
        if not leave.clean or peer is None:
            self.remove(member, leave.cause or "it failed")
            return
        last = member.version and (leave.version or member.version)
        news = f"{member.name} {'drained' if leave.drain else 'left'}"
        job.record("leave", news, member.name, step=last.step if last else 0)
        needed = False
        if quorum is not None and job.in_quorum(member):
            quorum.intact = False
            attempt = quorum.roster.id, quorum.attempt
            if (leave.quorum_id, leave.voted_attempt) != attempt:
                job.abort_quorum(f"{member.name} left in the middle of a step")
            needed = not quorum.aborted
            if needed and attempt != self._last_attempt:
                self._last_attempt, self._unfinished = attempt, job.awaited - job.absent
        if leave.drain:
            self._hand_over(member, peer, leave.version.step if leave.version else 0)
        elif member in job.incumbents and leave.version and leave.version.step >= job.step:
            job.step, job.ending = leave.version.step, True
        if needed:
            self._leaving.add(peer)
        else:
            job.outbox.append((peer, Released()))
        self._forget(member, f"{member.name} left")

    def _hand_over(self, member: Member, peer: Peer, step: int) -> None:
        job = self._job
        if job.incumbents - job.absent - {member}:
            # After a failed step or a long wait, the others may be stuck or dead.
            in_doubt = job.quorum is None or job.quorum.aborted or member.answer is None
            save = member in job.incumbents and in_doubt and step > job.saved_step
        else:
            save = step > 0 and step >= job.saved_step
        if member in job.incumbents:
            job.step = max(job.step, step)
        if save:
            job.saving.add(peer)
            job.saved_step = step
        job.outbox.append((peer, Handover(save)))

    def voted(self, member: Member, attempt: int | None = None) -> None:
        """Release the leavers if they waited only for `member` to finish `attempt` (None: any)."""
        if attempt is None or attempt >= self._last_attempt[1]:
            self._unfinished.discard(member)
        if self._leaving and not self._unfinished:
            self._job.outbox += [(peer, Released()) for peer in sorted(self._leaving)]
            self._leaving.clear()

    def thawed(self) -> None:
        """The lighthouse was frozen. Replicas may have hung up on it, which is not their death."""
        job = self._job
        self._forgiving_until = job.now + job.settings.heartbeat_timeout_s / 2
        job.settled_at = job.now + job.settings.reconnect_s
        for member in job.absent:
            member.heard_at = job.now

    def disconnected(self, peer: Peer) -> None:
        job = self._job
        self._leaving.discard(peer)
        job.saving.discard(peer)
        if (member := self.by_peer.get(peer)) is None:
            return
        if job.now >= self._forgiving_until:
            silence = job.now - member.heard_at
            silent = silence > job.settings.heartbeat_timeout_s / 2
            self.remove(member, f"silent for {silence:.1f} s" if silent else "connection closed")
            return
        del self.by_peer[peer]
        member.peer, member.heard_at = None, job.now
        job.absent.add(member)
        self.unask(member)

    def expire_absent(self) -> None:
        job = self._job
        for member in sorted(job.absent, key=lambda member: member.order):
            if job.now - member.heard_at >= job.settings.heartbeat_timeout_s:
                self.remove(member, "it did not reconnect")

    def remove(self, member: Member, reason: str) -> None:
        job, cause = self._job, f"{member.name} is gone ({reason})"
        if member.key not in job.members:  # removing another has finished the job
            return
        job.record("death", cause, member.name, warning=True)
        aborts = job.in_quorum(member)
        self._forget(member, cause)
        if aborts:
            job.abort_quorum(cause)

    def _forget(self, member: Member, cause: str) -> None:
        job = self._job
        if member.key not in job.members:
            return
        job.abort_heal(member, cause)
        del job.members[member.key]
        if member.peer is not None:
            del self.by_peer[member.peer]
        was_incumbent = member in job.incumbents
        for members in (job.asking, job.absent, job.incumbents, job.awaited, job.healing):
            members.discard(member)
        job.aside.pop(member, None)
        self.voted(member)
        if was_incumbent and not job.incumbents:
            job.deadline = None
            if job.ending:
                self._finish()
            else:
                job.recall_holders()

    def _finish(self) -> None:
        job = self._job
        job.record("finished", f"the job finished at step {job.step}")
        if job.name:
            job.finished[job.name] = job.latest
        while len(job.finished) > REMEMBERED_JOBS:
            del job.finished[next(iter(job.finished))]
        job.quorum, job.ending, job.inherited, job.saved_step = None, False, False, 0
        job.saving.clear()
        for member in list(job.members.values()):
            if member.profile.job in job.finished:
                job.send(member, Finished(member.profile.job))
                self._forget(member, "the job finished")
        if not job.members:  # else keep the history, to warn of a step backwards
            job.step, job.clean_audit_step, job.latest = 0, 0, None
            job.history.clear()


def _called(job: str) -> str:
    return f"the job {job[:200]!r}" if job else "a job with no FTRT_JOB"


def _taken(owner: str, other: str) -> Refusal:
    return Refusal(
        f"the lighthouse serves {_called(owner)}, and this replica belongs to {_called(other)}: "
        "give each job a lighthouse of its own, and all replicas of one job the same FTRT_JOB"
    )
