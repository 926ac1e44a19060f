"""Under `--warm`, each Slurm task: it runs one rank, and restarts it without leaving the node.

Its arguments are the rank's command. Task 0 leads the others, as node 0 does under `ftrt run`.
"""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

from ftrt import _grace, _hang, _marks, _net
from ftrt.launch import console
from ftrt.launch.local import LocalReplicas
from ftrt.launch.nodes.follower import Follower
from ftrt.launch.nodes.head import Head
from ftrt.launch.options import Care
from ftrt.launch.signals import Signals
from ftrt.launch.slurm import handover
from ftrt.launch.supervisor import LONGEST_BACK_OFF_S, Attempt, Exit

_HOLD_S = 2 * LONGEST_BACK_OFF_S
"""How long the job keeps its nodes for a launcher that may be away."""
_ORDER_CHECK_S = 0.05


def main(command: list[str]) -> int:
    given = os.environ
    attempt = Attempt(int(given["REPLICA_GROUP_ID"]), int(given["TORCHELASTIC_RESTART_COUNT"]))
    address = _net.join_address(given["MASTER_ADDR"], int(given["MASTER_PORT"]))
    place = {name: given[name] for name in ("RANK", "WORLD_SIZE")}
    shape = f"Slurm job {given['SLURM_JOB_ID']}"
    with Signals() as signals:
        local = LocalReplicas(
            command,
            {attempt.replica: [place]},
            Path(given[_marks.VARIABLE]).parent,
            Care(float(given[_grace.VARIABLE]), float(given[_hang.VARIABLE]), warm=True),
            signals.wake,
            lambda replica, rank, descriptor, line: console.write(descriptor, line),
        )
        signal.signal(_hang.SIGNAL, lambda *_: local.abort_all())
        if task := int(place["RANK"]):
            Follower(local, address, task, shape, signals).run()
            return 0  # so that srun's status is task 0's
        head = Head(local, address, int(place["WORLD_SIZE"]), shape, signals)
        exit = _lead(head, attempt, signals)
        head.stop(signal.SIGTERM, signals.is_urgent)
        head.close(exit.status, exit.how)
        return exit.status


def _lead(head: Head, attempt: Attempt, signals: Signals) -> Exit:
    variables: dict[str, str] | None = {}
    while variables is not None:
        console.say(f"attempt {attempt.number} ({head.start(attempt, variables)})")
        while not (exits := head.poll([attempt])):
            if signals.received:
                return head.stop(signals.received[0], signals.is_urgent)[0]
            signals.sleep(head.poll_interval_s)
        variables = None
        if not head.missing() and _may_stay(exits[0], _marks.read(attempt.stem(head.folder))):
            with contextlib.suppress(OSError):
                handover.offer(head.folder, attempt, exits[0])
                attempt = attempt.next()
                variables = _await_order(head, attempt, signals)
    return exits[0]


def _may_stay(exit: Exit, marks: set[_marks.Mark]) -> bool:
    """Only after a plain crash. Nodes on which it hung or got nowhere may be at fault."""
    unplain = {"left", "late", "drained", "dismissed", "hung"}
    return exit.code != 0 and exit.committed and not exit.retired and not marks & unplain


def _await_order(head: Head, attempt: Attempt, signals: Signals) -> dict[str, str] | None:
    deadline = time.monotonic() + _HOLD_S
    while (variables := handover.ordered(head.folder, attempt)) is None:
        if signals.received or time.monotonic() >= deadline:
            handover.settle(head.folder, attempt, None)
            return handover.ordered(head.folder, attempt)  # the launcher may have been quicker
        head.poll([])
        signals.sleep(_ORDER_CHECK_S)
    return variables


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
