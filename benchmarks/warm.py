"""How soon a killed replica trains again under `ftrt run --warm`, and what kills then cost.

The second row has the job of `benchmarks.mending`. It begins after that job's first join, which
costs more, since the lighthouse has yet to learn what a heal takes.
"""

import itertools
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import harness, mending
from benchmarks.harness import Row

STEPS_A_KILL = 9
"""Of the job in `mending`. With a kill they take 6 s."""

SCRIPT = """
import os, time, torch, ftrt
net = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 256))
adam = torch.optim.AdamW(net.parameters())
commits = 0
with ftrt.Manager(state={"model": net, "optim": adam}) as manager:
    model, optimizer = ftrt.DistributedDataParallel(manager, net), ftrt.Optimizer(manager, adam)
    for share in ftrt.ElasticLoader(manager, torch.randn(64, 256), 8, 2, epochs=10**6):
        optimizer.zero_grad()
        for batch in share:
            time.sleep(0.01)  # stands for an accelerator
            model(batch).square().mean().backward()
        if optimizer.step():
            commits += 1
            if commits in (1, 50) and os.environ["REPLICA_GROUP_ID"] == "1":
                print("commit", commits, os.getpid(), time.monotonic())
"""


def restart_seconds(flags: list[str], kills: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(SCRIPT)
        launcher = subprocess.Popen(
            [sys.executable, "-m", "ftrt", "run", "--replicas", "2", *flags, script],
            env=harness.environment("ftrt"),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        taken, killed_at, settled_pid, is_ready = [], None, None, not flags
        with launcher:
            try:
                for line in launcher.stdout:
                    is_ready |= "replica 1 is ready for warm restarts" in line
                    if line.startswith("[replica 1] commit 50 "):
                        settled_pid = int(line.split()[-2])
                    elif line.startswith("[replica 1] commit 1 ") and killed_at:
                        taken.append(float(line.split()[-1]) - killed_at)
                        if len(taken) == kills:
                            return statistics.median(taken)
                    if settled_pid and is_ready:
                        killed_at = time.monotonic()
                        os.kill(settled_pid, signal.SIGKILL)
                        settled_pid = None
            finally:
                launcher.terminate()
                launcher.communicate()
    raise RuntimeError("the launcher ended early")


def samples_row(kills: int) -> Row:
    """Stretches with a kill and without take turns, since the machine's pace drifts."""
    seconds = {True: 0.0, False: 0.0}
    with mending.started() as job:
        job.kill(0)  # only from a job's first join does the lighthouse learn what a heal takes
        job.wait_until(lambda: len(job.pids) == mending.REPLICAS)
        first = job.next_step()
        for turn, kills_one in itertools.product(range(kills), seconds):
            if kills_one:
                time.sleep(mending.STEP_S * (turn + 0.5) / kills)
                job.kill(turn % mending.REPLICAS)
            last = first + STEPS_A_KILL
            job.wait_until(lambda last=last: last in job.commits)
            assert len(job.pids) == mending.REPLICAS, "the replica must be back in its own stretch"
            seconds[kills_one] += job.commits[last] - job.commits[first]
            first = last
    samples = kills * STEPS_A_KILL * mending.BATCHES * mending.BATCH_SIZE
    ratio = seconds[False] / seconds[True]
    return Row(
        f"Samples a second of four replicas, with a kill every {seconds[True] / kills:.1f} s",
        f"{samples / seconds[True]:.0f}",
        f"with none {samples / seconds[False]:.0f}",
        f"{ratio:.3f}",
        "≥ 0.95",
        ratio >= 0.95,
    )


def run(quick: bool = False) -> list[Row]:
    kills = 2 if quick else 7
    warm, cold = restart_seconds(["--warm"], kills), restart_seconds([], kills)
    return [
        Row(
            "Restart to first commit, warm over cold",
            f"{warm:.2f} s from the kill",
            f"without `--warm` {cold:.2f} s",
            f"{warm / cold:.3f}",
            "≤ 0.1",
            warm <= 0.1 * cold,
        ),
        samples_row(2 if quick else 8),
    ]


if __name__ == "__main__":
    harness.main(run)
