"""What replicas report of their work, kept in bounded memory however long the job runs."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from ftrt.coord.messages import MAX_MEANS, Report
from ftrt.coord.status import CheckpointStatus

MAX_POINTS = 400

Point = TypeVar("Point", bound=tuple[Any, ...])
_Mean = tuple[float, int, float, int]
"""A time, a step, a value, and how many reports that is the mean of."""


def thin(points: list[Point], merge: Callable[[Point, Point], Point]) -> None:
    """Merge neighbours, the older the more, so that both the last minute and the whole run show.

    A point starts with its time, and stands for the time since the point before it.
    """
    detail = 0.02
    while len(points) > MAX_POINTS * 3 // 4:
        end = points[-1][0]
        widest, kept = (end - points[0][0]) / 4, points[:2]
        for point in points[2:]:
            if point[0] - kept[-2][0] <= detail * min(end - kept[-2][0], widest):
                kept[-1] = merge(kept[-1], point)
            else:
                kept.append(point)
        points[:] = kept
        detail *= 1.25


def _mean_of(earlier: _Mean, later: _Mean) -> _Mean:
    finite = [point for point in (earlier, later) if math.isfinite(point[2])] or [later]
    count = sum(point[3] for point in finite)
    return later[0], later[1], sum(point[2] * (point[3] / count) for point in finite), count


class Curves:
    def __init__(self) -> None:
        self.latest: Report | None = None
        """The last one that spoke of a step."""
        self.checkpoint: CheckpointStatus | None = None
        self._unwritten: Report | None = None
        """Of the checkpoints that failed, the latest."""
        self._curves: dict[str, list[_Mean]] = {}

    def add_step(self, report: Report, time: float) -> None:
        self.latest = report
        for name, value in report.means:
            points = self._curves[name] = self._curves.pop(name, [])
            points.append((time, report.step, value, 1))
            if len(points) > MAX_POINTS:
                thin(points, _mean_of)
        while len(self._curves) > MAX_MEANS:  # the name that has gone longest without a value
            del self._curves[next(iter(self._curves))]

    def written(self, step: int, time: float) -> None:
        """Writers repeat themselves, for a lighthouse that has restarted."""
        known = self.checkpoint
        if known is None or time > (known.time or 0):
            self.checkpoint = CheckpointStatus(step, time)

    def unwritten(self, report: Report) -> bool:
        """Whether it is news, since every rank repeats its last failure."""
        if self._unwritten is not None and report.step <= self._unwritten.step:
            return False
        self._unwritten = report
        return self.checkpoint is None or report.step >= self.checkpoint.step

    @property
    def checkpoint_failure(self) -> str:
        failed, saved = self._unwritten, self.checkpoint
        return failed.failure if failed and (saved is None or failed.step > saved.step) else ""

    def went_back(self) -> None:
        """The steps whose checkpoints failed will come again."""
        self._unwritten = None

    def new_job(self) -> None:
        self.latest = self.checkpoint = self._unwritten = None

    def resumed(self, step: int, for_all: bool) -> None:
        """`for_all`: no replica holds the state, so there is no newer sound checkpoint."""
        known = self.checkpoint
        if known is None or step > known.step or (for_all and step < known.step):
            self.checkpoint = CheckpointStatus(step, None)

    def shown(self) -> dict[str, list[tuple[float, int, float]]]:
        return {name: [p[:3] for p in points] for name, points in sorted(self._curves.items())}
