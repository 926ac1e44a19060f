"""Under `--warm`: how a Slurm job whose ranks have died is given the next attempt, by files.

The launcher still decides on every restart, and the job outlives it as any other does.
"""

import contextlib
import json
import os
from pathlib import Path

from ftrt.launch import access
from ftrt.launch.supervisor import Attempt, Exit


def offer(folder: Path, attempt: Attempt, exit: Exit) -> None:
    """In the job: this attempt has ended, and its nodes can take the next."""
    access.write_private(
        _file(folder, attempt, "ended"), json.dumps([exit.code, exit.how]).encode()
    )


def offered(folder: Path, attempt: Attempt) -> Exit:
    return Exit(attempt.replica, *json.loads(_file(folder, attempt, "ended").read_bytes()))


def settle(folder: Path, attempt: Attempt, variables: dict[str, str] | None) -> None:
    """The launcher orders `attempt`, or with None the job withdraws. Only the first counts."""
    order = _file(folder, attempt, "order")
    draft = order.with_name(f".{order.name}.{'withdrawn' if variables is None else 'given'}")
    draft.write_text(json.dumps(variables))
    with contextlib.suppress(FileExistsError):
        os.link(draft, order)
    draft.unlink()


def ordered(folder: Path, attempt: Attempt) -> dict[str, str] | None:
    order = _file(folder, attempt, "order")
    if order.name not in os.listdir(folder):  # a listing makes NFS look again
        return None
    variables: dict[str, str] | None = json.loads(order.read_bytes())
    return variables


def _file(folder: Path, attempt: Attempt, kind: str) -> Path:
    return Path(f"{attempt.stem(folder)}.{kind}")
