"""Ends a rank whose training thread is stuck inside a step that the job has left behind.

Heartbeats cannot show that, since they come from another thread. A rank that cannot run this
thread either, because it is frozen or holds the GIL, falls silent, and its launcher ends it.
"""

import contextlib
import faulthandler
import os
import signal
import threading
import time
from collections.abc import Callable

from ftrt import _hang, _marks
from ftrt.coord.messages import Finished
from ftrt.coord.net.admin import fetch_status
from ftrt.coord.status import ReplicaStatus
from ftrt.train.core.client import Client

_STDERR = 2
_FAREWELL_S = 8.0
_LOOK_EVERY_S = 10.0


class Watchdog:
    def __init__(self, client: Client, is_in_step: Callable[[], bool]) -> None:
        self._client, self._is_in_step = client, is_in_step
        self._closed = threading.Event()
        if (limit_s := _hang.read()) is None:
            return
        self._limit_s, self._tick_s = limit_s, min(limit_s / 4, 1.0)
        faulthandler.register(_hang.SIGNAL, _STDERR, chain=True)
        if client.settings.rank == 0:
            _marks.note("name", client.name)
        threading.Thread(target=self._watch, name="ftrt-watchdog", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        if self._client.settings.rank == 0 and not self._has_job_finished():
            _marks.note("last_step", str(self._client.rank.version.step))

    def _watch(self) -> None:
        client = self._client
        place, stuck_s, look_at_s = None, 0.0, 0.0
        while not self._closed.wait(self._tick_s):
            # With no answer it waits for others, and during a heal the progress rises.
            is_own_time = self._is_in_step() and client.rank.answer is not None
            last, place = place, (client.rank.turn, client.link.progress)
            if place != last or not is_own_time:
                stuck_s, look_at_s = 0.0, self._limit_s
                continue
            stuck_s += self._tick_s  # not by the clock, which runs on while a process is frozen
            if self._has_job_finished():
                if stuck_s >= min(self._limit_s, client.settings.timeout_s):
                    self._end(stuck_s)
            elif stuck_s >= look_at_s:
                look_at_s += min(self._limit_s, _LOOK_EVERY_S)
                if self._has_job_moved_on() and place[0] == client.rank.turn:
                    self._end(stuck_s)

    def _has_job_finished(self) -> bool:
        return isinstance(self._client.rank.ended, Finished)

    def _has_job_moved_on(self) -> bool:
        """Until then this replica may hold the only state, or every replica may be as slow."""
        # One step ahead proves nothing: this replica may be about to commit it too.
        beyond = self._client.rank.version.step + 1
        return any(replica.up_to_date and replica.step > beyond for replica in self._replicas())

    def _replicas(self) -> list[ReplicaStatus]:
        with contextlib.suppress(OSError, ValueError):
            if address := self._client.settings.lighthouse_address:
                return fetch_status(address).replicas
        return []

    def _end(self, stuck_s: float) -> None:
        client = self._client
        cause = (
            f"it hung: rank {client.settings.rank} was inside step {client.rank.version.step} "
            f"for {stuck_s:.0f} s, and the job went on without it"
        )
        with contextlib.suppress(OSError):  # not through logging: the stuck thread may hold a lock
            os.write(_STDERR, f"ftrt: {client.name}: {cause}. Its threads:\n".encode())
            faulthandler.dump_traceback(_STDERR)
        farewell = threading.Thread(target=self._say_farewell, args=(cause,), daemon=True)
        farewell.start()
        farewell.join(_FAREWELL_S)
        os.kill(os.getpid(), signal.SIGKILL)
        os._exit(128 + signal.SIGKILL)  # a container's process 1 is immune to its own signals

    def _say_farewell(self, cause: str) -> None:
        """Any of this may block on whatever has stopped the training thread."""
        client = self._client
        _marks.put("hung")
        client.telemetry.event("error", 0, client.rank.version.step, error=cause)
        client.telemetry.close()
        if client.settings.world_size > 1:
            time.sleep(2 * self._tick_s)  # the other ranks dump their stacks too
        client.leave(cause)
        # That is sent in the background, and has no answer.
        while any(replica.replica_id == client.name for replica in self._replicas()):
            time.sleep(0.05)
