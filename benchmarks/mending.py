"""What a death, a join and a slow replica cost a job with the loader, under `ftrt run --warm`.

A step has 24 batches, and a sleep of 100 ms stands for each one's time on a device. Another stands
for the transfer. Each figure is a mean, with kills and joins spread evenly over a step.
"""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Row

REPLICAS, BATCHES, BATCH_SIZE, BATCH_S = 4, 24, 8, 0.1
STEP_S = BATCHES / REPLICAS * BATCH_S

SCRIPT = f"""
import os, sys, time, torch, ftrt
from ftrt.ckpt import HTTPTransport
mend, transfer_s, last_slowdown = map(float, sys.argv[2:])
while os.path.exists(sys.argv[1]):
    time.sleep(0.005)
batch_s = {BATCH_S} * (last_slowdown if os.environ["REPLICA_GROUP_ID"] == "3" else 1)

class SlowLink(HTTPTransport):
    def recv_checkpoint(self, *args):
        time.sleep(transfer_s)
        return super().recv_checkpoint(*args)

net = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 256))
adam = torch.optim.AdamW(net.parameters())
with ftrt.Manager(state=dict(model=net, optim=adam), checkpoint_transport=SlowLink()) as manager:
    model, optimizer = ftrt.DistributedDataParallel(manager, net), ftrt.Optimizer(manager, adam)
    data = torch.randn({BATCHES * BATCH_SIZE}, 256)
    loader = ftrt.ElasticLoader(manager, data, {BATCH_SIZE}, {BATCHES}, 10**6, mend=bool(mend))
    for share in loader:
        optimizer.zero_grad()
        for batch in share:
            time.sleep(batch_s)
            model(batch).square().mean().backward()
        if optimizer.step():
            print("commit", manager.current_step(), os.getpid(), time.monotonic())
"""


class Job:
    def __init__(self, launcher: subprocess.Popen, hold: Path) -> None:
        self.hold = hold
        """While this file exists, a restarted replica does not join."""
        self.commits: dict[int, float] = {}
        """When each step was first committed."""
        self.pids: dict[int, int] = {}
        self.spares = 0
        threading.Thread(target=self._read, args=(launcher,), daemon=True).start()

    def _read(self, launcher: subprocess.Popen) -> None:
        for line in launcher.stdout:
            self.spares += "is ready for warm restarts" in line
            if "] commit " in line:
                _, replica, _, step, pid, at = line.replace("]", "").split()
                self.pids[int(replica)] = int(pid)
                self.commits.setdefault(int(step), float(at))

    def wait_until(self, condition) -> None:
        deadline = time.monotonic() + 180
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError("the job made no progress")
            time.sleep(0.005)

    def next_step(self) -> int:
        step = len(self.commits) + 1
        self.wait_until(lambda: step in self.commits)
        return step

    def seconds(self, step: int) -> float:
        return self.commits[step] - self.commits[step - 1]

    def steady_seconds(self, steps: int) -> float:
        return statistics.mean(self.seconds(self.next_step()) for _ in range(steps))

    def kill(self, replica: int) -> None:
        os.kill(self.pids.pop(replica), signal.SIGKILL)


@contextlib.contextmanager
def started(replicas=REPLICAS, mend=True, transfer_s=0.0, slowdown=1.0) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(SCRIPT)
        hold = Path(folder, "hold")
        command = [sys.executable, "-m", "ftrt", "run", "--replicas", replicas, "--warm", script]
        launcher = subprocess.Popen(
            list(map(str, [*command, hold, int(mend), transfer_s, slowdown])),
            env=harness.environment("ftrt"),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        try:
            job = Job(launcher, hold)
            job.wait_until(lambda: job.spares >= replicas and len(job.commits) > 6)
            yield job
        finally:
            launcher.terminate()
            launcher.wait()


def kills_and_joins(mend: bool, transfer_s: float, count: int) -> tuple[float, float]:
    """The mean step with a kill in it, and the mean of the longest step while that replica joins.

    Both come at moments that are spread evenly over a step.
    """
    killed, joined = [], []
    with started(mend=mend, transfer_s=transfer_s) as job:
        for turn in range(count):
            into_step_s = STEP_S * (turn + 0.5) / count
            job.hold.touch()
            step = job.next_step() + 1
            time.sleep(into_step_s)
            job.kill(turn % REPLICAS)
            job.wait_until(lambda step=step: step in job.commits)
            killed.append(job.seconds(step))
            time.sleep(into_step_s)
            job.hold.unlink()
            job.wait_until(lambda: len(job.pids) == REPLICAS)
            joined.append(max(map(job.seconds, range(step + 1, job.next_step() + 1))))
    return statistics.mean(killed), statistics.mean(joined)


def run(quick: bool = False) -> list[Row]:
    steps, count = (4, 2) if quick else (12, 6)
    with started(REPLICAS - 1) as job:
        short_s = job.steady_seconds(steps)
    with started() as job:
        healthy_s = job.steady_seconds(steps)
    with started(slowdown=2) as job:
        slow_s = job.steady_seconds(steps)
    kill_s, join_s = kills_and_joins(True, STEP_S, count)
    dropped_s, blocked_s = kills_and_joins(False, STEP_S, count)
    _, long_join_s = kills_and_joins(True, 3 * STEP_S, count // 2)

    def row(measure: str, ours_s: float, name: str, base_s: float, most: float, off_s=0.0) -> Row:
        baseline = f"{name} {base_s:.2f} s"
        baseline += f"; with `mend=False` {off_s / base_s:.2f} times that" if off_s else ""
        ratio = ours_s / base_s
        return Row(measure, f"{ours_s:.2f} s", baseline, f"{ratio:.2f}", f"≤ {most}", ratio <= most)

    three = "a steady step of three"
    return [
        row(
            "A step in which one replica of four is killed", kill_s, three, short_s, 1.1, dropped_s
        ),
        row(
            "A step with a join; the transfer takes a step", join_s, three, short_s, 1.1, blocked_s
        ),
        row("The same; it takes three steps", long_join_s, three, short_s, 2.4),
        row("A step with one of four at half speed", slow_s, "a healthy step", healthy_s, 1.25),
    ]


if __name__ == "__main__":
    harness.main(run)
