"""The lighthouse's picture of its job: who is there, and what has happened.

`Job` holds the data and queues messages. `Membership` and `Rounds` hold the rules that change it.
"""

from collections import deque
from dataclasses import dataclass
from typing import Literal

from ftrt.coord.machines import recovery
from ftrt.coord.machines.members import Member, Peer, TrainingQuorum
from ftrt.coord.messages import (
    Abort,
    Answer,
    Blame,
    Interlude,
    RemarkKind,
    Report,
    Roster,
    ToReplica,
)
from ftrt.coord.version import Version, origin_of

REMEMBERED_STEPS = 4096
FIRST_BACKOFF_S = 0.1
LONGEST_BACKOFF_S = 2.0

EventKind = Literal[
    "join",
    "leave",
    "death",
    "quorum",
    "late",
    "failure",
    "heal",
    "audit",
    "regress",
    "finished",
    "partition",
    "mend",
    "overlap",
    "quota",
    "blame",
    "kill",
    "drain",
    "start",
    "failed",
    "unsaved",
    RemarkKind,
]


@dataclass(frozen=True)
class LighthouseSettings:
    min_replicas: int = 1
    join_timeout_s: float = 60.0
    heartbeat_timeout_s: float = 5.0
    reconnect_s: float = 0.5
    """Time for the replicas of a running job to find a lighthouse that has just (re)started."""


@dataclass(frozen=True)
class Event:
    at: float
    kind: EventKind
    text: str
    replica: str = ""
    warning: bool = False
    step: int = 0
    """The job's. For a leave, the replica's own."""


class Job:
    def __init__(self, settings: LighthouseSettings, incarnation: str, now: float) -> None:
        self.settings = settings
        self.incarnation = incarnation
        """Random; it starts the id of every roster made here."""
        self.origin = origin_of(incarnation)
        self.now = now
        self.outbox: list[tuple[Peer, ToReplica]] = []
        self.events: deque[Event] = deque(maxlen=4 * REMEMBERED_STEPS)
        """Not yet reported. The reader removes them."""
        self.reports: deque[Report] = deque(maxlen=64)
        """Likewise."""

        self.members: dict[str, Member] = {}
        self.asking: set[Member] = set()
        """Members whose ask has no answer yet."""
        self.absent: set[Member] = set()
        """Members that are not connected, but have a heartbeat timeout to come back."""
        self.incumbents: set[Member] = set()
        """The last quorum's living members with valid state. A round waits until one has asked."""
        self.awaited: set[Member] = set()
        """The round waits for them, until `deadline`."""
        self.deadline: float | None = None
        self.healing: set[Member] = set()
        """The round waits for them for as long as the heal makes progress."""
        self.aside: dict[Member, Interlude] = {}
        """Members in an interlude, for whom the round waits with no limit."""
        self.links_in_doubt = False
        """A failure that a broken link could explain has not been looked into yet."""
        self.progress_at = now
        self.heal_s: float | None = None
        """How long the latest joiner took to load the state of a job that had trained."""
        self.settled_at = now + settings.reconnect_s

        self.quorum: TrainingQuorum | None = None
        self.roster_number = 0
        self.step = 0
        """The highest step that the job is known to have reached."""
        self.history: dict[int, int] = {}
        """The hash at each recent step that trained."""
        self.clean_audit_step = 0
        self.latest: Version | None = None
        """The last version that trained."""
        self.ending = False
        """A member left cleanly, and no step has begun since."""
        self.name = ""
        """The `FTRT_JOB` of all members."""
        self.inherited = False
        """The job was training before this lighthouse started."""
        self.saving: set[Peer] = set()
        """Replicas that have drained, and are writing a checkpoint."""
        self.saved_step = 0
        """The newest step that such a replica was told to save."""
        self.finished: dict[str, Version | None] = {}
        """The jobs that have ended, each with the last version that trained."""

    def record(
        self,
        kind: EventKind,
        text: str,
        replica: str = "",
        warning: bool = False,
        step: int | None = None,
    ) -> None:
        step = self.step if step is None else step
        self.events.append(Event(self.now, kind, text, replica, warning, step))

    def send(self, member: Member, message: ToReplica) -> None:
        if member.peer is not None:
            self.outbox.append((member.peer, message))

    def answer(self, member: Member, answer: Answer) -> None:
        self.asking.discard(member)
        member.answer, member.told, member.heal = answer, None, None
        self.send(member, answer)

    def among(self, keys: tuple[str, ...]) -> list[Member]:
        return [self.members[key] for key in keys if key in self.members]

    def new_roster(
        self, members: list[Member], senior: int = 0, quotas: tuple[int, ...] = ()
    ) -> Roster:
        self.roster_number += 1
        return Roster(
            f"{self.incarnation}-{self.roster_number}",
            self.roster_number,
            members[0].profile.store_address,
            tuple(member.key for member in members),
            tuple(member.name for member in members),
            senior,
            quotas,
        )

    def trained(self, version: Version) -> None:
        self.history.pop(version.step, None)
        self.history[version.step] = version.history
        if len(self.history) > REMEMBERED_STEPS:
            del self.history[next(iter(self.history))]
        self.step, self.latest = max(self.step, version.step), version

    def best_holders(self, members: list[Member]) -> list[Member]:
        began_here = self.latest is not None and self.latest.origin == self.origin
        return recovery.best_holders(members, self.origin, self.history if began_here else {})

    def recall_holders(self) -> None:
        """No incumbent is left, but those that the last quorum left out may still hold its step."""
        step = self.latest.step if self.latest else 0
        if step > self.saved_step:
            members = self.members.values()
            self.incumbents = {m for m in members if m.version and m.version.step >= step}
            self.awaited |= self.incumbents - self.asking - self.healing

    def begin_attempt(self, version: Version) -> None:
        if version.step < self.step:
            lost = f"going back from step {self.step} to {version.step}: no replica here has more"
            self.record("regress", lost, warning=True)
            self.history = {s: hashed for s, hashed in self.history.items() if s < version.step}
            self.step, self.clean_audit_step, self.saved_step = version.step, 0, 0
        self.trained(version)

    def in_quorum(self, member: Member) -> bool:
        return self.quorum is not None and member.key in self.quorum.keys

    def abort_quorum(self, cause: str) -> None:
        if self.quorum is not None and not self.quorum.aborted:
            self.quorum.intact, self.quorum.aborted = False, True
            for member in self.among(self.quorum.roster.keys):
                self.send(member, Abort(self.quorum.roster.id, cause))

    def abort_heal(self, member: Member, cause: str) -> list[Member]:
        """Abort the heal of the replicas that would wait for `member`, and return them."""
        heal = member.heal
        if heal is None:
            return []
        busy = [m for m in self.among(heal.keys) if m in self.healing and m.heal is heal]
        donor_waits = any(m.key == heal.keys[0] for m in busy)
        if member.key != heal.keys[0] and not donor_waits:
            return []
        others = [m for m in busy if m is not member]
        for other in others:
            self.send(other, Abort(heal.id, cause))
        return others

    def strike(self, member: Member, blame: str | None) -> None:
        """Count a failure. From the second in a row, leave the member out for a while."""
        member.strikes += 1
        self.links_in_doubt |= blame is not None
        if member.strikes > 1:
            pause = min(FIRST_BACKOFF_S * 2 ** min(member.strikes - 2, 16), LONGEST_BACKOFF_S)
            member.benched_until = self.now + pause
            if blame is not None:
                self.send(member, Blame(blame))
