"""The demo's model trained by two replicas with and without FP8, on the same batches."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

import ftrt
from benchmarks import harness
from benchmarks.harness import Row
from ftrt.coord import LighthouseServer
from ftrt.launch.demo_model import CharDataset, CharTransformer, load_text, loss_fn

REPLICAS = 2
BATCH_SIZE = 16
EVALUATE_EVERY = 25
TARGET = 0.01


def _batch(data: CharDataset, indices: torch.Tensor) -> list[torch.Tensor]:
    return torch.utils.data.default_collate([data[index] for index in indices.tolist()])


def train(replica: int, lighthouse: str, seed: int, steps: int, fp8: bool) -> list[float]:
    """The loss on the text's last tenth, which is not trained on, every EVALUATE_EVERY steps."""
    torch.set_num_threads(1)
    data = CharDataset(load_text())
    split = len(data) * 9 // 10
    held_x, held_y = _batch(data, torch.linspace(split + data.context, len(data) - 1, 256).long())
    torch.manual_seed(seed)
    model = CharTransformer(data.vocabulary_size)
    batches = torch.randint(split, (steps, REPLICAS, BATCH_SIZE))
    adam = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, steps)
    losses = []
    with ftrt.Manager(
        state={"model": model, "optim": adam},
        min_replica_size=REPLICAS,
        lighthouse_addr=lighthouse,
        replica_id=str(replica),
    ) as manager:
        parallel = ftrt.DistributedDataParallel(manager, model, should_quantize=fp8)
        optimizer = ftrt.Optimizer(manager, adam, scheduler=schedule)
        while (step := manager.current_step()) < steps:
            optimizer.zero_grad()
            x, y = _batch(data, batches[step, replica])
            loss_fn(parallel(x), y).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            if optimizer.step() and (step + 1) % EVALUATE_EVERY == 0:
                with torch.no_grad():
                    losses.append(loss_fn(model(held_x), held_y).item())
    return losses


def _curve(pool: ProcessPoolExecutor, seed: int, steps: int, fp8: bool) -> list[float]:
    lighthouse = LighthouseServer(bind="127.0.0.1:0", min_replicas=REPLICAS)
    try:
        arguments = (lighthouse.address(), seed, steps, fp8)
        futures = [pool.submit(train, replica, *arguments) for replica in range(REPLICAS)]
        first, *others = (future.result() for future in futures)
    finally:
        lighthouse.shutdown()
    if any(other != first for other in others):
        raise RuntimeError("the replicas diverged")
    return first


def _plot(plain: np.ndarray, fp8: np.ndarray) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    curves, gaps = figure.subplots(1, 2)
    steps = EVALUATE_EVERY * np.arange(1, plain.shape[1] + 1)
    curves.plot(steps, plain.mean(0), label="fp32", linewidth=3, alpha=0.6)
    curves.plot(steps, fp8.mean(0), "--", label="FP8")
    curves.set(xlabel="step", ylabel=f"held-out loss, mean of {len(plain)} seeds")
    curves.legend()
    gaps.axhspan(-100 * TARGET, 100 * TARGET, color="0.92")
    for seed, gap in enumerate(100 * (fp8 / plain - 1)):
        gaps.plot(steps, gap, label=f"seed {seed}", color=f"C{seed + 2}")
    gaps.set(xlabel="step", ylabel="FP8 over fp32, %")
    gaps.legend()
    harness.save_plot(figure, "fp8_loss")


def run(quick: bool = False) -> list[Row]:
    seeds, steps = (range(1), 100) if quick else (range(3), 400)
    with ProcessPoolExecutor(REPLICAS, multiprocessing.get_context("spawn")) as pool:
        plain, fp8 = (
            np.array([_curve(pool, seed, steps, quantize) for seed in seeds])
            for quantize in (False, True)
        )
    if np.array_equal(plain, fp8):
        raise RuntimeError("the losses are identical, so nothing was quantized")
    if not quick:
        _plot(plain, fp8)
    return [
        Row(
            f"Demo model's held-out loss after {steps} steps with FP8, seed {seed}",
            f"{ours:.4f}",
            f"fp32 {theirs:.4f}",
            f"{ours / theirs - 1:+.2%}",
            f"within {TARGET:.0%}",
            bool(abs(ours / theirs - 1) <= TARGET),
        )
        for seed, ours, theirs in zip(seeds, fp8[:, -1], plain[:, -1], strict=True)
    ]


if __name__ == "__main__":
    harness.main(run)
