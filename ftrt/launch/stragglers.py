"""Ends the replicas that cannot end themselves: frozen, stuck with the GIL, or left over."""

import time
from collections import Counter

from ftrt import _marks
from ftrt.coord.status import Status
from ftrt.launch import console
from ftrt.launch.supervisor import Attempt, Exit, Replicas, Supervisor

_CHECK_S = 1.0
_DYING_S = 10.0
"""A rank that is stuck in a driver may never exit, and its replacement need not wait for that."""


class Stragglers:
    def __init__(self, supervisor: Supervisor, replicas: Replicas) -> None:
        self._supervisor, self._replicas = supervisor, replicas
        self._check_at = 0.0
        self._over_since: float | None = None
        self._dying_since: dict[Attempt, float] = {}

    def end(self, status: Status | None) -> list[Exit]:
        """Gives the exits of those that it has stopped waiting for."""
        supervisor, replicas, now = self._supervisor, self._replicas, time.monotonic()
        if now < self._check_at:
            return []
        self._check_at = now + _CHECK_S
        self._over_since = (self._over_since or now) if supervisor.is_over() else None
        for attempt, why in (self._silent(status) | self._left_over(now)).items():
            if attempt not in self._dying_since:
                console.say(f"replica {attempt.replica} {why}; ending it")
                _marks.put_for(attempt.stem(replicas.folder), "hung")
                self._dying_since[attempt] = now
            replicas.abort(attempt)
        self._dying_since = {
            attempt: self._dying_since.get(attempt, now)
            for attempt in supervisor.running()
            if attempt in self._dying_since or _marks.has(attempt.stem(replicas.folder), "hung")
        }
        undying = [a for a, since in self._dying_since.items() if now - since > _DYING_S]
        for attempt in undying:
            replicas.cancel(attempt)
        return [Exit.killed(attempt.replica).with_marks({"hung"}) for attempt in undying]

    def _silent(self, status: Status | None) -> dict[Attempt, str]:
        job, limit_s = self._supervisor.ledger.job, self._replicas.care.hang_after_s
        rows = [r for r in (*status.replicas, *status.gone) if r.job == job] if status else []
        step = max((row.step for row in rows if row.up_to_date), default=0)
        silent = {
            row.replica_id
            for row in rows
            if row.state != "left" and row.last_heartbeat_s > limit_s and row.step + 1 < step
        }
        if not silent:
            return {}
        folder = self._replicas.folder
        names = {a: _marks.noted(a.stem(folder), "name") for a in self._supervisor.running()}
        bearers = Counter(names.values())
        return {
            attempt: f"has been silent for {limit_s:g} s while the job went on"
            for attempt, name in names.items()
            if name in silent and bearers[name] == 1
        }

    def _left_over(self, now: float) -> dict[Attempt, str]:
        grace_s = self._replicas.care.grace_s
        if self._over_since is None or now - self._over_since < grace_s:
            return {}
        return {
            attempt: f"missed the last step, and still runs {grace_s:g} s after the job's end"
            for attempt in self._supervisor.running()
            if not self._was_there_at_the_end(attempt)
        }

    def _was_there_at_the_end(self, attempt: Attempt) -> bool:
        """If so it may be saving the result, and takes as long as it needs."""
        stem = attempt.stem(self._replicas.folder)
        try:
            marks = _marks.read(stem)
        except OSError:
            return True
        if "left" in marks and "late" not in marks:
            return True
        step = _marks.noted(stem, "last_step")
        return step.isdigit() and self._supervisor.is_at_end(int(step))
