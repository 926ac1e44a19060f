"""What a SIGKILL costs the survivors: three replicas, and each library's default settings.

A sleep stands for the device. Most of torchft's pause is its heartbeat timeout of 5 s. With no
loader, the batches of a replica that is away are not trained, and a cold restart takes seconds.
"""

import itertools
import time

from benchmarks import harness
from benchmarks.harness import Row
from benchmarks.jobs import Job

KILL_EVERY_S = 6.0


def started(job: Job, step_s: float) -> list:
    replicas = [job.train(index, step_s) for index in range(3)]
    job.await_commits(0, participants=3, count=10)
    return replicas


def pause_seconds(library: str) -> float:
    """The longest time between two commits of a survivor, with steps of 10 ms."""
    with Job(library) as job:
        replicas = started(job, 0.01)
        since = len(job.commits[0]) - 1
        replicas[2].kill()
        job.await_commits(0, participants=2, count=5)
        times = [commit[0] for commit in job.commits[0][since:]]
        return max(later - earlier for earlier, later in itertools.pairwise(times))


def batches_per_second(library: str, kills: int) -> float:
    """With steps of 100 ms and no loader, so a step is smaller while a replica is away.

    The replicas take turns to be killed, and each is started again at once, cold.
    """
    with Job(library) as job:
        replicas = started(job, 0.1)

        def reached() -> int:
            return max(commits[-1][1] for commits in job.commits.values() if commits)

        first, began = reached(), time.monotonic()
        highest = first
        for count in range(max(kills, 1)):
            if kills:
                replicas[count % 3].kill()
                replicas[count % 3] = job.train(count % 3, 0.1)
            time.sleep(began + (count + 1) * KILL_EVERY_S - time.monotonic())
            highest = max(highest, reached()) if any(job.commits.values()) else highest
        batches = sum(job.batches[step] for step in range(first + 1, highest + 1))
        return batches / (time.monotonic() - began)


def run(quick: bool = False) -> list[Row]:
    libraries = ("ftrt", "torchft")
    pauses = {name: lambda name=name: pause_seconds(name) for name in libraries}
    ours, theirs = harness.paired(pauses, 1 if quick else 3).values()
    kills = 2 if quick else 5
    kept, peer_kept = (
        batches_per_second(name, kills) / batches_per_second(name, 0) for name in libraries
    )
    return [
        Row(
            "Longest gap between a survivor's commits (10 ms steps)",
            f"{ours * 1e3:.0f} ms",
            f"torchft {theirs * 1e3:.0f} ms",
            f"1/{theirs / ours:.0f}",
            "≤ 1/25",
            ours <= theirs / 25,
        ),
        Row(
            "Samples trained over a failure-free run's (no loader, cold, a kill every 6 s)",
            f"{kept:.0%}",
            f"torchft {peer_kept:.0%}",
            target="≥ 90%",
            met=kept >= 0.9,
        ),
    ]


if __name__ == "__main__":
    harness.main(run)
