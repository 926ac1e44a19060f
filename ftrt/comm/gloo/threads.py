"""Gloo's threads: how they are scheduled, and whether they are at rest.

When a connection closes in the middle of a payload, Gloo forgets to wake the operation that waits
for it, and that sleeps on until its timeout. Only the kernel can tell this from a busy operation.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

_TASKS = Path("/proc/self/task")
_WORKER = "pt_gloo_runloop"  # runs operations
_SOCKET_LOOP = "gloo_tcp_loop"  # moves bytes; wakes every 10 ms even when there are none
_IDLE_SHARE = 0.02  # of a core


def _thread_ids() -> set[str]:
    try:
        return set(os.listdir(_TASKS))
    except OSError:
        return set()


@contextlib.contextmanager
def starting_patient_threads() -> Iterator[None]:
    """Threads that start in here do not interrupt another when they wake.

    Gloo's socket loop spins while a sender holds the connection's lock. Had it taken that sender's
    core, it would spin for a whole time slice. A policy that the user chose is left alone.
    """
    changed = False
    with contextlib.suppress(OSError):  # some sandboxes know one policy only
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


@contextlib.contextmanager
def naming_socket_loops() -> Iterator[None]:
    """A thread inherits its maker's name, and in torch 2.11 the socket loop takes no other."""
    own_name = Path("/proc/thread-self/comm")
    with contextlib.ExitStack() as afterwards:
        with contextlib.suppress(OSError):
            before = own_name.read_bytes().removesuffix(b"\n")
            own_name.write_text(_SOCKET_LOOP)
            afterwards.callback(own_name.write_bytes, before)
        yield


@dataclass
class Snapshot:
    taken_ns: int = field(default_factory=time.monotonic_ns)
    awake: bool = False
    switches: dict[str, list[str]] = field(default_factory=dict)
    socket_loop_ns: dict[str, int] = field(default_factory=dict)

    def workers_slept_since(self, earlier: "Snapshot") -> bool:
        """False when in doubt."""
        asleep = bool(self.switches) and not self.awake and not earlier.awake
        return asleep and self.switches == earlier.switches

    def sockets_idled_since(self, earlier: "Snapshot") -> bool:
        allowed = (self.taken_ns - earlier.taken_ns) * _IDLE_SHARE
        before = earlier.socket_loop_ns
        return all(ns - before.get(loop, 0) < allowed for loop, ns in self.socket_loop_ns.items())


class GlooThreads:
    """The Gloo threads that start after this is made."""

    def __init__(self, include_older: bool = False) -> None:
        self._older = set() if include_older else _thread_ids()

    def snapshot(self) -> Snapshot:
        found = Snapshot()
        for thread in _thread_ids() - self._older:
            with contextlib.suppress(OSError):
                name, *lines = (_TASKS / thread / "status").read_text("latin-1").splitlines()
                if name.endswith(_WORKER):
                    found.switches[thread] = [line for line in lines if "ctxt_switches" in line]
                    asleep = any(line.startswith("State:\tS") for line in lines)
                    found.awake |= not asleep or not found.switches[thread]
                elif name.endswith(_SOCKET_LOOP):
                    schedule = (_TASKS / thread / "schedstat").read_text()
                    found.socket_loop_ns[thread] = int(schedule.split()[0])
        return found
