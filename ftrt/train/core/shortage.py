"""Waiting while there are too few replicas, and giving up in all ranks together."""

import logging
import time

from ftrt.train.core.attempt import Attempt
from ftrt.train.core.client import Client, QuorumTimeoutError
from ftrt.train.core.ranks import Ranks

logger = logging.getLogger("ftrt")

PAUSE_S = 0.25
_MEETING_S = 10.0


class Shortage:
    def __init__(self, client: Client, ranks: Ranks) -> None:
        self._client, self._ranks = client, ranks
        self._since: float | None = None

    def wait_after(self, last: Attempt) -> None:
        """Steps under `min_replica_size` are dropped, slowly, until the quorum timeout."""
        if not last.too_few:
            self._since = None
            return
        name, settings, now = self._client.name, self._client.settings, time.monotonic()
        self._since = self._since or now
        expired = (waited_s := now - self._since) >= settings.quorum_timeout_s
        problem = (
            f"{name}: no step for {waited_s:.1f} s: {last.contributors} replicas are training, "
            f"and min_replica_size is {settings.min_replica_size}"
        )
        if settings.as_torchft:
            if expired:
                self._since = None
                logger.warning("%s. As under torchft, it waits until more come", problem)
        elif any(self._ask_ranks(expired, "expired") or [expired]):
            self._since = None
            raise QuorumTimeoutError(problem)
        time.sleep(PAUSE_S)

    def all_ranks_can_save(self) -> bool:
        """After a `QuorumTimeoutError`, whose cause may also be that one of them is gone."""
        if self._ranks.index and not self._client.link.connected:  # rank 0 may host the store
            return False
        return all(self._ask_ranks(self._client.rank.valid, "valid") or [False])

    def _ask_ranks(self, own: bool, question: str) -> list[bool] | None:
        try:
            return self._ranks.gather(own, f"{question}/{self._client.rank.turn}", _MEETING_S)
        except RuntimeError:  # a rank is late, or gone
            return None
