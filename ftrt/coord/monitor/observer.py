"""Watches a lighthouse's machines from outside their rounds, and keeps what operators ask about."""

import dataclasses
from collections import Counter, deque

from ftrt.coord.custom.assembly import Assembly
from ftrt.coord.machines.job import Event
from ftrt.coord.machines.lighthouse import Lighthouse
from ftrt.coord.machines.members import Member, listed
from ftrt.coord.messages import Report, Roster, Train
from ftrt.coord.monitor import health
from ftrt.coord.monitor.curves import Curves
from ftrt.coord.monitor.holdups import Holdups, all_are_mid_step
from ftrt.coord.monitor.ledger import Ledger
from ftrt.coord.monitor.orders import Orders, Replica
from ftrt.coord.monitor.tracks import Tracks
from ftrt.coord.status import EventStatus, Status, launch_of

KEPT_EVENTS = 200
SHOWN_TEXT = 2500


class Observer:
    def __init__(
        self, lighthouse: Lighthouse, assembly: Assembly, now: float, epoch_s: float
    ) -> None:
        """`epoch_s` is the Unix time at which `now` was 0."""
        job = self._job = lighthouse.job
        self._lighthouse, self._assembly = lighthouse, assembly
        self._started, self._epoch_s = now, epoch_s
        self._events: deque[EventStatus] = deque(maxlen=KEPT_EVENTS)
        self._counts: Counter[str] = Counter()
        self._finish: Event | None = None
        """The last job's, until another one connects."""
        self._failure: Event | None = None
        """Likewise: why its launcher gave up."""
        self._roster: Roster | None = None
        self._launch = ""
        """Whose roster that is."""
        self._ended_at: float | None = None
        """When that roster's job finished, if it did."""
        self._awake_at = now
        self._custom_quorum = 0
        self._ledger, self._custom_ledger = Ledger(epoch_s), Ledger(epoch_s)
        self._curves, self._holdups = Curves(), Holdups(job)
        self.orders = Orders(job.settings.heartbeat_timeout_s / 2)
        self.tracks = Tracks(job, assembly, self._holdups, self.orders, epoch_s)

    def notice(self, now: float) -> None:
        """Called after every message, once its events are recorded, so it must be cheap."""
        job, quorum, ledger = self._job, self._job.quorum, self._ledger
        self._wake(now)
        while job.reports:
            self._hear(job.reports.popleft(), now)
        if quorum is None or not ledger.is_news(quorum.roster.number, quorum.attempt, job.step):
            return
        if self._roster is not None and quorum.roster is not self._roster:
            if self._is_another_job():
                ledger.abandon(now)
            elif self._ended_at is not None and job.name and launch_of(job.name) == self._launch:
                ledger.reopen(self._ended_at)
        retry = ""
        if ledger.is_retry(job.step) and not quorum.reported:
            answers = (member.answer for member in job.incumbents)
            retry = "mend" if any(type(a) is Train and a.allotment for a in answers) else "drop"
        ledger.notice(quorum.roster.number, quorum.attempt, job.step, now, retry)
        if quorum.roster is not self._roster:
            self._regroup(quorum.roster, now)

    def _regroup(self, roster: Roster, now: float) -> None:
        job, last = self._job, self._roster
        self._roster, self._launch, self._ended_at = roster, launch_of(job.name), None
        if last is None or last.keys != roster.keys or last.quotas == roster.quotas:
            self._holdups.forget()  # new quotas may or may not end the waits
        expected = max((m.profile.expected_replicas for m in job.incumbents), default=0)
        present = len(roster.keys if job.inherited else job.members)
        self._ledger.regroup(roster, expected - present, now)

    def _is_another_job(self) -> bool:
        """One that resumes from a checkpoint counts as the last job, under whatever name."""
        return self._job.step == 0 and launch_of(self._job.name) != self._launch

    def _wake(self, now: float) -> None:
        timeout_s = self._job.settings.heartbeat_timeout_s
        if (frozen_s := now - self._awake_at) > timeout_s / 2:
            self._ledger.thaw(frozen_s, now, now + timeout_s)
        self._awake_at = max(self._awake_at, now)

    def notice_custom(self, now: float) -> None:
        assembly, ledger = self._assembly, self._custom_ledger
        if not ledger.is_news(assembly.quorum_id, assembly.rounds, assembly.step):
            return
        ledger.notice(assembly.quorum_id, assembly.rounds, assembly.step, now)
        if assembly.quorum_id != self._custom_quorum:
            self._custom_quorum, names = assembly.quorum_id, tuple(assembly.last)
            ledger.regroup(Roster("", assembly.quorum_id, "", names, names), 0, now)

    def record(self, event: Event, custom: bool = False) -> Event:
        """Returns the event as operators should read it."""
        self._wake(event.at)
        if event.kind == "regress" and not event.replica and self._is_another_job():
            event = Event(event.at, "start", "another job starts, from step 0")
            self._curves.new_job()
        cause: str = event.kind
        event = dataclasses.replace(event, text=event.text[:SHOWN_TEXT])
        if event.kind in ("death", "leave"):
            self.tracks.endings[event.replica] = event
            ordered = self.orders.awaited(event.replica)
            if order := next((o for o in ordered if not self._is_here(o.replica)), None):
                event, cause = self.orders.conclude(order, event)
        elif event.kind == "finished":
            self._finish, self._ended_at = event, event.at
        elif event.kind == "failed":
            self._failure = event
        elif event.kind == "join":
            if self._finish is not None:
                self._curves.new_job()
            self._finish = self._failure = None
        elif event.kind == "regress" and not event.replica:
            self._curves.went_back()
        if event.kind not in ("kill", "drain"):  # an order costs nothing until it takes effect
            (self._custom_ledger if custom else self._ledger).record(event, cause)
        self._counts[event.kind] += 1
        self._events.append(
            EventStatus(self._unix(event.at), event.kind, event.text, event.replica, event.warning)
        )
        return event

    def sample(self, now: float) -> None:
        """Bring the timelines up to date. It takes time in proportion to the replicas."""
        ledger, holdups = self._ledger, self._holdups
        self._wake(now)
        holdups.sample(now, ledger)
        self.tracks.sample(now)
        if (holdup := holdups.present) is not None:
            name = min(holdup.members, key=lambda member: member.order).name
            ledger.explain("wait", f"the job waited for {holdup.waiting_for}", name)
        elif self._job.aside:
            text = next(iter(self._job.aside.values())).task.text
            ledger.explain("pause", f"{text} ran between steps", "")
        elif ledger.is_overdue(now) and all_are_mid_step(job := self._job):
            text = f"step {job.step} took far longer than usual in {listed(job.incumbents)}"
            ledger.explain("stall", text, "")

    def status(self, now: float, curves: bool) -> Status:
        job, assembly = self._job, self._assembly
        custom = not job.members and bool(
            assembly.attendees or (assembly.rounds and not job.step and self._finish is None)
        )
        ledger = self._custom_ledger if custom else self._ledger
        living, gone = self.tracks.rows(now)
        asking: list[Replica] = [*job.asking, *assembly.asking]
        quorum_id = job.quorum.roster.number if job.quorum else 0
        status = Status(
            replicas=living,
            step=assembly.step if custom else job.step,
            waiting_for=assembly.waiting_for() if custom else self._reason(),
            finished_jobs=list(job.finished),
            events=list(self._events),
            gone=gone,
            time=self._unix(now),
            started=self._unix(self._started),
            quorum_id=assembly.quorum_id if custom else quorum_id,
            min_replicas=job.settings.min_replicas,
            heartbeat_timeout_s=job.settings.heartbeat_timeout_s,
            waited_s=now - min((replica.asked_at for replica in asking), default=now),
            event_counts=dict(self._counts),
        )
        self._add_costs(status, ledger, now)
        self._add_progress(status, ledger, now, curves)
        if self._finish is not None and not living:
            status.step = self._finish.step
            status.health, status.summary = "finished", self._finish.text
        else:
            status.health, status.summary = health.judge(status, job, ledger, self._holdups, now)
        if self._failure is not None:
            status.health, status.summary = "failed", self._failure.text
        if status.checkpoint_failure and not living:
            status.summary += f"; {status.checkpoint_failure}"
        return status

    def _add_costs(self, status: Status, ledger: Ledger, now: float) -> None:
        status.committed_s, status.lost_s = ledger.committed_s, ledger.lost_s(now)
        if ledger.pace.steps and (total_s := status.committed_s + status.lost_s):
            status.committed_share = status.committed_s / total_s
        status.setbacks, costs = ledger.setbacks(now), ledger.costs(now)
        status.cost_by_cause, status.unlisted_setbacks = costs, ledger.unlisted
        status.fault_cost_s = sum((s for cause, s in costs.items() if cause != "pause"), 0.0)
        status.short_handed_s, status.undone_s = ledger.short_handed_s, ledger.undone_s
        status.dropped_steps, status.mended_steps = ledger.dropped_steps, ledger.mended_steps
        status.undone_steps = ledger.undone_steps

    def _add_progress(self, status: Status, ledger: Ledger, now: float, curves: bool) -> None:
        points, report = ledger.pace.points, self._curves.latest
        status.steps_per_second, samples_per_second = ledger.rates(now)
        status.progress = [(self._unix(at), steps) for at, steps, _ in points]
        status.checkpoint = self._curves.checkpoint
        status.checkpoint_failure = self._curves.checkpoint_failure
        if report is not None:
            status.samples_per_second = samples_per_second
            status.means, status.means_step = dict(report.means), report.step
        if curves:
            status.curves = self._curves.shown()
            status.samples = [(self._unix(at), count) for at, _, count in points if report]

    def _hear(self, report: Report, now: float) -> None:
        if report.of == "step":
            self._curves.add_step(report, self._unix(now))
            self._ledger.pace.sized(report.samples)
        elif report.failure:
            if self._curves.unwritten(report):
                self._job.record("unsaved", report.failure, warning=True)
        elif report.of == "checkpoint":
            self._curves.written(report.step, self._unix(now - report.age_s))
        else:
            self._curves.resumed(report.step, for_all=not self._job.incumbents)

    def _is_here(self, replica: Replica) -> bool:
        if isinstance(replica, Member):
            return self._job.members.get(replica.key) is replica
        return self._assembly.attendees.get(replica.name) is replica

    def _reason(self) -> str:
        waiting, holdup = self._lighthouse.rounds.waiting_for(), self._holdups.present
        return waiting.reason if waiting.starved or holdup is None else holdup.waiting_for

    def _unix(self, at: float) -> float:
        return round(self._epoch_s + at, 3)
