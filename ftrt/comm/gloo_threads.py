"""Whether Gloo's threads are at rest.

When a connection closes in the middle of a payload, Gloo forgets to wake the operation that waits
for it, and that sleeps on until its timeout. Only the kernel can tell this from a busy operation.
"""

import contextlib
import os
from pathlib import Path

_TASKS = Path("/proc/self/task")


def _thread_ids() -> set[str]:
    try:
        return set(os.listdir(_TASKS))
    except OSError:
        return set()


class GlooThreads:
    """The Gloo threads that start after this is made."""

    def __init__(self, include_older: bool = False) -> None:
        self._older = set() if include_older else _thread_ids()
        self._last: dict[str, list[str]] = {}

    def slept_since_last_asked(self) -> bool:
        """False when in doubt."""
        switches, awake = {}, False
        for thread in _thread_ids() - self._older:
            with contextlib.suppress(OSError):
                name, *lines = (_TASKS / thread / "status").read_text("latin-1").splitlines()
                if "gloo" in name:
                    awake |= not any(line.startswith("State:\tS") for line in lines)
                    switches[thread] = [line for line in lines if "ctxt_switches" in line]
        last, self._last = self._last, {} if awake else switches
        return bool(last) and last == self._last
