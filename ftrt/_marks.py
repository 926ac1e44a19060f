"""What a replica tells its launcher beyond an exit status: empty files, one set per attempt."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Literal, get_args

from ftrt import _imports

VARIABLE = "FTRT_MARKS"
"""Holds the path that the attempt's marks begin with. Only our launchers set it."""

Mark = Literal[
    "late",  # it got `JobFinished`
    "retired",  # it got `Retired`
    "committed",  # it committed a step
    "left",  # its script was done with training, with no error
    "drained",  # it was asked to leave
    "dismissed",  # it was an operator who asked
    "chosen",  # after the last step, `participating_rank()` told it 0
    "passed_over",  # or something else
    "stopping",  # the launcher's, for a Manager that is made after its SIGTERM
]


def put(mark: Mark) -> None:
    if stem := os.environ.get(VARIABLE):
        _touch_once(f"{stem}.{mark}")
        if mark == "committed":
            _imports.record_once()


def prepare_sigterm(stem: Path) -> bool:
    """In a launcher. False if the replica is draining: a second signal would cut that short."""
    _touch_once(f"{stem}.stopping")
    with contextlib.suppress(OSError):
        return "drained" not in read(stem)
    return True


def launcher_is_stopping() -> bool:
    with contextlib.suppress(OSError):
        return VARIABLE in os.environ and "stopping" in read(Path(os.environ[VARIABLE]))
    return False


def read(stem: Path) -> set[Mark]:
    try:  # a listing makes NFS look again, where it might remember that a file was absent
        names = os.listdir(stem.parent)
    except FileNotFoundError:
        return set()
    return {mark for mark in get_args(Mark) if f"{stem.name}.{mark}" in names}


@functools.cache
def _touch_once(path: str) -> None:
    with contextlib.suppress(OSError):
        Path(path).touch()
