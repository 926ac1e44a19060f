"""Random kills, freezes and lighthouse restarts on four real replicas, checked to the last bit."""

import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks import harness
from benchmarks.harness import Row
from tests.support.jobs import Job, seconds
from tests.support.processes import Processes, listen
from tests.support.waiting import wait_until

REPLICAS = 4
HEARTBEAT_TIMEOUT_S = 1.0
FAULTS = ["kill"] * 5 + ["kill two", "freeze", "freeze", "restart lighthouse", "freeze lighthouse"]


class Soak:
    """Replica 0 is never killed, so that a leak has the whole run to show in it."""

    def __init__(self, job: Job, seed: int) -> None:
        self.job, self.random = job, random.Random(seed)
        self.children = job.start_all(REPLICAS, max_retries=0)
        self.frozen_pauses_s: list[float] = []

    def inject(self, fault: str) -> None:
        job, choose = self.job, self.random
        time.sleep(choose.uniform(0, 0.02))  # any phase of a step
        if fault.startswith("kill"):
            victims = choose.sample(range(1, REPLICAS), 2 if fault == "kill two" else 1)
            for index in victims:
                self.children[index].signal(choose.choice([signal.SIGKILL, signal.SIGTERM]))
                self.children[index] = job.start(index, max_retries=0)
                time.sleep(choose.uniform(0, 0.3))  # the next death may hit this one's heal
        elif fault == "freeze":
            index = choose.randrange(REPLICAS)
            others = [other for other in range(REPLICAS) if other != index]
            self.children[index].signal(signal.SIGSTOP)
            began = time.monotonic()
            job.await_commit(self.children[others[0]], others)
            self.frozen_pauses_s.append(time.monotonic() - began)
            self.children[index].signal(signal.SIGCONT)
        elif fault == "restart lighthouse":
            job.lighthouse.kill()
            time.sleep(choose.uniform(0, 0.2))
            job.start_lighthouse()
        else:
            job.lighthouse.signal(signal.SIGSTOP)
            time.sleep(choose.uniform(0.3, 1.6) * HEARTBEAT_TIMEOUT_S)
            job.lighthouse.signal(signal.SIGCONT)
        for child in self.children:
            job.await_commit(child, range(REPLICAS))

    def footprint(self) -> tuple[int, int, float]:
        process = psutil.Process(self.children[0].pid)
        samples = []
        for _ in range(10):  # the last group's threads and sockets close in the background
            self.job.await_commit(self.children[0], range(REPLICAS), times=3)
            samples.append((process.num_fds(), process.num_threads(), process.memory_info().rss))
        descriptors, threads, memory = map(min, zip(*samples, strict=True))
        return descriptors, threads, memory / 2**20


def is_level(early: tuple, late: tuple) -> bool:
    return late[0] <= early[0] and late[1] <= early[1] and late[2] <= early[2] + 16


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


def outage_speed(processes: Processes, directory: Path) -> float:
    """Steps a second with the lighthouse dead, over those with it alive."""
    job = Job(processes, directory)
    told = job.start_all(2, pace_s=0.005)[0].told

    def count() -> int:
        since = len(told)
        time.sleep(2)
        return sum(map(bool, told[since:]))

    alive = count()
    job.lighthouse.kill()
    return count() / alive


def run(quick: bool = False) -> list[Row]:
    os.environ["OMP_NUM_THREADS"] = "1"
    total, seed = 20 if quick else 200, random.randrange(10**6)
    print(f"seed {seed}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        with Processes() as processes:
            heartbeat_ms = int(HEARTBEAT_TIMEOUT_S * 1000)
            job = Job(processes, Path(name), min_replicas=2, heartbeat_timeout_ms=heartbeat_ms)
            soak = Soak(job, seed)
            faults = soak.random.choices(FAULTS, k=total)
            for count, fault in enumerate(faults):
                if count == total // 4:
                    early = soak.footprint()
                soak.inject(fault)
            # A group abandoned in mid-payload keeps Gloo's threads until its 60 s timeout.
            deadline = time.monotonic() + 75
            while not is_level(early, late := soak.footprint()) and time.monotonic() < deadline:
                pass
            steps = len(job.finish(soak.children)["contributors"])
        with Processes() as processes:
            stuck_s = stuck_pause_s(processes, Path(name), 3.0)
        with Processes() as processes:
            speed = outage_speed(processes, Path(name))
    kinds = ", ".join(f"{count} {fault}" for fault, count in Counter(faults).most_common())
    frozen_s = max(soak.frozen_pauses_s, default=0.0)
    shown = "{} descriptors, {} threads, {:.0f} MiB".format
    # A divergence, a hang or a survivor's exit has raised by now.
    return [
        Row(f"Faults: {kinds}", f"{steps} steps, bit-identical, equal to one process"),
        Row(
            "One replica's footprint at the end",
            shown(*late),
            f"after {total // 4} faults: {shown(*early)}",
            target="level",
            met=is_level(early, late),
        ),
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
        Row("Speed with the lighthouse dead", "", "with it alive", f"{speed:.2f}"),
    ]


if __name__ == "__main__":
    harness.main(run)
