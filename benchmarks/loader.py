"""ElasticLoader's throughput in steady state, over that of a plain DataLoader.

Both loops take the same fault-tolerant steps of four batches, on a model that costs next to
nothing. Only ElasticLoader seeds each batch, checks the gradients and keeps them for a mend.
"""

import itertools
import time

import torch
from torch.utils.data import DataLoader, Dataset

import ftrt
from benchmarks import harness
from benchmarks.harness import Row

BATCH_SIZE, BATCHES_PER_STEP, STEPS_A_SAMPLE = 64, 4, 8


class Images(Dataset):
    """Small and already in memory, so that a loader's own costs show."""

    def __init__(self) -> None:
        self._images = torch.randint(256, (1024, 3, 40, 40), dtype=torch.uint8)

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        top, left = torch.randint(8, (2,)).tolist()
        crop = self._images[index % 1024, :, top : top + 32, left : left + 32]
        return crop.float() / 255, index % 10


def _sampler(manager: ftrt.Manager, elastic: bool, workers: int):
    module = torch.nn.Linear(32, 10)
    model = ftrt.DistributedDataParallel(manager, module)
    optimizer = ftrt.Optimizer(manager, torch.optim.SGD(module.parameters(), lr=0.01))
    if elastic:
        shares = iter(
            ftrt.ElasticLoader(manager, Images(), BATCH_SIZE, BATCHES_PER_STEP, num_workers=workers)
        )
    else:
        batches = iter(DataLoader(Images(), BATCH_SIZE, shuffle=True, num_workers=workers))
        shares = (itertools.islice(batches, BATCHES_PER_STEP) for _ in itertools.count())

    def samples_a_second() -> float:
        began = time.perf_counter()
        for share in itertools.islice(shares, STEPS_A_SAMPLE):
            optimizer.zero_grad()
            for number, (x, y) in enumerate(share, 1):
                model.require_backward_grad_sync = number == BATCHES_PER_STEP
                torch.nn.functional.cross_entropy(model(x[:, 0, 0]), y).backward()
            assert optimizer.step()
        return STEPS_A_SAMPLE * BATCHES_PER_STEP * BATCH_SIZE / (time.perf_counter() - began)

    return samples_a_second


def run(quick: bool = False) -> list[Row]:
    torch.set_num_threads(1)
    rows = []
    for workers, where in ((0, "in the training process"), (1, "with a worker process")):
        with ftrt.Manager() as one, ftrt.Manager() as other:
            samplers = {
                "elastic": _sampler(one, True, workers),
                "plain": _sampler(other, False, workers),
            }
            harness.paired(samplers, 2)
            ours, plain = harness.paired(samplers, 10 if quick else 120).values()
        rows.append(
            Row(
                f"`ElasticLoader`, batches of {BATCH_SIZE} small images, {where}",
                f"{ours:,.0f} samples/s",
                f"`DataLoader` {plain:,.0f} samples/s",
                f"{ours / plain:.2f}",
                "≥ 0.95",
                ours / plain >= 0.95,
            )
        )
    return rows


if __name__ == "__main__":
    harness.main(run)
