"""Times a rank's batches where they run, without making the host wait for the device."""

import statistics
import time
from collections import deque

import torch

from ftrt.comm import streams

KEPT = 15
ENOUGH = 3

Moment = float | torch.Event


class Stopwatch:
    def __init__(self) -> None:
        self.first_s: float | None = None
        """The very first batch, which may have compiled the model. No median counts it."""
        self._seconds: deque[float] = deque(maxlen=KEPT)
        self._laps: deque[tuple[Moment, Moment]] = deque(maxlen=KEPT)
        self._started: Moment | None = None
        self._stream: torch.Stream | None = None

    def start(self) -> None:
        self._stream = streams.current_stream()
        self._started = self._now()

    def stop(self) -> None:
        if self._started is not None:
            self._laps.append((self._started, self._now()))
            self._started = None

    def median_s(self) -> float:
        """Of the latest batches; 0 until there are enough."""
        while self._laps and (seconds := _between(*self._laps[0])) is not None:
            self._laps.popleft()
            if self.first_s is None:
                self.first_s = seconds
            else:
                self._seconds.append(seconds)
        return statistics.median(self._seconds) if len(self._seconds) >= ENOUGH else 0.0

    def _now(self) -> Moment:
        if self._stream is None:
            return time.perf_counter()
        event = torch.Event(self._stream.device, enable_timing=True)
        event.record(self._stream)
        return event


def _between(start: Moment, end: Moment) -> float | None:
    """None while the device has yet to get there."""
    if isinstance(start, float) or isinstance(end, float):
        assert isinstance(start, float) and isinstance(end, float)
        return end - start
    return max(start.elapsed_time(end), 0.0) / 1000 if end.query() else None
