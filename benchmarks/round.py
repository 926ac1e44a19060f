"""What agreeing on a step costs: two replicas, and nothing but the round and the vote."""

from benchmarks import harness
from benchmarks.harness import Row
from benchmarks.jobs import Job


def round_seconds(library: str) -> float:
    with Job(library, min_replicas=2) as job:
        replicas = [job.start("rounds", index, 2000) for index in range(2)]
        return max(float(replica.stdout.readline()) for replica in replicas)


def run(quick: bool = False) -> list[Row]:
    samplers = {name: lambda name=name: round_seconds(name) for name in ("ftrt", "torchft")}
    ours, theirs = harness.paired(samplers, 1 if quick else 3).values()
    return [
        Row(
            "`start_quorum`, `wait_quorum` and `should_commit`",
            f"{ours * 1e3:.2f} ms",
            f"torchft {theirs * 1e3:.2f} ms",
            f"{ours / theirs:.2f}",
            "≤ 0.25",
            ours <= theirs / 4,
        )
    ]


if __name__ == "__main__":
    harness.main(run)
