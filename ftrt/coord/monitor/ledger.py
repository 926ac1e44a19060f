"""Where a job's time goes: into committed steps, or into losses, each with its cause.

A step lasts from the commit before it to its own. If a fault fell into it, or it took far too long,
what it took beyond a usual step is lost. No loss is ever taken back.
"""

import math
from collections import Counter, deque
from dataclasses import dataclass

from msgspec.structs import replace

from ftrt.coord.machines.job import Event
from ftrt.coord.messages import Roster
from ftrt.coord.monitor.pace import RATE_WINDOW_S, Pace
from ftrt.coord.status import Loss

KEPT_LOSSES = 200
NOTICEABLE_S = 0.05
SPARE_S = 1.0
"""A step is overdue after twice the usual time, and this."""

_GRAVE = ("kill", "death", "retired", "partition", "late", "sick", "bad_batch", "audit", "regress")
"""Listed even if they cost nothing."""
_FAULTS = (*_GRAVE, "blame", "drain", "leave", "stall", "timeout", "wait", "failure", "heal")
_RANKS = {cause: rank for rank, cause in enumerate((*_FAULTS, "pause"))}
"""Of all that happened in a step, the first in this order is charged: the rest follows from it."""
CAUSES = (*_RANKS, "fallback")


@dataclass
class _Step:
    """The step in progress."""

    began: float
    tried: float
    """When its latest attempt began. The time before that is lost."""
    loss: Loss | None = None
    disturbed: bool = False
    rounds: int = 0
    dropped: int = 0
    mended: bool = False


class Ledger:
    def __init__(self, epoch_s: float) -> None:
        """`epoch_s` is the Unix time at which the clock was 0."""
        self.pace = Pace()
        self.committed_s = self.short_handed_s = self.undone_s = 0.0
        self.dropped_steps = self.mended_steps = self.undone_steps = 0
        self.missing: list[tuple[str, Loss]] = []
        """The replicas that the quorum is short of, and why."""
        self._epoch_s = epoch_s
        self._lost_s = 0.0
        self._costs: dict[str, float] = {}
        self._losses: list[Loss] = []
        self._open: _Step | None = None
        self._last_loss: Loss | None = None
        """The step before this one may have committed just after the fault."""
        self._retries: deque[tuple[float, str]] = deque(maxlen=1024)
        self._quorum = self._attempt = self._step = 0
        self._standing = 0
        """How many steps `committed_s` went into."""
        self._roster: Roster | None = None
        self._departures: dict[str, Loss | None] = {}
        """Members of that roster who have gone: None for those that are not missed."""

    # What happens.

    def is_news(self, quorum: int, attempt: int, step: int) -> bool:
        return step != self._step or attempt != self._attempt or quorum != self._quorum

    def notice(self, quorum: int, attempt: int, step: int, now: float, retry: str = "") -> None:
        """`quorum` is 0 while there is none. `retry` is "drop" or "mend", if that is known."""
        if self._open is not None and step > self._step:
            # Replicas train on while the lighthouse is frozen.
            unseen = attempt - self._attempt if quorum == self._quorum else 0
            self._commit(self._open, max(min(unseen, step - self._step), 1), now)
        elif self._open is not None and step < self._step:
            self._fall_back(step, now)
        self._step = step
        if quorum and self._open is None:
            self._open = _Step(now, now)
            self.pace.start(now)
        if self._open is not None and (quorum, attempt) != (self._quorum, self._attempt):
            self._round(self._open, quorum != self._quorum, retry, now)
        self._quorum, self._attempt = quorum, attempt

    def is_retry(self, step: int) -> bool:
        """Whether a round at `step` would not be its first."""
        return self._open is not None and self._open.rounds > 0 and step <= self._step

    def regroup(self, roster: Roster, absentees: int, now: float) -> None:
        """After `notice`. `absentees` were expected for a job's first quorum, and have not come."""
        last, self._roster = self._roster, roster
        departures, self._departures = self._departures, {}
        if last is None:
            if absentees > 0:
                text = f"the job began without {absentees} of its replicas"
                self.missing = [("", self._list(self._loss("late", text, "", now)))] * absentees
            return
        before, after = set(last.keys), set(roster.keys)
        for key, name in zip(last.keys, last.names, strict=True):
            if key not in after:
                loss = departures[name] if name in departures else self._reason_to_miss(name, now)
                self.missing += [(name, loss)] if loss else []
        newcomers = Counter(
            n for k, n in zip(roster.keys, roster.names, strict=True) if k not in before
        )
        still = []
        for name, loss in self.missing:
            if newcomers[name]:
                newcomers[name] -= 1
            else:
                still.append((name, loss))
        self.missing = still[newcomers.total() :]  # a replacement may have another name

    def record(self, event: Event, cause: str) -> None:
        if event.kind == "finished":
            self._finish(event.step, event.at)
            return
        # A step backwards is seen in `notice`, and a partition's end is no warning.
        no_fault = (cause == "regress" and not event.replica) or (
            cause == "partition" and not event.warning
        )
        if cause not in _RANKS or no_fault:
            return
        loss = self._loss(cause, event.text, event.replica, event.at)
        if cause in _GRAVE:
            self._list(loss)
        if cause in ("kill", "death", "retired", "drain", "leave"):
            if self._roster is not None and event.replica in self._roster.names:
                self._departures.setdefault(event.replica, loss if cause in _GRAVE else None)
        elif cause == "heal":  # a replica's return is part of what its absence cost
            loss = next((why for name, why in self.missing if name == event.replica), loss)
        if self._open is not None:
            self._open.disturbed = True
            self._blame(self._open, loss)

    def explain(self, cause: str, text: str, replica: str) -> None:
        """Why the step is slow, in case it turns out to be overdue."""
        if (step := self._open) is not None:
            self._blame(step, self._loss(cause, text, replica, step.began))

    # What it has cost.

    @property
    def is_running(self) -> bool:
        return self._open is not None

    @property
    def drops_in_a_row(self) -> int:
        return self._open.dropped if self._open else 0

    def recent(self, retry: str, now: float) -> int:
        """How many of the latest steps had a "drop", or a "mend"."""
        since = now - max(RATE_WINDOW_S, 10 * self.pace.usual_s)
        return sum(at > since and kind == retry for at, kind in self._retries)

    def since_commit_s(self, now: float) -> float:
        return now - self._open.began if self._open else 0.0

    def is_overdue(self, now: float) -> bool:
        size = len(self._roster.keys) if self._roster else 1
        share_s = self.pace.usual_s * (1 + len(self.missing) / size)
        return self.since_commit_s(now) > 2 * share_s + SPARE_S

    def rates(self, now: float) -> tuple[float, float]:
        """The step in progress is not held against the job until it is overdue."""
        if self._open is None:
            return 0.0, 0.0
        return self.pace.rates(now if self.is_overdue(now) else self._open.began)

    def lost_s(self, now: float) -> float:
        return self._lost_s + self._losing_s(now)

    def costs(self, now: float) -> dict[str, float]:
        costs = dict(self._costs)
        if self._open is not None and (losing_s := self._losing_s(now)):
            cause = self._loss_of(self._open).cause
            costs[cause] = costs.get(cause, 0) + losing_s
        return costs

    def losses(self, now: float) -> list[Loss]:
        shown = {loss: replace(loss) for loss in self._losses}
        for _, loss in self.missing:
            if loss in shown:
                shown[loss].ongoing = True
        if (step := self._open) is not None and (losing_s := self._losing_s(now)):
            loss = self._loss_of(step)
            if loss in shown or losing_s >= NOTICEABLE_S:
                copy = shown.setdefault(loss, replace(loss))
                copy.ongoing = True
                _add(copy, step, losing_s)
        return sorted(shown.values(), key=lambda loss: loss.time)

    # The rules.

    def _losing_s(self, now: float, count: int = 1) -> float:
        if (step := self._open) is None:
            return 0.0
        excess_s = now - step.began - count * self.pace.usual_s
        counts = step.disturbed or (count == 1 and self.is_overdue(now))
        return max(step.tried - step.began, excess_s if counts else 0.0)

    def _round(self, step: _Step, regrouped: bool, retry: str, now: float) -> None:
        if regrouped and not step.rounds and self._last_loss is not None:
            step.disturbed = True
            self._blame(step, self._last_loss)
        if step.rounds and not (step.mended and retry == "mend"):
            self._retries.append((now, retry))
        if step.rounds and retry == "mend":
            step.disturbed = step.mended = True
        elif step.rounds:
            step.disturbed, step.tried = True, now
            if retry == "drop":
                self.dropped_steps += 1
                step.dropped, step.mended = step.dropped + 1, False
        step.rounds += 1

    def _commit(self, step: _Step, count: int, now: float) -> None:
        lost_s = self._settle(step, now, count)
        useful_s = now - step.began - lost_s
        if not step.disturbed or step.tried > step.began or self.pace.usual_s == math.inf:
            self.pace.timed((now - step.tried) / count)
        self.pace.commit(count, now - useful_s, now)
        self.committed_s += useful_s
        self.mended_steps += step.mended
        self._standing += count
        if self.missing and self._roster is not None:
            part_s = useful_s / (len(self._roster.keys) + len(self.missing))
            for _, loss in self.missing:
                loss.short_handed_s += part_s
                self.short_handed_s += part_s
                self._charge(loss.cause, part_s)
        self._open, self._last_loss = _Step(now, now), step.loss if step.disturbed else None

    def _settle(self, step: _Step, now: float, count: int = 1) -> float:
        lost_s = self._losing_s(now, count)
        if lost_s or step.mended:
            loss = self._loss_of(step)
            _add(loss, step, lost_s)
            self._lost_s += lost_s
            self._charge(loss.cause, lost_s)
            if lost_s >= NOTICEABLE_S or step.dropped or step.mended:
                self._list(loss)
        return lost_s

    def _fall_back(self, step: int, now: float) -> None:
        steps = self._step - step
        seen = min(steps, self._standing)
        undone_s = self.committed_s * (seen / self._standing) if seen else 0.0
        text = f"the job went back from step {self._step} to {step}"
        loss = self._list(self._loss("fallback", text, "", now))
        loss.lost_s, loss.undone_steps = undone_s, steps
        self._standing -= seen
        self.committed_s -= undone_s
        self._lost_s += undone_s
        self.undone_s += undone_s
        self.undone_steps += steps
        self._charge("fallback", undone_s)

    def _finish(self, last_step: int, now: float) -> None:
        self.notice(self._quorum, self._attempt, last_step, now)
        if (step := self._open) is not None and (step.dropped or self.is_overdue(now)):
            if step.loss is not None and step.loss.cause == "leave":  # which is no fault now
                step.loss = self._loss("pause", "the replicas took their time to end", "", now)
            self._settle(step, now)
        self._open = self._last_loss = self._roster = None
        self.missing, self._departures = [], {}

    def _blame(self, step: _Step, loss: Loss) -> None:
        if step.loss is None or _RANKS[loss.cause] < _RANKS[step.loss.cause]:
            step.loss = loss

    def _loss_of(self, step: _Step) -> Loss:
        if step.loss is not None:
            return step.loss
        if step.disturbed:
            return self._loss("failure", "a step had to be tried again", "", step.began)
        text = "a step took far longer than usual, and no replica waited for another"
        return self._loss("pause", text, "", step.began)

    def _reason_to_miss(self, name: str, now: float) -> Loss:
        """For a replica that lives, and is not in the new quorum."""
        loss = self._open.loss if self._open else None
        if loss is None or loss.cause not in _GRAVE:
            loss = self._loss("late", f"{name} was left out of the quorum", name, now)
        return self._list(loss)

    def _loss(self, cause: str, text: str, replica: str, at: float) -> Loss:
        return Loss(round(self._epoch_s + at, 3), cause, text, replica, self._step)

    def _list(self, loss: Loss) -> Loss:
        """When the list is full, the cheapest of its older half goes."""
        losses = self._losses
        if loss not in losses:
            losses.append(loss)
        if len(losses) > KEPT_LOSSES:
            older = losses[: KEPT_LOSSES // 2]
            losses.remove(min(older, key=lambda old: old.lost_s + old.short_handed_s))
        return loss

    def _charge(self, cause: str, seconds: float) -> None:
        self._costs[cause] = self._costs.get(cause, 0) + seconds


def _add(loss: Loss, step: _Step, lost_s: float) -> None:
    loss.lost_s += lost_s
    loss.dropped_steps += step.dropped
    loss.mended_steps += step.mended
