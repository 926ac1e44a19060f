"""When to ask Slurm about the jobs. Its controller serves everyone, so a quiet job asks rarely."""

import math
import time

LONGEST_IN_SHORTEST = 30


class Pace:
    def __init__(self, shortest_s: float) -> None:
        self.shortest_s = self._pause_s = shortest_s
        self._asked_at = -math.inf
        self._signs: object = None

    def is_due(self, signs: object) -> bool:
        """`signs` is what can be seen without Slurm. While it stays the same, the pause doubles."""
        if signs != self._signs:
            self._signs, self._pause_s = signs, self.shortest_s
        if (now := time.monotonic()) < self._asked_at + self._pause_s:
            return False
        self._asked_at = now
        self._pause_s = min(2 * self._pause_s, LONGEST_IN_SHORTEST * self.shortest_s)
        return True
