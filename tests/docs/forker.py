"""Makes `ftrt` and `python` start in milliseconds, as forks of a process that has imported torch.

`python -m tests.docs.forker serve` is that process. `forker.py ARGS` acts as `python ARGS`. The
launchers are the real ones, and start their ranks by the route that `--warm` uses.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import os
import runpy
import signal
import socket
import sys
import threading
import traceback

from ftrt.launch import keeper
from ftrt.launch.process import RankProcess

SOCKET = "FORKER_SOCKET"


def _fork(descriptors):
    with socket.socket(fileno=os.dup(int(os.environ[SOCKET]))) as forker:
        socket.send_fds(forker, [b"fork"], descriptors)


def serve(requests):
    """A request is a module to import, which is answered, or the descriptors for a fork."""
    keeper.prctl(keeper.PR_SET_PDEATHSIG, signal.SIGKILL)
    importlib.import_module("ftrt.launch.local").RankProcess = functools.partial(
        RankProcess, fork=_fork
    )
    while True:
        name, descriptors, _, _ = socket.recv_fds(requests, 1000, 3)
        _reap()
        if not descriptors:
            importlib.import_module(name.decode())
            gc.freeze()  # or each fork would copy the whole heap as it collects garbage
            requests.send(name)
        elif os.fork() == 0:
            os.setsid()
            os.dup2(descriptors[1], 1)
            os.dup2(descriptors[2], 2)
            _become(*keeper.fork_rank(descriptors[0]))
        for descriptor in descriptors:
            os.close(descriptor)


def _reap():
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _become(command, environment):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(environment["PWD"])
    code = 0
    try:
        if command[1] == "-m":
            sys.argv = command[2:]
            runpy.run_module(command[2], run_name="__main__", alter_sys=True)
        else:
            sys.argv = command[1:]
            runpy.run_path(command[1], run_name="__main__")
    except SystemExit as exit:
        code = exit.code or 0
    except BaseException:
        traceback.print_exc()
        code = 1
    # As Python's own exit, without the second that it takes to tear torch's modules down.
    threading._shutdown()
    atexit._run_exitfuncs()
    os._exit(code)


def act_as_python(arguments):
    show, ended = functools.partial(os.write, 1), threading.Event()
    process = RankProcess(["python", *arguments], dict(os.environ), show, show, ended.set, _fork)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: process.signal(number))
    ended.wait()
    process.close()
    sys.exit(process.code)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(socket.socket(fileno=int(sys.argv[2])))
    else:
        act_as_python(sys.argv[1:])
