"""What taking a lane over costs late against early, and how well reading overlaps compute.

In the first row both reading and computing are sleeps, as waits for a network and a device.
"""

import itertools
import json
import tempfile
import time
from pathlib import Path

import torch

import ftrt
from benchmarks import harness
from benchmarks.harness import Row

BATCH_SIZE, WINDOW, LINES_A_FILE = 16, 256, 2048
LANES, BATCH_S = 4, 0.01


class Job:
    def __init__(self, manager: ftrt.Manager) -> None:
        module = torch.nn.Linear(1, 1)
        self.model = ftrt.DistributedDataParallel(manager, module)
        self.optimizer = ftrt.Optimizer(manager, torch.optim.SGD(module.parameters(), lr=0.01))

    def seconds(self, shares, steps: int, batch_s: float = 0.0) -> float:
        began = time.perf_counter()
        for share in itertools.islice(shares, steps):
            self.optimizer.zero_grad()
            for _ in share:
                time.sleep(batch_s)
                self.model(torch.ones(1)).sum().backward()
            assert self.optimizer.step()
        return time.perf_counter() - began


def takeover(folder: Path, quick: bool) -> Row:
    """The first step after the lane has moved, halfway through its first file and its last."""
    import datasets

    files = [str(folder / f"{number}.jsonl") for number in range(3 if quick else 50)]
    for file in files:
        lines = (json.dumps({"text": f"{file} {line} " * 8}) for line in range(LINES_A_FILE))
        Path(file).write_text("\n".join(lines))
    cache = str(folder / "cache")
    stream = datasets.load_dataset("json", data_files=files, streaming=True, cache_dir=cache)
    steps_a_file = LINES_A_FILE // BATCH_SIZE
    with ftrt.Manager() as manager:
        job = Job(manager)
        loader = ftrt.StreamLoader(
            manager,
            lambda lane, lanes: stream["train"].shard(lanes, lane),
            *(BATCH_SIZE, 1, None, WINDOW),
            num_workers=0,
        )

        def sampler(steps: int):
            job.seconds(loader, steps)
            state = loader.state_dict()
            job.seconds(loader, 1)

            def sample() -> float:
                loader.load_state_dict(state)  # the open lane is elsewhere, so it is opened anew
                return job.seconds(loader, 1)

            return sample

        samplers = {"early": sampler(steps_a_file // 2)}
        samplers["late"] = sampler((len(files) - 1) * steps_a_file - 1)
        early, late = harness.paired(samplers, 4 if quick else 40).values()
    return Row(
        f"Taking over a lane of Hugging Face's, in file {len(files)} of its JSONL",
        f"{late * 1e3:.1f} ms",
        f"in file 1: {early * 1e3:.1f} ms",
        f"{late / early:.2f}",
        "≤ 1.1",
        late / early <= 1.1,
    )


def overlap(quick: bool) -> Row:
    def stream(read_s: float):
        def make_stream(lane, lanes):
            while True:
                time.sleep(read_s)
                yield from range(lane, lane + BATCH_SIZE)

        return make_stream

    def sampler(manager: ftrt.Manager, read_s: float):
        job = Job(manager)
        shares = iter(ftrt.StreamLoader(manager, stream(read_s), BATCH_SIZE, LANES))
        return lambda: job.seconds(shares, 10, BATCH_S) / 10

    with ftrt.Manager() as one, ftrt.Manager() as other:
        samplers = {"slow": sampler(one, 0.8 * BATCH_S), "instant": sampler(other, 0.0)}
        harness.paired(samplers, 1)
        slow, instant = harness.paired(samplers, 2 if quick else 20).values()
    return Row(
        "A step whose reading takes 0.8 of its compute",
        f"{slow * 1e3:.1f} ms",
        f"reading at once: {instant * 1e3:.1f} ms",
        f"{slow / instant:.2f}",
        "≤ 1.05",
        slow / instant <= 1.05,
    )


def run(quick: bool = False) -> list[Row]:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        return [overlap(quick), takeover(Path(folder), quick)]


if __name__ == "__main__":
    harness.main(run)
