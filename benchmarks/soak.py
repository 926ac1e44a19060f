"""A thousand real faults on a DDP job and an HSDP job, which must each equal one plain process."""

import os
import random
import shutil
import signal
import statistics
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

import psutil

from benchmarks import harness
from benchmarks.harness import Row
from tests.soak.conductor import TOLERANCE, Outcome, Soak
from tests.support.jobs import Job, seconds
from tests.support.processes import Processes, listen
from tests.support.waiting import wait_until

JOBS = {"DDP, 4 replicas": (4, 1, 0.7), "HSDP, 3 replicas of 2 ranks": (3, 2, 0.3)}
"""Replicas, ranks, and each job's part of the faults. The jobs run side by side."""
HEARTBEAT_TIMEOUT_S = 1.0

Footprint = tuple[int, int, float]


def footprint(soak: Soak) -> Footprint:
    """Of the replica that is never ended."""
    process, samples = psutil.Process(soak.job.replicas[soak.job.size - 1].ranks[0].pid), []
    for _ in range(15):  # the last group's threads and sockets close in the background
        soak.job.await_everyone()
        samples.append((process.num_fds(), process.num_threads(), process.memory_info().rss))
    descriptors, threads, memory = map(statistics.median, zip(*samples, strict=True))
    return descriptors, threads, memory / 2**20


def is_level(early: Footprint, late: Footprint) -> bool:
    return late[0] <= early[0] and late[1] <= early[1] and late[2] <= early[2] + 16


def soak_one(
    name: str, directory: Path, total: int, seed: int, stop: threading.Event
) -> tuple[Outcome, Row] | None:
    size, ranks, part = JOBS[name]
    count = round(total * part)
    directory.mkdir()
    with Soak(directory, size, ranks, seed) as soak:
        soak.leave_one()  # a donor's first heal starts its server, which is no leak
        for dealt in range(1, count + 1):
            if stop.is_set():
                return None
            soak.strike(dealt)
            if dealt % 25 == 0:
                print(f"{name}: {dealt} faults", flush=True)
            if dealt == count // 4:
                early = footprint(soak)
        # A group that was abandoned while it dialled keeps its threads for some seconds.
        deadline = time.monotonic() + 20
        while not is_level(early, late := footprint(soak)) and time.monotonic() < deadline:
            pass
        shown = "{} descriptors, {} threads, {:.0f} MiB".format
        return soak.finish(), Row(
            f"{name}: one rank's footprint at the end",
            shown(*late),
            f"after {count // 4} faults: {shown(*early)}",
            target="level",
            met=is_level(early, late),
        )


def soak_rows(directory: Path, total: int, seed: int) -> list[Row]:
    """A wrong weight or loss, a hang, or the end of a replica that no fault ended raises."""
    stop = threading.Event()
    with ThreadPoolExecutor(len(JOBS)) as pool:
        runs = {
            name: pool.submit(
                soak_one, name, directory / name.partition(",")[0], total, seed + n, stop
            )
            for n, name in enumerate(JOBS)
        }
        try:
            wait(runs.values(), return_when=FIRST_EXCEPTION)
        finally:
            stop.set()  # after Ctrl-C too, so that each job ends its processes and namespaces
    results = {name: run.result() for name, run in runs.items()}
    rows, hits, dropped, redone = [], Counter(), 0, 0
    for name, (outcome, footprint_row) in results.items():
        hits, dropped = hits + outcome.hits, dropped + outcome.dropped
        redone += outcome.redone
        kinds = ", ".join(f"{count} {kind}" for kind, count in outcome.hits.most_common())
        rows += [
            Row(
                f"{name}: faults that hit",
                f"{outcome.hits.total()}: {kinds}. {outcome.during['mending']} came during a mend "
                f"and {outcome.during['joining']} during a join; {outcome.outages} outages of the "
                "lighthouse besides",
            ),
            Row(
                f"{name}: largest error in the weights, and in {outcome.steps} losses and norms",
                f"{outcome.error:.0e}",
                "one plain process, in float64",
                target=f"≤ {TOLERANCE:.0e}",
                met=outcome.error <= TOLERANCE,
            ),
            footprint_row,
        ]
    ratio = dropped / hits.total()
    measure = "Steps that several replicas dropped, over faults"
    counts = f"{dropped} steps; the job had to begin {redone} anew", f"{hits.total()} faults"
    return [*rows, Row(measure, *counts, f"{ratio:.3f}", "≤ 0.05", ratio <= 0.05)]


def frozen_pause_s(processes: Processes, directory: Path) -> float:
    """The longest of one freeze of each replica."""
    job = Job(processes, directory, heartbeat_timeout_ms=int(HEARTBEAT_TIMEOUT_S * 1000))
    children, pauses_s = job.start_all(4, max_retries=0), []
    for index, child in enumerate(children):
        others = [other for other in range(4) if other != index]
        child.signal(signal.SIGSTOP)
        began = time.monotonic()
        job.await_commit(children[others[0]], others)
        pauses_s.append(time.monotonic() - began)
        child.signal(signal.SIGCONT)
        job.await_commit(child, range(4))
    return max(pauses_s)


def stuck_thread(manager, model):
    if manager.current_step() == 5:
        return lambda: (manager.wait_quorum(), listen())


def stuck_pause_s(processes: Processes, directory: Path, timeout_s: float) -> float:
    job = Job(processes, directory, join_timeout_ms=int(timeout_s * 1000))
    options = {"timeout": seconds(timeout_s), "env": {"FTRT_REPLICAS": 2}}
    survivor, _ = job.start(0, **options), job.start(1, script=stuck_thread, **options)
    wait_until(lambda: len(survivor.told) >= 5)
    began = time.monotonic()
    job.await_commit(survivor, [0])
    return time.monotonic() - began


def outage_speeds(processes: Processes, directory: Path) -> tuple[float, float]:
    """Steps a second with the lighthouse alive, and then dead."""
    job = Job(processes, directory)
    told = job.start_all(2, pace_s=0.005)[0].told

    def speed() -> float:
        since = len(told)
        time.sleep(2)
        return sum(map(bool, told[since:])) / 2

    alive = speed()
    job.lighthouse.kill()
    return alive, speed()


def run(quick: bool = False) -> list[Row]:
    os.environ["OMP_NUM_THREADS"] = "1"
    seed, directory = random.randrange(10**6), Path(tempfile.mkdtemp(prefix="ftrt-soak-"))
    print(f"seed {seed}; if it fails, the logs stay in {directory}", flush=True)
    rows = soak_rows(directory, 100 if quick else 1000, seed)
    with Processes() as processes:
        frozen_s = frozen_pause_s(processes, directory)
    with Processes() as processes:
        stuck_s = stuck_pause_s(processes, directory, 3.0)
    with Processes() as processes:
        alive, dead = outage_speeds(processes, directory)
    shutil.rmtree(directory)
    return [
        *rows,
        Row(
            "Longest pause for a frozen replica",
            f"{frozen_s:.2f} s",
            f"heartbeat timeout {HEARTBEAT_TIMEOUT_S:g} s",
            target="≤ timeout + 0.5 s",
            met=frozen_s <= HEARTBEAT_TIMEOUT_S + 0.5,
        ),
        Row(
            "Pause for a stuck training thread",
            f"{stuck_s:.2f} s",
            "collective and join timeouts 3 s each",
            target="one timeout + 0.5 s",
            met=stuck_s <= 3.5,
        ),
        Row(
            "Steps a second with the lighthouse dead",
            f"{dead:.0f}",
            f"with it alive {alive:.0f}",
            f"{dead / alive:.2f}",
        ),
    ]


if __name__ == "__main__":
    harness.main(run)
