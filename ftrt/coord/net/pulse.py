"""Which heartbeats go to the lighthouse. ZeroMQ's pings show life, so a crowd can send fewer."""

import math

from ftrt.coord.messages import Heartbeat

PER_SECOND = 500
"""About so many come from a whole job, if the heartbeat timeout allows."""
LONG_WAIT_S = 0.5


class Pulse:
    def __init__(self) -> None:
        self._sent_at, self._waited_long = -math.inf, False

    def is_due(self, heartbeat: Heartbeat, replicas: int, timeout_s: float, now: float) -> bool:
        # The lighthouse names whoever is not waiting, so a long wait is news.
        waits_long = heartbeat.blocked_s > LONG_WAIT_S
        gap_s = min(replicas / PER_SECOND, timeout_s / 4)
        if now - self._sent_at < gap_s and waits_long == self._waited_long:
            return False
        self._sent_at, self._waited_long = now, waits_long
        return True
