"""The one way for a replica's ranks to exchange small values. It needs no process group."""

import json
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch.distributed import DistError

from ftrt._torch import c10d
from ftrt.errors import RuntimeTimeoutError

_LONGEST_PAUSE_S = 0.02
_LINGER_S = 2.0


class Ranks:
    def __init__(
        self,
        index: int,
        count: int,
        store: c10d.Store | None,
        has_ended: Callable[[], bool],
        raise_if_ended: Callable[[], None],
    ) -> None:
        self.index, self.count = index, count
        self._store, self._has_ended, self._raise_if_ended = store, has_ended, raise_if_ended
        self._gathers = 0

    def gather(
        self, value: Any, topic: str | None = None, timeout_s: float = math.inf
    ) -> list[Any]:
        """Every rank's value, as JSON carries it. A rank's death ends the wait.

        With no `topic`, all ranks must make their calls in the same order.
        """
        if self._store is None:
            return [value]
        numbered = topic is None
        if numbered:
            self._gathers += 1
            topic = str(self._gathers)
        keys = [f"ranks/{topic}/{index}" for index in range(self.count)]
        self._store.set(keys[self.index], json.dumps(value))
        began = time.monotonic()
        while not self._store.check(keys):
            if self._has_ended() and not self._store.check(keys):  # a rank may post, then leave
                self._raise_if_ended()
            if (waited_s := time.monotonic() - began) > timeout_s:
                raise RuntimeTimeoutError(
                    f"another rank of this replica was over {timeout_s:g} s late"
                )
            time.sleep(min(waited_s / 10, _LONGEST_PAUSE_S))
        values = [json.loads(data) for data in self._store.multi_get(keys)]
        if numbered:
            with suppress(DistError):  # rank 0 may have finished, as in `post`
                # All have come to this gather, so all have read the one before.
                for earlier in (f"{self._gathers - 1}", f"read/{self._gathers - 1}"):
                    self._store.delete_key(f"ranks/{earlier}/{self.index}")
            self.post(None, f"read/{topic}")
        return values

    def post(self, value: Any, topic: str) -> None:
        """Give this rank's part of a `gather`, without waiting for the others'."""
        if self._store is not None:
            with suppress(DistError):  # rank 0 may host the store, and have finished
                self._store.set(f"ranks/{topic}/{self.index}", json.dumps(value))

    def close(self) -> None:
        """Rank 0 may host the store, so it lets the others read the last `gather`'s values."""
        store, self._store = self._store, None
        if store is not None and self.index == 0 and self._gathers:
            with suppress(DistError):
                reads = [f"ranks/read/{self._gathers}/{index}" for index in range(1, self.count)]
                deadline = time.monotonic() + _LINGER_S
                while not store.check(reads) and time.monotonic() < deadline:
                    time.sleep(_LONGEST_PAUSE_S)
