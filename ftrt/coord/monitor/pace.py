"""How fast a job commits steps and samples."""

import bisect
import math
import statistics
from collections import deque

from ftrt.coord.monitor.curves import MAX_POINTS, thin

RATE_WINDOW_S = 10.0
POINT_EVERY_S = 0.5
_STEPS_TIMED = 9


class Pace:
    def __init__(self) -> None:
        self.steps = 0
        self.step_samples = 0
        """The samples of a step, as last reported."""
        self.usual_s = math.inf
        """How long a step takes when nothing goes wrong."""
        self.points: list[tuple[float, int, float]] = []
        """Times, and the steps and samples committed by then."""
        self._samples = 0.0
        self._since = 0.0
        self._durations: deque[float] = deque(maxlen=_STEPS_TIMED)

    def start(self, now: float) -> None:
        """A job begins, whose steps need not be like those of the last."""
        self._durations.clear()
        self._since, self.usual_s = now, math.inf
        self._mark(now)

    def timed(self, step_s: float) -> None:
        self._durations.append(step_s)
        self.usual_s = statistics.median_low(self._durations)

    def commit(self, count: int, began: float, now: float) -> None:
        if began - self.points[-1][0] > POINT_EVERY_S:  # so that lost time shows as a gap
            self._mark(began)
        self.steps += count
        self._samples += count * self.step_samples
        self._mark(now)

    def _mark(self, now: float) -> None:
        points = self.points
        if len(points) > 1 and now - points[-2][0] < POINT_EVERY_S:
            points.pop()
        points.append((now, self.steps, self._samples))
        if len(points) > MAX_POINTS:
            thin(points, lambda earlier, later: later)

    def rates(self, end: float) -> tuple[float, float]:
        """Steps and samples a second, up to `end`."""
        start = max(end - max(RATE_WINDOW_S, 3 * self.usual_s), self._since)
        place = bisect.bisect(self.points, start, key=lambda point: point[0])
        at, steps, samples = self.points[max(place - 1, 0)]
        if end <= at:
            return 0.0, 0.0
        return (self.steps - steps) / (end - at), (self._samples - samples) / (end - at)
