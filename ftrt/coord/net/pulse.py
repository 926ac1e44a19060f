"""Which heartbeats go to the lighthouse. ZeroMQ's pings show life, so a crowd can send fewer."""

import math

from ftrt.coord.messages import Heartbeat

PER_SECOND = 250
"""About so many come from a whole job, if the heartbeat timeout allows."""
LONG_WAIT_S = 0.5


class Pulse:
    def __init__(self) -> None:
        self._sent_at, self._waited_long = -math.inf, False
        self._audible_at = -math.inf

    def spoke(self, now: float) -> None:
        """Any other message also shows the lighthouse that Python runs here."""
        self._audible_at = now

    def is_due(self, heartbeat: Heartbeat, replicas: int, timeout_s: float, now: float) -> bool:
        # The lighthouse names whoever is not waiting, so a long wait is news.
        waits_long = heartbeat.blocked_s > LONG_WAIT_S
        early = now - self._sent_at < replicas / PER_SECOND
        if early and now - self._audible_at < timeout_s / 4 and waits_long == self._waited_long:
            return False
        self._sent_at = self._audible_at = now
        self._waited_long = waits_long
        return True
