"""How fast a job commits steps and samples."""

import bisect
import math
import statistics
from collections import deque

from ftrt.coord.monitor.curves import MAX_POINTS, thin

RATE_WINDOW_S = 10.0
POINT_EVERY_S = 0.5
LONG_WAIT_S = 1.0
_STEPS_TIMED = 9


class Pace:
    def __init__(self) -> None:
        self.steps = 0
        self.usual_s = math.inf
        """How long a step takes when nothing goes wrong."""
        self.points: list[tuple[float, int, float]] = []
        """Times, and the steps and samples committed by then."""
        self._samples = 0.0
        self._step_samples = 0
        """As last reported in this job."""
        self._since, self._steps_before = 0.0, 0
        self._durations: deque[float] = deque(maxlen=_STEPS_TIMED)

    @property
    def long_wait_s(self) -> float:
        """Replicas are always a little apart, and more so in long steps."""
        return max(LONG_WAIT_S, self.usual_s / 4) if self._durations else LONG_WAIT_S

    def start(self, now: float) -> None:
        """A job begins, whose steps need not be like those of the last."""
        self._durations.clear()
        self._since, self._steps_before = now, self.steps
        self.usual_s, self._step_samples = math.inf, 0
        self._mark(now)

    def timed(self, step_s: float) -> None:
        self._durations.append(step_s)
        self.usual_s = statistics.median_low(self._durations)

    def sized(self, step_samples: int) -> None:
        if not self._step_samples:  # the first report can come after the first commits
            self.points = [
                (at, steps, samples + max(steps - self._steps_before, 0) * step_samples)
                for at, steps, samples in self.points
            ]
            self._samples += (self.steps - self._steps_before) * step_samples
        self._step_samples = step_samples

    def commit(self, count: int, began: float, now: float) -> None:
        while count > 1 and len(self.points) > 1 and self.points[-1][0] > began:
            self.points.pop()  # made before it was known that the replicas had trained on
        if began - self.points[-1][0] > POINT_EVERY_S:  # so that lost time shows as a gap
            self._mark(began)
        self.steps += count
        self._samples += count * self._step_samples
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
