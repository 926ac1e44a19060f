"""Who keeps the others waiting: just now, or in step after step.

Rounds show who has yet to ask. Who has yet to reach a collective shows only in the heartbeats,
which say how long each replica has waited in one.
"""

import math
import statistics
from dataclasses import dataclass

from ftrt.coord.machines.job import Job
from ftrt.coord.machines.members import Member, listed
from ftrt.coord.monitor.ledger import Ledger
from ftrt.coord.monitor.pace import RATE_WINDOW_S

SLOW_SHARE = 0.3
SLOW_STEP_S = 0.05
"""A replica is slow if the others wait for that much more of their time, and of each step."""
_LEAST_WATCHED_S = 3.0


@dataclass(frozen=True)
class Holdup:
    members: frozenset[Member]
    seconds: float
    waiting_for: str
    text: str


@dataclass
class _Waits:
    """Sums in which the past fades."""

    at: float
    reported_s: float
    waited_s: float = 0.0
    watched_s: float = 0.0


def all_are_mid_step(job: Job) -> bool:
    """Whether all are busy with the step itself: not waiting, nor in the script's work after it."""
    if job.quorum is None or job.aside or job.healing or not job.incumbents:
        return False
    return job.incumbents.isdisjoint(job.asking) and not any(
        member.heartbeat.blocked_s or member.heartbeat.voted_attempt == job.quorum.attempt
        for member in job.incumbents
    )


class Holdups:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.present: Holdup | None = None
        self.chronic: Holdup | None = None
        """Its `seconds` are those of one step."""
        self._waits: dict[Member, _Waits] = {}

    def waiting_share(self, member: Member) -> float | None:
        waits = self._waits.get(member)
        if waits is None or waits.watched_s < _LEAST_WATCHED_S:
            return None
        return min(max(waits.waited_s / waits.watched_s, 0.0), 1.0)

    def forget(self) -> None:
        """The waits of a fault or a heal say nothing about who is slow."""
        self._waits = {}

    def sample(self, now: float, ledger: Ledger) -> None:
        if ledger.is_overdue(now) or self._job.healing:
            self.forget()
        usual_s = ledger.pace.usual_s if ledger.pace.usual_s < math.inf else 0.0
        self.present = self._find_present(now, ledger)
        self._watch(max(RATE_WINDOW_S / 2, 3 * usual_s))
        self.chronic = self._find_chronic(usual_s)

    def _find_present(self, now: float, ledger: Ledger) -> Holdup | None:
        job = self._job
        members = (job.incumbents | job.awaited) - job.absent
        since = now - job.settings.heartbeat_timeout_s / 2
        if silent := frozenset(m for m in members if m.heard_at < since):
            seconds = now - max(member.heard_at for member in silent)
            reason = f"{listed(silent)}, silent for {seconds:.1f} s"
            return Holdup(silent, seconds, reason, f"the job waits for {reason}: frozen or cut off")
        asking = members & job.asking
        blocked = [member for member in members - asking if member.heartbeat.blocked_s]
        late = frozenset(members.difference(asking, blocked))
        few_are_early = 2 * len(late) > len(members) and not ledger.is_overdue(now)
        if job.healing or job.aside or not late or few_are_early:
            return None
        round_s = max((now - member.asked_at for member in asking), default=0.0)
        collective_s = max((member.heartbeat.blocked_s for member in blocked), default=0.0)
        # A heartbeat may still speak of the step before.
        seconds = min(max(round_s, collective_s), ledger.since_commit_s(now))
        if seconds <= ledger.pace.long_wait_s:
            return None
        if collective_s > round_s:
            reason = f"{listed(late)} to reach a collective of step {job.step}"
        else:
            reason = f"{listed(late)} to ask for step {job.step}"
        return Holdup(late, seconds, reason, f"the others have waited {seconds:.1f} s for {reason}")

    def _watch(self, memory_s: float) -> None:
        job, earlier = self._job, self._waits
        self._waits = {}
        for member in job.incumbents:
            at, reported_s = member.heartbeat_at, member.heartbeat.waited_s
            waits = self._waits[member] = earlier.get(member) or _Waits(at, reported_s)
            if waits.at and at > waits.at:
                fade = math.exp((waits.at - at) / memory_s)
                waits.waited_s = waits.waited_s * fade + reported_s - waits.reported_s
                waits.watched_s = waits.watched_s * fade + at - waits.at
            waits.at, waits.reported_s = at, reported_s

    def _find_chronic(self, usual_s: float) -> Holdup | None:
        shares = {m: s for m in self._waits if (s := self.waiting_share(m)) is not None}
        if len(shares) < 2 or not usual_s:
            return None
        usual = statistics.median_high(shares.values())
        gap = max(SLOW_SHARE, SLOW_STEP_S / usual_s)
        if not (slow := frozenset(m for m, share in shares.items() if usual - share >= gap)):
            return None
        seconds = (usual - min(shares.values())) * usual_s
        text = f"the others wait {seconds:.2f} s of each {usual_s:.2f} s step for {listed(slow)}"
        return Holdup(slow, seconds, listed(slow), text)
