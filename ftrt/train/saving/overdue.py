"""Warns when checkpoints have stopped appearing, and has another replica write."""

import logging
import threading
from contextlib import suppress

from ftrt.ckpt.disk.directory import CheckpointDirectory
from ftrt.train.core.runtime import StepRuntime

logger = logging.getLogger("ftrt")

_INTERVALS = 3
"""When a checkpoint falls due, the one before it may still be on its way, but no earlier one."""
_STAND_IN_INTERVALS = 20
"""Then the usual writer gets another chance, or two would write for good after one outage."""


class OverdueWatch:
    def __init__(self, runtime: StepRuntime, directory: CheckpointDirectory, every: int) -> None:
        self._runtime, self._directory, self._every = runtime, directory, every
        self._next_step: int | None = None
        self._thread: threading.Thread | None = None
        self._misses = 0
        """How many looks in a row have found a checkpoint overdue."""
        self._stand_ins, self._until_step = 0, 0

    def calls_on(self, place: int, step: int) -> bool:
        """Whether the replica that is `place` behind the usual writer must write too."""
        return place <= self._stand_ins and step < self._until_step

    def at_step(self, step: int) -> None:
        """It looks in the background, so that a disk that hangs stops no training."""
        if self._next_step is None:
            self._next_step = self._overdue_at(step - 1)
        if step >= self._next_step and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(
                target=self._look, args=(step,), name="ftrt-overdue", daemon=True
            )
            self._thread.start()

    def _overdue_at(self, newest: int) -> int:
        return (newest // self._every + _INTERVALS) * self._every

    def _look(self, step: int) -> None:
        runtime, found = self._runtime, []
        with suppress(OSError):
            found = self._directory.look().checkpoints
        reached = runtime.client.rank.version.step + 1  # the writer may be a step ahead
        newest = max((saved.step for saved in found if saved.step <= reached), default=0)
        self._next_step = self._overdue_at(newest)
        self._misses = self._misses + 1 if step >= self._next_step else 0
        if self._misses:
            self._next_step = self._overdue_at(step)
            self._stand_ins = self._misses
            self._until_step = step + _STAND_IN_INTERVALS * self._every
            state = f"the newest is of step {newest}" if newest else "none can be found"
            logger.warning(
                "%s: a checkpoint is overdue at step %d: with every=%d, %s in %s",
                *(runtime.name, step, self._every, state, self._directory.location),
            )
            problem = f"a checkpoint is overdue: {state}"
            runtime.telemetry.event("error", 0, step, error=problem)
            runtime.client.reporter.unwritten(newest + 1, f"{runtime.name}: {problem}")
