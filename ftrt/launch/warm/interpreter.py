"""A spare's process: it imports one rank's libraries, and forks whenever that rank restarts.

Its arguments are a socket to the launcher, the file that lists the imports, and what follows
`python` in the rank's command. Out: warnings, and then `READY`. In: for each restart, a keeper's
socket, stdout and stderr.
"""

import atexit
import contextlib
import gc
import importlib
import os
import pkgutil
import runpy
import signal
import socket
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path

from ftrt._imports import Imports
from ftrt.launch import keeper

READY = b"ready"
_DRIVERS = ("/dev/nvidia-uvm", "/dev/kfd", "/dev/dri/", "/dev/accel")
_RESTARTED_AFTER_FORK = "jemalloc_bg_thd"
_CUDA_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


def main() -> None:
    keeper.prctl(keeper.PR_SET_PDEATHSIG, signal.SIGKILL)
    _, descriptor, listing, *words = sys.argv
    launcher = socket.socket(fileno=int(descriptor))
    _pose_as(words)
    _import_all(Path(listing), launcher)
    gc.freeze()  # or each rank's first collection would copy all these pages
    atexit.register(gc.unfreeze)  # extension modules report what is never collected as a leak
    channel = _fork_on_request(launcher)
    _, variables = keeper.fork_rank(channel)
    os.environ.update(variables)
    _reseed()
    _run(words)


def _pose_as(words: list[str]) -> None:
    """Give the imports the path and the arguments that they would see under the script."""
    if words[0] == "-m":
        sys.argv, first = ["-m", *words[2:]], os.getcwd()
    elif pkgutil.get_importer(words[0]):  # a folder or an archive
        sys.argv, first = list(words), os.path.abspath(words[0])
    else:
        sys.argv, first = list(words), os.path.dirname(os.path.realpath(words[0]))
    sys.path.insert(0, first)


def _import_all(listing: Path, launcher: socket.socket) -> None:
    imports, environment = Imports.read(listing), dict(os.environ)
    os.environ.setdefault(_CUDA_CHECK, "1")  # torch.cuda.is_available() then leaves CUDA unstarted
    if "ftrt.compat" in imports.libraries:  # a library may look for torchft as it loads
        importlib.import_module("ftrt.compat").install()
    for position, name in enumerate(imports.libraries):
        if name in sys.modules:
            continue
        with contextlib.suppress(Exception, SystemExit):  # the script's own import will tell
            importlib.import_module(name)
        if obstacle := _obstacle_to_forking(imports.own):
            launcher.send(f"it leaves out {name}, whose import {obstacle}".encode())
            # An import cannot be undone, so start again without the rest of that package.
            package = name.partition(".")[0]
            imports.libraries[position:] = [
                later for later in imports.libraries[position:] if later.split(".")[0] != package
            ]
            imports.write(listing)
            os.execve(sys.executable, sys.orig_argv, environment)
    if _CUDA_CHECK not in environment:
        os.environ.pop(_CUDA_CHECK, None)


def _obstacle_to_forking(own_modules: list[str]) -> str | None:
    if own := next((name for name in own_modules if name in sys.modules), None):
        return f"loads your module {own}"
    if any(os.path.realpath(file).startswith(_DRIVERS) for file in Path("/proc/self/fd").iterdir()):
        return "opens an accelerator"
    if _has_other_threads():
        if (child := os.fork()) == 0:  # pools that can survive a fork, like OpenBLAS's, stop now
            os._exit(0)
        os.waitpid(child, 0)
        if _has_other_threads():
            return "starts a thread"
    return None


def _has_other_threads() -> bool:
    names = []
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            names.append((thread / "comm").read_text().strip())
    return sum(name != _RESTARTED_AFTER_FORK for name in names) > 1


def _fork_on_request(launcher: socket.socket) -> int:
    """Returns only in a new keeper, with its socket to the launcher."""
    sys.stdout.flush()
    sys.stderr.flush()
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no keeper becomes a zombie
    launcher.send(READY)
    while descriptors := socket.recv_fds(launcher, 1, 3)[1]:
        if os.fork() == 0:
            os.setsid()
            signal.signal(signal.SIGCHLD, on_child)
            launcher.close()
            for target, descriptor in enumerate(descriptors[1:], start=1):
                os.dup2(descriptor, target)
                os.close(descriptor)
            return descriptors[0]
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def _reseed() -> None:
    """These two seed themselves on import, so every restart would draw the same numbers."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _run(words: list[str]) -> None:
    """In the real `__main__`, which pickle and exit handlers need. runpy's public calls fake it."""
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    if words[0] == "-m":
        run_as_main(words[1])
    elif pkgutil.get_importer(words[0]):
        run_as_main("__main__", alter_argv=False)
    else:
        loader = SourceFileLoader("__main__", os.path.abspath(words[0]))
        names = vars(sys.modules["__main__"])
        names.update(__file__=loader.path, __cached__=None, __loader__=loader)
        exec(loader.source_to_code(loader.get_data(loader.path), loader.path), names)
