"""Reconfiguring a group of two, in the process and in a subprocess, beside torchft.

For BabyGloo, ftrt forks the subprocess from one that has imported torch. torchft starts a new
interpreter each time. Each library's first start is left out.
"""

import contextlib
import functools
import importlib
import itertools
import math
import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta

from benchmarks import harness
from benchmarks.harness import Row

LIBRARIES = ("ftrt", "torchft")
CALLS = 200
PATIENCE_SECONDS = 25


def worker(library: str, rank: int) -> None:
    """Answers each line, "GROUP ADDRESS" or "GROUP allreduce", with the seconds it took."""
    import torch

    module = importlib.import_module("ftrt.comm" if library == "ftrt" else "torchft.process_group")
    group = functools.cache(lambda name: getattr(module, name)(timeout=timedelta(seconds=60)))
    options = torch.distributed.AllreduceOptions()
    used = set()

    def configure(pg, address: str) -> None:
        if library == "ftrt":
            pg.configure(address, f"replica{rank}", rank, 2)
        else:
            pg.set_rank_info(f"replica{rank}", 0, 1)
            module.reconfigure_with_store(pg, address, rank, 2)

    def allreduce(pg) -> None:
        tensor = torch.ones(16)
        pg.allreduce([tensor], options).wait()
        assert tensor[0] == 2

    for line in sys.stdin:
        name, request = line.split()
        used.add(pg := group(name))
        start = time.perf_counter()
        if request == "allreduce":
            for _ in range(CALLS):
                allreduce(pg)
        else:
            configure(pg, request)
            allreduce(pg)
        print("seconds", time.perf_counter() - start, flush=True)
    for pg in used:
        pg.shutdown()


def kill(pair: list[subprocess.Popen]) -> None:
    for process in pair:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def ask(pair: list[subprocess.Popen], line: str) -> float:
    """The slower rank's time, or infinity from a pair that has hung or died."""
    if any(process.poll() is not None for process in pair):
        return math.inf
    for process in pair:
        print(line, file=process.stdin, flush=True)
    watchdog = threading.Timer(PATIENCE_SECONDS, kill, [pair])
    watchdog.start()
    answers = [next((a for a in p.stdout if a.startswith("seconds ")), "no inf") for p in pair]
    watchdog.cancel()
    return max(float(answer.split()[1]) for answer in answers)


def run(quick: bool = False) -> list[Row]:
    from ftrt.comm.store import serve_store

    _store, address = serve_store("127.0.0.1")
    prefixes = itertools.count()
    with contextlib.ExitStack() as stack:

        def start(library: str, rank: int) -> subprocess.Popen:
            command = [sys.executable, "-m", "benchmarks.reconfigure", "worker", library, str(rank)]
            environment = harness.environment(library) | {"GLOO_SOCKET_IFNAME": "lo"}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            pipes["start_new_session"] = True
            if library == "torchft":  # its children print a traceback at every reconfiguration
                pipes["stderr"] = subprocess.DEVNULL
            return stack.enter_context(subprocess.Popen(command, env=environment, **pipes))

        pairs = {library: [start(library, rank) for rank in range(2)] for library in LIBRARIES}

        def configure(library: str, name: str) -> float:
            return ask(pairs[library], f"{name} {address}/{next(prefixes)}")

        def allreduce(library: str, name: str) -> float:
            return ask(pairs[library], f"{name} allreduce") / CALLS

        def row(measure: str, sample, name: str, samples: int, target: int | None = None) -> Row:
            samplers = {library: functools.partial(sample, library, name) for library in LIBRARIES}
            harness.paired(samplers, 1)  # the first starts interpreters and opens connections
            ours, theirs = harness.paired(samplers, samples).values()
            if math.isinf(ours):
                raise RuntimeError(f"{measure}: ftrt gave no answer")
            if math.isinf(theirs):
                silent = f"torchft gave no answer in {PATIENCE_SECONDS} s"
                return Row(measure, f"{ours * 1000:.2f} ms", silent, "not measured")
            return Row(
                measure,
                f"{ours * 1000:.2f} ms",
                f"torchft {theirs * 1000:.2f} ms",
                f"{theirs / ours:.2f}x as fast",
                f"at least {target}x" if target else "",
                theirs / ours >= target if target else None,
            )

        what = "and run a first allreduce, 2 ranks"
        many, few = (7, 2) if quick else (41, 7)
        return [
            row(f"Reconfigure Gloo {what}", configure, "ProcessGroupGloo", many),
            row("A 64-byte allreduce on Gloo, 2 ranks", allreduce, "ProcessGroupGloo", few),
            row(f"Reconfigure BabyGloo {what}", configure, "ProcessGroupBabyGloo", few, target=10),
            row("A 64-byte allreduce on BabyGloo, 2 ranks", allreduce, "ProcessGroupBabyGloo", few),
        ]


if __name__ == "__main__":
    if sys.argv[1:2] == ["worker"]:
        worker(sys.argv[2], int(sys.argv[3]))
    else:
        harness.main(run)
