"""What the lighthouse tells operators about its job."""

import time
from collections import deque

import msgspec

from ftrt.coord.job import Event
from ftrt.coord.lighthouse import Lighthouse
from ftrt.coord.members import Member
from ftrt.coord.messages import Message


class ReplicaStatus(msgspec.Struct):
    replica_id: str
    step: int
    state: str
    job: str
    up_to_date: bool
    last_heartbeat_s: float


class EventStatus(msgspec.Struct):
    time: float
    kind: str
    text: str
    replica_id: str
    warning: bool


class Status(msgspec.Struct):
    replicas: list[ReplicaStatus]
    step: int
    waiting_for: str
    finished_jobs: list[str]
    events: list[EventStatus]


class StatusReply(Message, frozen=True):
    status: Status


class Killed(Message, frozen=True):
    pass


class Observer:
    """Watches a lighthouse from outside its rounds."""

    def __init__(self, lighthouse: Lighthouse) -> None:
        self._lighthouse = lighthouse
        self._events: deque[EventStatus] = deque(maxlen=200)

    def observe(self, events: list[Event], now: float) -> None:
        """Called every tick, with the events since the last one."""
        offset = time.time() - now
        self._events.extend(
            EventStatus(e.at + offset, e.kind, e.text, e.replica, e.warning) for e in events
        )

    def replica_ids(self) -> dict[str, Member]:
        """Each member by its name, made unique where two share one."""
        named: dict[str, Member] = {}
        for member in sorted(self._lighthouse.job.members.values(), key=lambda m: m.order):
            named[f"{member.name}:{member.key[:8]}" if member.name in named else member.name] = (
                member
            )
        return named

    def status(self, now: float) -> Status:
        job = self._lighthouse.job
        replicas = [
            ReplicaStatus(
                replica_id,
                member.ask.version.step if member.ask.version else 0,
                self._state(member),
                member.profile.job,
                member in job.incumbents,
                now - member.heard_at,
            )
            for replica_id, member in self.replica_ids().items()
        ]
        waiting_for = self._lighthouse.rounds.waiting_for().reason
        return Status(replicas, job.step, waiting_for, list(job.finished), list(self._events))

    def _state(self, member: Member) -> str:
        job = self._lighthouse.job
        if member in job.absent:
            return "absent"
        if member in job.healing:
            return "healing"
        return "training" if member in job.incumbents else "waiting"
