"""What a replica tells its launcher beyond an exit status: small files, one set per attempt."""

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
    "hung",  # it was ended for being stuck
    "bad_batch",  # it stopped at a batch that would fail after a restart too
    "committed",  # it committed a step
    "left",  # its script was done with training, with no error
    "drained",  # it was asked to leave
    "dismissed",  # it was an operator who asked
    "chosen",  # after the last step, `participating_rank()` told it 0
    "passed_over",  # or something else
    "stopping",  # the launcher's, for a Manager that is made after its SIGTERM
]
Note = Literal[
    "name",  # what the lighthouse calls it
    "last_step",  # its step when its Manager shut down, unless the job had finished without it
]


def put(mark: Mark) -> None:
    if stem := os.environ.get(VARIABLE):
        _touch_once(f"{stem}.{mark}")
        if mark == "committed":
            _imports.record_once()


def note(key: Note, text: str) -> None:
    if stem := os.environ.get(VARIABLE):
        with contextlib.suppress(OSError):
            Path(f"{stem}.{key}").write_bytes(os.fsencode(text))


def noted(stem: Path, key: Note) -> str:
    try:
        return os.fsdecode(Path(f"{stem}.{key}").read_bytes())
    except OSError:
        return ""


def put_for(stem: Path, mark: Mark) -> None:
    """In a launcher."""
    with contextlib.suppress(OSError):
        Path(f"{stem}.{mark}").touch()


def has(stem: Path, mark: Mark) -> bool:
    """Cheaper than `read`, but NFS may take a minute to show a new mark."""
    return os.path.exists(f"{stem}.{mark}")


def prepare_sigterm(stem: Path) -> bool:
    """In a launcher. False if the replica is draining: a second signal would cut that short."""
    put_for(stem, "stopping")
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
