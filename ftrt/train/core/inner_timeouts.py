"""Keeps a replica's own process groups from timing out while ftrt waits for another replica.

A stalled replica can hold one rank in a reduction for the Manager's whole timeout, while the other
ranks wait for that rank in a collective of their own. A timeout there would end a healthy replica.
"""

from datetime import timedelta

from ftrt._torch import backends, world
from ftrt.coord.net.link import Link
from ftrt.train.core.interface import Participant
from ftrt.train.core.settings import Settings

MARGIN_S = 5.0
"""For the rank to abort its reduction and catch up."""


class InnerTimeouts(Participant):
    def __init__(self, settings: Settings, link: Link) -> None:
        self._settings, self._link = settings, link
        self._needed = timedelta(seconds=settings.timeout_s + MARGIN_S)
        self._told = settings.rank != 0

    def at_boundary(self) -> None:
        """At each one, since trainers shorten their timeouts once start-up is over."""
        for backend in world.own_backends():
            timeout = backends.timeout_of(backend)
            if timeout is not None and timeout < self._needed:
                backends.set_timeout(backend, self._needed)
                self._tell(timeout.total_seconds())

    def _tell(self, own_s: float) -> None:
        manager_s = self._settings.timeout_s
        if own_s < manager_s and not self._told:
            self._told = True
            self._link.remark(
                "timeout",
                f"the timeout of its own process group, {own_s:g} s, is shorter than the "
                f"Manager's, {manager_s:g} s, so a stalled replica could end this one. It is now "
                f"{self._needed.total_seconds():g} s; to fail sooner, lower the Manager's timeout=",
            )
