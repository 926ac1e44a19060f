"""Where a job's time goes: into committed steps, or into setbacks, each with its cause.

A step lasts from the commit before it to its own. If a fault fell into it, or it took far too long,
what it took beyond a usual step is lost, and stays so.
"""

import math
from collections import Counter, deque
from dataclasses import dataclass

from msgspec.structs import replace

from ftrt.coord.machines.job import Event
from ftrt.coord.messages import Roster
from ftrt.coord.monitor.pace import RATE_WINDOW_S, Pace
from ftrt.coord.status import Setback

KEPT_SETBACKS = 200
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
    setback: Setback | None = None
    disturbed: bool = False
    rounds: int = 0
    dropped: int = 0
    mended: bool = False


@dataclass
class _Freeze:
    """Time in which the lighthouse did not run. Replicas may have trained in it, or waited."""

    setback: Setback
    unexplained_s: float
    known_by: float
    """The replicas will have said by then how far they got."""


class Ledger:
    def __init__(self, epoch_s: float) -> None:
        """`epoch_s` is the Unix time at which the clock was 0."""
        self.pace = Pace()
        self.committed_s = self.short_handed_s = self.undone_s = 0.0
        self.dropped_steps = self.mended_steps = self.undone_steps = 0
        self.unlisted = 0
        self.missing: list[tuple[str, Setback]] = []
        """The replicas that the quorum is short of, and why."""
        self._epoch_s = epoch_s
        self._lost_s = 0.0
        self._costs: dict[str, float] = {}
        self._setbacks: list[Setback] = []
        self._open: _Step | None = None
        self._freeze: _Freeze | None = None
        self._last_setback: Setback | None = None
        """The step before this one may have committed just after the fault."""
        self._retries: deque[tuple[float, str]] = deque(maxlen=1024)
        self._quorum = self._attempt = self._step = 0
        self._standing = 0
        """How many steps `committed_s` went into."""
        self._roster: Roster | None = None
        self._names: frozenset[str] = frozenset()
        self._departures: dict[str, Setback | None] = {}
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

    def thaw(self, frozen_s: float, now: float, known_by: float) -> None:
        """That time is set aside, for the steps that turn out to have been trained in it."""
        if (step := self._open) is None:
            return
        step.began, step.tried = step.began + frozen_s, step.tried + frozen_s
        text = f"the lighthouse stood still for {frozen_s:.1f} s"
        freeze = self._freeze or _Freeze(self._setback("stall", text, "", now - frozen_s), 0, 0)
        self._freeze = _Freeze(freeze.setback, freeze.unexplained_s + frozen_s, known_by)

    def reopen(self, ended_at: float) -> None:
        """Before `notice`: what looked like the job's end was a failure."""
        text = "the replicas failed after leaving, and were started again"
        self._open = _Step(ended_at, ended_at, self._setback("failure", text, "", ended_at), True)

    def abandon(self, now: float) -> None:
        """Before `notice`: another job has come. Only after a fault was the wait for it a loss."""
        if (step := self._open) is not None and self._setback_of(step).cause in _GRAVE:
            self._settle(step, now)
        self._close()

    def regroup(self, roster: Roster, absentees: int, now: float) -> None:
        """After `notice`. `absentees` were expected in the first quorum that is seen of a job."""
        last, self._roster, self._names = self._roster, roster, frozenset(roster.names)
        departures, self._departures = self._departures, {}
        if last is None:
            if absentees > 0:
                text = f"{absentees} of the job's replicas never came to this lighthouse"
                self.missing = [("", self._list(self._setback("late", text, "", now)))] * absentees
            return
        before, after = set(last.keys), set(roster.keys)
        for key, name in zip(last.keys, last.names, strict=True):
            if key not in after:
                setback = (
                    departures[name] if name in departures else self._reason_to_miss(name, now)
                )
                self.missing += [(name, setback)] if setback else []
        newcomers = Counter(
            n for k, n in zip(roster.keys, roster.names, strict=True) if k not in before
        )
        still = []
        for name, setback in self.missing:
            if newcomers[name]:
                newcomers[name] -= 1
            else:
                still.append((name, setback))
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
        setback = self._setback(cause, event.text, event.replica, event.at)
        if cause in _GRAVE:
            self._list(setback)
        if cause in ("drain", "leave"):  # also one that had been given up for dead or late
            self.missing = [(name, why) for name, why in self.missing if name != event.replica]
            if event.replica in self._names:
                self._departures[event.replica] = None
        elif cause in ("kill", "death", "retired"):
            if event.replica in self._names:
                self._departures.setdefault(event.replica, setback)
        elif cause == "heal":  # a replica's return is part of what its absence cost
            setback = next((why for name, why in self.missing if name == event.replica), setback)
        if self._open is not None:
            self._open.disturbed = True
            self._blame(self._open, setback)

    def explain(self, cause: str, text: str, replica: str) -> None:
        """Why the step is slow, in case it turns out much longer than usual."""
        if (step := self._open) is not None:
            self._blame(step, self._setback(cause, text, replica, step.began))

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
            cause = self._setback_of(self._open).cause
            costs[cause] = costs.get(cause, 0) + losing_s
        return costs

    def setbacks(self, now: float) -> list[Setback]:
        shown = {setback: replace(setback) for setback in self._setbacks}
        for _, setback in self.missing:
            if setback in shown:
                shown[setback].ongoing = True
        if (step := self._open) is not None and (losing_s := self._losing_s(now)):
            setback = self._setback_of(step)
            if setback in shown or losing_s >= NOTICEABLE_S:
                copy = shown.setdefault(setback, replace(setback))
                copy.ongoing = True
                _add(copy, step, losing_s)
        return sorted(shown.values(), key=lambda setback: setback.time)

    # The rules.

    def _losing_s(self, now: float, count: int = 1) -> float:
        if (step := self._open) is None:
            return 0.0
        excess_s = now - step.began - count * self.pace.usual_s
        explained = step.setback is not None and excess_s > self.pace.long_wait_s
        counts = step.disturbed or explained or (count == 1 and self.is_overdue(now))
        return max(step.tried - step.began, excess_s if counts else 0.0)

    def _round(self, step: _Step, regrouped: bool, retry: str, now: float) -> None:
        if regrouped and not step.rounds and self._last_setback is not None:
            step.disturbed = True
            self._blame(step, self._last_setback)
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
        if (freeze := self._freeze) is not None:
            lacking_s = max(count * self.pace.usual_s - (now - step.tried), 0.0)
            trained_s = min(lacking_s, freeze.unexplained_s)
            step.began, step.tried = step.began - trained_s, step.tried - trained_s
            freeze.unexplained_s -= trained_s
            if now >= freeze.known_by:
                self._settle_freeze()
        lost_s = self._settle(step, now, count)
        useful_s = now - step.began - lost_s
        if not step.disturbed or step.tried > step.began or self.pace.usual_s == math.inf:
            self.pace.timed((now - step.tried) / count)
        self.pace.commit(count, now - useful_s if lost_s > useful_s else step.tried, now)
        self.committed_s += useful_s
        self.mended_steps += step.mended
        self._standing += count
        if self.missing and self._roster is not None:
            part_s = useful_s / (len(self._roster.keys) + len(self.missing))
            for _, setback in self.missing:
                setback.short_handed_s += part_s
                self.short_handed_s += part_s
                self._charge(setback.cause, part_s)
        self._open, self._last_setback = _Step(now, now), step.setback if step.disturbed else None

    def _settle(self, step: _Step, now: float, count: int = 1) -> float:
        lost_s = self._losing_s(now, count)
        if lost_s or step.mended:
            setback = self._setback_of(step)
            _add(setback, step, lost_s)
            self._lost_s += lost_s
            self._charge(setback.cause, lost_s)
            if lost_s >= NOTICEABLE_S or step.dropped or step.mended:
                self._list(setback)
        return lost_s

    def _settle_freeze(self) -> None:
        freeze, self._freeze = self._freeze, None
        if freeze is not None and freeze.unexplained_s >= NOTICEABLE_S:
            self._list(freeze.setback).lost_s = freeze.unexplained_s
            self._lost_s += freeze.unexplained_s
            self._charge(freeze.setback.cause, freeze.unexplained_s)

    def _fall_back(self, step: int, now: float) -> None:
        steps = self._step - step
        seen = min(steps, self._standing)
        undone_s = self.committed_s * (seen / self._standing) if seen else 0.0
        text = f"the job went back from step {self._step} to {step}"
        setback = self._list(self._setback("fallback", text, "", now))
        setback.lost_s, setback.undone_steps = undone_s, steps
        self._standing -= seen
        self.committed_s -= undone_s
        self._lost_s += undone_s
        self.undone_s += undone_s
        self.undone_steps += steps
        self._charge("fallback", undone_s)

    def _finish(self, last_step: int, now: float) -> None:
        self.notice(self._quorum, self._attempt, last_step, now)
        if (step := self._open) is not None and (step.dropped or self.is_overdue(now)):
            if step.setback is not None and step.setback.cause == "leave":  # which is no fault now
                step.setback = self._setback(
                    "pause", "the replicas took their time to end", "", now
                )
            self._settle(step, now)
        self._close()

    def _close(self) -> None:
        self._settle_freeze()
        self._open = self._last_setback = self._roster = None
        self.missing, self._departures = [], {}

    def _blame(self, step: _Step, setback: Setback) -> None:
        if step.setback is None or _RANKS[setback.cause] < _RANKS[step.setback.cause]:
            step.setback = setback

    def _setback_of(self, step: _Step) -> Setback:
        if step.setback is not None:
            return step.setback
        if step.disturbed:
            return self._setback("failure", "a step had to be tried again", "", step.began)
        text = "a step took far longer than usual, and no replica waited for another"
        return self._setback("pause", text, "", step.began)

    def _reason_to_miss(self, name: str, now: float) -> Setback:
        """For a replica that lives, and is not in the new quorum."""
        setback = self._open.setback if self._open else None
        if setback is None or setback.cause not in _GRAVE:
            setback = self._setback("late", f"{name} was left out of the quorum", name, now)
        return self._list(setback)

    def _setback(self, cause: str, text: str, replica: str, at: float) -> Setback:
        return Setback(round(self._epoch_s + at, 3), cause, text, replica, self._step)

    def _list(self, setback: Setback) -> Setback:
        """When the list is full, the cheapest of its older half goes."""
        setbacks = self._setbacks
        if setback not in setbacks:
            setbacks.append(setback)
        if len(setbacks) > KEPT_SETBACKS:
            self.unlisted += 1
            older = setbacks[: KEPT_SETBACKS // 2]
            setbacks.remove(min(older, key=lambda old: old.lost_s + old.short_handed_s))
        return setback

    def _charge(self, cause: str, seconds: float) -> None:
        self._costs[cause] = self._costs.get(cause, 0) + seconds


def _add(setback: Setback, step: _Step, lost_s: float) -> None:
    setback.lost_s += lost_s
    setback.dropped_steps += step.dropped
    setback.mended_steps += step.mended
