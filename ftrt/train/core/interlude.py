"""Does this replica's parts of the work between two steps, with all of its ranks."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ftrt.coord.messages import Deal, Fault, Outcome, Task
from ftrt.errors import RuntimeTimeoutError, describe
from ftrt.train.core.client import Client
from ftrt.train.core.ranks import Ranks

logger = logging.getLogger("ftrt")

Work = Callable[[list[int]], list[Any]]
"""Does some parts in one rank, and gives a result for each that JSON can carry."""
Merge = Callable[[list[Any]], str]
"""Makes one part's result from those of the replica's ranks."""

_CHECK_S = 0.1


def call_of(fn: object, caller: FrameType) -> tuple[str, int, str]:
    """Tells calls at one step apart: a replica that leaves its loop early skips some."""
    name = getattr(fn, "__qualname__", type(fn).__qualname__)
    return caller.f_code.co_qualname, caller.f_lineno, name


class Interlude:
    def __init__(self, client: Client, ranks: Ranks, task: Task) -> None:
        self._client, self._ranks, self._task = client, ranks, task
        self._results: dict[int, str] = {}
        self._error: Exception | None = None
        if client.rank.sick:  # it leaves the work to the others
            self._error = RuntimeError(f"{client.name} is sick, and has yet to be healed")

    def run(self, work: Work, merge: Merge) -> list[str]:
        """Every part's result, whichever replica did it."""
        ranks = self._ranks
        try:
            while True:
                kind, value = ranks.gather(self._next() if ranks.index == 0 else None)[0]
                if kind != "parts":
                    break
                self._do(value, work, merge)
        finally:
            with self._client.link as rank:
                rank.interlude.end()
        if kind == "timeout":
            raise RuntimeTimeoutError(value)
        if kind == "error":
            raise self._error or RuntimeError(value)
        return list(value)

    def _do(self, parts: list[int], work: Work, merge: Merge) -> None:
        client, error = self._client, None
        try:
            own = {"results": work(parts)}
        except Exception as raised:
            error, own = raised, {"error": describe(raised)}  # type: ignore[dict-item]
        try:
            # After an error, the other ranks may be waiting for this one in a collective.
            given = self._ranks.gather(own, None, client.settings.timeout_s if error else math.inf)
        except TimeoutError as late:
            client.give_up(error or late)
        try:
            self._results.update(zip(parts, _merged(given, merge), strict=True))
        except Exception as raised:
            self._error = error or raised
            logger.warning(
                "%s: %s failed here, so another replica tries: %s",
                *(client.name, self._task.text, describe(self._error)),
            )

    def _next(self) -> tuple[str, object]:
        client, link = self._client, self._client.link
        cause = Fault.of("own", describe(self._error)).cause if self._error else None
        with link as rank:
            rank.interlude.report(self._task, self._results, cause)
        limit_s, away_s, checked = client.settings.quorum_timeout_s, 0.0, time.monotonic()
        while not link.wait(lambda: rank.interlude.reply or rank.ended, _CHECK_S):
            # Capped, because time during which this process was frozen is nobody's absence.
            now = time.monotonic()
            away_s, checked = 0 if link.connected else away_s + min(now - checked, 1.0), now
            if away_s >= limit_s:
                waited = f"{self._task.text} needs the lighthouse, unreachable for {away_s:.1f} s"
                return "timeout", f"{client.name}: {waited}"
        if (reply := rank.interlude.reply) is None:
            client.raise_if_ended()
        if isinstance(reply, Deal):
            return "parts", list(reply.parts)
        assert isinstance(reply, Outcome)
        return ("results", reply.results) if reply.error is None else ("error", reply.error)


def _merged(given: list[dict[str, Any]], merge: Merge) -> Iterator[str]:
    for rank, said in enumerate(given):
        if "error" in said:
            raise RuntimeError(f"rank {rank} raised {said['error']}")
    for results in zip(*(said["results"] for said in given), strict=True):
        yield merge(list(results))
