"""Notices a replica that offers a loopback address to replicas on other machines."""

import contextlib
import logging

from ftrt import _net
from ftrt.coord.messages import Profile

logger = logging.getLogger("ftrt.lighthouse")


class Reach:
    def __init__(self) -> None:
        self._on_loopback = self._elsewhere = ""

    def hear(self, profile: Profile, is_local: bool) -> None:
        if self._on_loopback and self._elsewhere:
            return
        with contextlib.suppress(ValueError):  # a name, which only the others can resolve
            if _net.is_loopback(_net.split_address(profile.store_address, "")[0]):
                self._on_loopback = profile.name
        if not is_local and profile.name != self._on_loopback:
            self._elsewhere = profile.name
        if self._on_loopback and self._elsewhere:
            logger.warning(
                "%r listens on loopback, which %r cannot reach from another machine: give it "
                "FTRT_HOST, or the lighthouse's address on the network",
                *(self._on_loopback, self._elsewhere),
            )
