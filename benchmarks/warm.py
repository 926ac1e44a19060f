"""From a SIGKILL to the restarted replica's first commit, under `ftrt run --replicas 2`."""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Row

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
        )
    ]


if __name__ == "__main__":
    harness.main(run)
