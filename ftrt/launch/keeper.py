"""The parent of one rank, which ends all that the rank started when it or the launcher ends.

It is run by path with `python -I -S`, so it imports the standard library alone. Its argument is a
socket to the launcher. In: the command and its environment, then one byte for each signal to pass
on. Out: a line with the rank's pid, and a line with its exit code. The socket closes when the
launcher dies, however it dies. Under `--warm` a spare forks and calls `fork_rank` instead.
"""

import contextlib
import marshal
import os
import signal
import sys
import threading
from typing import BinaryIO, NoReturn

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
DUMP_STACKS = 62  # as `ftrt._hang.SIGNAL`


def prctl(option: int, value: int) -> None:
    import ctypes

    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def become(command: list[str], environment: dict[str, str]) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(f"cannot run {command[0]!r}: {error.strerror}", file=sys.stderr, flush=True)
    os._exit(127)


def relay_signals(launcher: BinaryIO, rank: int) -> None:
    with contextlib.suppress(OSError):
        while number := launcher.read(1):
            os.kill(rank, number[0])
    with contextlib.suppress(OSError):
        os.kill(rank, signal.SIGKILL)


def children() -> list[int]:
    try:
        with open(f"/proc/self/task/{os.getpid()}/children") as listing:
            return [int(pid) for pid in listing.read().split()]
    except OSError:
        return []


def end_descendants(rank: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(rank, signal.SIGKILL)
    # Those that left the process group become our children as their parents die.
    with contextlib.suppress(OSError):
        while orphans := children():
            for pid in orphans:
                os.kill(pid, signal.SIGKILL)
            os.wait()


def fork_rank(channel: int) -> tuple[list[str], dict[str, str]]:
    """Returns only in the rank's process, with its command and variables."""

    def report(number: int) -> None:
        with contextlib.suppress(OSError):
            os.write(channel, b"%d\n" % number)

    with open(channel, "rb") as launcher:
        try:
            command, environment = marshal.load(launcher)
        except EOFError:
            os._exit(0)
        prctl(PR_SET_CHILD_SUBREAPER, 1)
        if (rank := os.fork()) == 0:
            os.setsid()
            prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            return command, environment
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, DUMP_STACKS):
            signal.signal(number, signal.SIG_IGN)
        report(rank)
        threading.Thread(target=relay_signals, args=(launcher, rank), daemon=True).start()
        while (ended := os.wait())[0] != rank:
            pass
        end_descendants(rank)
        report(os.waitstatus_to_exitcode(ended[1]))
        os._exit(0)  # closing the file would wait for the thread that is reading it


if __name__ == "__main__":
    become(*fork_rank(int(sys.argv[1])))
