"""Each replica's row: its state, and its history across restarts."""

from collections import deque
from dataclasses import dataclass, field

from ftrt.coord.custom.assembly import Assembly, Attendee
from ftrt.coord.machines import dealing
from ftrt.coord.machines.job import Event, Job
from ftrt.coord.machines.members import Member
from ftrt.coord.messages import Claim, Compute, Train
from ftrt.coord.monitor import orders
from ftrt.coord.monitor.holdups import Holdups
from ftrt.coord.monitor.orders import Orders, Replica, process_of
from ftrt.coord.monitor.pace import LONG_WAIT_S
from ftrt.coord.status import ReplicaStatus

KEPT_GONE = 1024
KEPT_CHANGES = 128
"""How many changes of state are kept for each replica."""
SHOWN_CHANGES = 16_384
"""How many changes of state a status shows, for all replicas together."""
SHOWN_DATA = 200


@dataclass(eq=False)
class _Track:
    """The history of one replica name, across its restarts."""

    label: str
    replica: Replica | None = None
    process: str = ""
    claim: Claim | None = None
    step: int = 0
    job: str = ""
    heard_at: float = 0.0
    state: str = ""
    since: float = 0.0
    changes: deque[tuple[float, str]] = field(default_factory=lambda: deque(maxlen=KEPT_CHANGES))
    seconds: dict[str, float] = field(default_factory=dict)


class Tracks:
    def __init__(
        self, job: Job, assembly: Assembly, holdups: Holdups, given: Orders, epoch_s: float
    ) -> None:
        self._job, self._assembly, self._holdups, self._orders = job, assembly, holdups, given
        self._epoch_s = epoch_s
        self.endings: dict[str, Event] = {}
        """The deaths and leaves since the last sample."""
        self._living: dict[str, _Track] = {}
        self._gone: dict[str, _Track] = {}
        self._tracks: dict[Replica, _Track] = {}

    def sample(self, now: float) -> None:
        present: list[Replica] = [*self._job.members.values(), *self._assembly.attendees.values()]
        for replica in self._tracks.keys() - present:
            self._lose(replica, now)
        self.endings.clear()
        for replica in present:
            track = self._tracks.get(replica)
            if track is None or (track.label != replica.name and replica.name not in self._living):
                track = self._adopt(replica)
            if isinstance(replica, Member):
                track.claim = replica.ask.claim or track.claim
            else:
                track.process = process_of(replica)
            if (state := self._state(replica, now)) != track.state:
                self._change(track, state, now)
        while len(self._gone) > KEPT_GONE:
            del self._gone[next(iter(self._gone))]

    def find(self, label: str, process: str) -> Replica | None:
        if process:  # whose label may have lost its suffix since
            return next((t.replica for t in self._living.values() if t.process == process), None)
        return self._living[label].replica if label in self._living else None

    def rows(self, now: float) -> tuple[list[ReplicaStatus], list[ReplicaStatus]]:
        """The living, and the gone."""
        shown = max(2, SHOWN_CHANGES // (len(self._living) + len(self._gone) + 1))
        keys = self._job.quorum.roster.keys if self._job.quorum else ()
        places = {key: place for place, key in enumerate(keys)}
        living = [
            self._row(t, shown, places, now) for t in sorted(self._living.values(), key=_order)
        ]
        return living, [self._row(track, shown, places, now) for track in self._gone.values()]

    def _adopt(self, replica: Replica) -> _Track:
        """Where two share a name the newcomer gets a suffix, until the other has gone."""
        if (earlier := self._tracks.get(replica)) is not None:
            del self._living[earlier.label]
        label = replica.name
        while label in self._living:
            label += f":{replica.key[:8] if isinstance(replica, Member) else 'client'}"
        track = self._gone.pop(label, None) or _Track(label)
        track.replica, track.process, track.claim = replica, process_of(replica), None
        self._tracks[replica] = self._living[label] = track
        return track

    def _lose(self, replica: Replica, now: float) -> None:
        track, ending = self._tracks.pop(replica), self.endings.get(replica.name)
        track.step, track.job = _facts(replica)
        if isinstance(replica, Member) and ending is not None and ending.kind == "leave":
            track.step = max(track.step, ending.step)  # it never asks for the step after its last
        track.replica, track.heard_at = None, replica.heard_at
        state = "down" if ending is not None and ending.kind == "death" else "left"
        self._change(track, state, max(ending.at, track.since) if ending else now)
        self._gone[track.label] = self._living.pop(track.label)

    def _change(self, track: _Track, state: str, at: float) -> None:
        if track.state:
            track.seconds[track.state] = track.seconds.get(track.state, 0) + at - track.since
        track.state, track.since = state, at
        track.changes.append((round(self._epoch_s + at, 3), state))

    def _state(self, replica: Replica, now: float) -> str:
        job, holdup = self._job, self._holdups.present
        if isinstance(replica, Attendee):
            inside, asking = replica.name in self._assembly.last, bool(replica.requests)
        elif replica in job.absent:
            return "absent"
        elif replica in job.healing:
            joins = replica.heal is not None and replica.heal.keys[0] != replica.key
            return "healing" if joins else "donating"
        elif (holdup and replica in holdup.members) or self._left_behind_s(replica, now):
            return "lagging"
        else:
            inside, asking = replica in job.incumbents and not holdup, replica in job.asking
        held_up = asking and now - replica.asked_at > LONG_WAIT_S
        return "training" if inside and not held_up else "waiting"

    def _left_behind_s(self, member: Member, now: float) -> float:
        """How long it has been in a step that the job has finished without it."""
        job = self._job
        if member in job.incumbents or member in job.awaited or not job.incumbents:
            return 0.0
        return now - member.asked_at if isinstance(member.answer, Train | Compute) else 0.0

    def _row(self, track: _Track, shown: int, places: dict[str, int], now: float) -> ReplicaStatus:
        replica, assembly = track.replica, self._assembly
        step, job = (track.step, track.job) if replica is None else _facts(replica)
        silence = now - (replica or track).heard_at
        row = ReplicaStatus(track.label, step, track.state, job, False, round(silence, 3), False)
        if isinstance(replica, Member):
            row.up_to_date = replica in self._job.incumbents
            row.can_kill = row.can_drain = replica.peer is not None
            self._add_work(row, replica, track.claim, places.get(replica.key))
            self._add_lag(row, replica, now)
        elif replica is not None:
            row.up_to_date = replica.name in assembly.last and step >= assembly.step
            row.can_kill = replica.managed_by is not None
            data = replica.card.data
            row.data = data if len(data) <= SHOWN_DATA else data[:SHOWN_DATA] + "…"
        row.process = track.process
        if order := self._orders.find(track.process):
            row.note, row.ended = orders.note(order, now), order.outcome == "ended"
        row.timeline = list(track.changes)[-shown:]
        row.seconds = dict(track.seconds)
        row.seconds[track.state] = row.seconds.get(track.state, 0) + now - track.since
        return row

    def _add_work(
        self, row: ReplicaStatus, member: Member, claim: Claim | None, place: int | None
    ) -> None:
        if claim is None:
            return
        row.batch_s = claim.batch_s or None
        if place is not None and (quorum := self._job.quorum) is not None:
            size, quotas = len(quorum.keys), quorum.roster.quotas
            row.quota = len(dealing.batches_of(place, size, claim.usual, quotas))

    def _add_lag(self, row: ReplicaStatus, member: Member, now: float) -> None:
        present, chronic = self._holdups.present, self._holdups.chronic
        if (share := self._holdups.waiting_share(member)) is not None:
            row.waiting_share = round(share, 3)
        if present and member in present.members:
            row.lagging_s = round(present.seconds, 3)
            row.note = f"has kept the job waiting for {present.seconds:.0f} s"
        elif row.state == "lagging":
            row.lagging_s = round(self._left_behind_s(member, now), 3)
            row.note = f"in one step for {row.lagging_s:.0f} s; the job went on without it"
        elif chronic and not present and member in chronic.members:
            row.note = f"slow: the others wait {chronic.seconds:.2f} s a step for it"


def _facts(replica: Replica) -> tuple[int, str]:
    """Its step and its job."""
    if isinstance(replica, Attendee):
        return replica.step, ""
    return replica.ask.version.step if replica.ask.version else 0, replica.profile.job


def _order(track: _Track) -> tuple[str, str]:
    return track.replica.order if isinstance(track.replica, Member) else (track.label, "")
