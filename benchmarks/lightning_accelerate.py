"""A step of Lightning and of Accelerate with ftrt, over their own DDP: two processes, on Gloo."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Row
from ftrt.coord import LighthouseServer

# Name, width, layers, steps in a sample, samples, target.
CASES = [("3.2M parameters", 256, 4, 2, 24, 1.05), ("0.1M parameters", 64, 2, 10, 24, None)]
BATCH_SIZE, BATCHES_EACH, PROCESSES = 8, 2, 2


class _Turns:
    """Times a few steps, and then waits, so that the two jobs can alternate on the same cores."""

    def __init__(self, steps: int) -> None:
        self._steps, self._done = steps, 0
        self._began = time.perf_counter()

    def stepped(self) -> None:
        self._done += 1
        if self._done % self._steps == 0:
            print(f"seconds {(time.perf_counter() - self._began) / self._steps}", flush=True)
            sys.stdin.readline()
            self._began = time.perf_counter()


def _lightning(ours: bool, net, dataset, loss_fn, turns: _Turns) -> None:
    import lightning as L
    import torch

    from ftrt.integrations.lightning import Strategy

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            loss = loss_fn(self.net(batch[0]), batch[1])
            self.log("loss", loss, on_epoch=True, sync_dist=True)
            return loss

        def on_before_optimizer_step(self, optimizer):
            turns.stepped()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-3)

    trainer = L.Trainer(
        accelerator="cpu",
        strategy=Strategy() if ours else "ddp",
        devices=1 if ours else PROCESSES,
        accumulate_grad_batches=BATCHES_EACH * (PROCESSES if ours else 1),
        gradient_clip_val=1.0,
        max_epochs=1,
        logger=L.pytorch.loggers.CSVLogger("."),
        enable_progress_bar=False,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(dataset, BATCH_SIZE, shuffle=True))


def _accelerate(ours: bool, net, dataset, loss_fn, turns: _Turns) -> None:
    """Both loops learn the step's mean loss."""
    import torch
    from accelerate import Accelerator

    import ftrt

    adam = torch.optim.AdamW(net.parameters(), 1e-3)
    if not ours:
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=BATCHES_EACH)
        loader = torch.utils.data.DataLoader(dataset, BATCH_SIZE, shuffle=True)
        model, optimizer, loader = accelerator.prepare(net, adam, loader)
        assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
        total = 0
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss := loss_fn(model(x), y))
                total += loss.detach()
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                    _, total = accelerator.reduce(total, "mean").item(), 0
                    turns.stepped()
                optimizer.step()
                optimizer.zero_grad()
        return
    accelerator = Accelerator(cpu=True)
    net = accelerator.prepare_model(net, evaluation_mode=True)
    optimizer = accelerator.prepare(adam)
    with ftrt.Manager(state={"model": net, "optim": adam}) as manager:
        model = ftrt.DistributedDataParallel(manager, net)
        for share in ftrt.ElasticLoader(manager, dataset, BATCH_SIZE, BATCHES_EACH * PROCESSES):
            optimizer.zero_grad()
            for x, y in share:
                share.record(loss=(loss := loss_fn(model(x), y)))
                accelerator.backward(loss)
            assert manager.should_commit() and share.means["loss"] > 0
            accelerator.clip_grad_norm_(net.parameters(), 1.0)
            turns.stepped()
            optimizer.step()


TRAINERS = {"Lightning": _lightning, "Accelerate": _accelerate}


def _worker(trainer: str, ours: bool, width: int, layers: int, steps: int) -> None:
    from ftrt.launch.demo_model import CharDataset, CharTransformer, load_text, loss_fn

    dataset = CharDataset(load_text())
    net = CharTransformer(dataset.vocabulary_size, width, layers)
    TRAINERS[trainer](ours, net, dataset, loss_fn, _Turns(steps))


def _start(stack: contextlib.ExitStack, trainer: str, ours: bool, sizes: list[int]):
    shared = harness.environment("ftrt") | {"GLOO_SOCKET_IFNAME": "lo"}
    if ours:
        stack.callback((server := LighthouseServer("127.0.0.1:0", PROCESSES)).shutdown)
        shared["FTRT_LIGHTHOUSE"] = server.address()
    else:
        with socket.create_server(("127.0.0.1", 0)) as free:
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(PROCESSES))
    script = f"import {__spec__.name} as b; b._worker(*{[trainer, ours, *sizes]!r})"
    folder, workers = stack.enter_context(tempfile.TemporaryDirectory()), []
    log = stack.enter_context(Path(folder, "log").open("w+"))  # noqa: SIM115 (the stack closes it)
    for index in range(PROCESSES):
        place = dict.fromkeys(["REPLICA_GROUP_ID"] if ours else ["RANK", "LOCAL_RANK"], str(index))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
        command = [sys.executable, "-c", script]
        workers.append(subprocess.Popen(command, env=shared | place, cwd=folder, **pipes))
        stack.callback(workers[-1].wait)
        stack.callback(workers[-1].kill)

    def heard(worker: subprocess.Popen) -> float:
        for line in worker.stdout:
            if line.startswith("seconds "):
                return float(line.split()[1])
        log.seek(0)
        raise RuntimeError(f"a worker has ended:\n{log.read()}")

    def seconds_a_step() -> float:
        for worker in workers:
            print(file=worker.stdin, flush=True)
        return max(map(heard, workers))

    for worker in workers:
        heard(worker)
    return seconds_a_step


def run(quick: bool = False) -> list[Row]:
    rows = []
    for trainer in TRAINERS:
        for name, *sizes, samples, target in CASES:
            with contextlib.ExitStack() as stack:
                jobs = {ours: _start(stack, trainer, ours, sizes) for ours in (False, True)}
                harness.paired(jobs, 2)
                stock, ours = harness.paired(jobs, samples // 6 if quick else samples).values()
            rows.append(
                Row(
                    f"A step of {trainer} over its own under DDP, {name}",
                    f"{ours * 1e3:.1f} ms",
                    f"DDP {stock * 1e3:.1f} ms",
                    f"{ours / stock:.2f}",
                    f"≤ {target}" if target else "",
                    ours / stock <= target if target else None,
                )
            )
    return rows


if __name__ == "__main__":
    harness.main(run)
