"""A step of each trainer with ftrt, over its own under DDP: two processes, on Gloo."""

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

# Width, layers, steps in a sample, samples.
CASES = [(256, 4, 2, 24), (64, 2, 10, 24)]
BATCH_SIZE, BATCHES_EACH, PROCESSES, TARGET = 8, 2, 2, 1.05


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


def _transformers(ours: bool, width: int, layers: int, dataset, turns: _Turns) -> None:
    import torch
    import transformers

    import ftrt.integrations.transformers

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            turns.stepped()

    def collate(samples):
        return dict.fromkeys(("input_ids", "labels"), torch.stack([x for x, _ in samples]))

    config = transformers.LlamaConfig(
        vocab_size=dataset.vocabulary_size,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
    )
    args = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=BATCH_SIZE,
        # A step of the stock Trainer has these batches in each rank; ours, in the whole job.
        gradient_accumulation_steps=BATCHES_EACH * (PROCESSES if ours else 1),
        ddp_find_unused_parameters=False,  # the stock Trainer's faster setting
        logging_steps=10,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    kind = (ftrt.integrations.transformers if ours else transformers).Trainer
    trainer = kind(transformers.LlamaForCausalLM(config), args, collate, dataset, callbacks=[Clock])
    assert args.world_size == (1 if ours else PROCESSES)
    trainer.train()


def _lightning(ours: bool, width: int, layers: int, dataset, turns: _Turns) -> None:
    import lightning as L
    import torch

    from ftrt.integrations.lightning import Strategy
    from ftrt.launch.demo_model import CharTransformer, loss_fn

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = CharTransformer(dataset.vocabulary_size, width, layers)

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


def _accelerate(ours: bool, width: int, layers: int, dataset, turns: _Turns) -> None:
    """Both loops learn the step's mean loss."""
    import torch
    from accelerate import Accelerator

    import ftrt
    from ftrt.launch.demo_model import CharTransformer, loss_fn

    net = CharTransformer(dataset.vocabulary_size, width, layers)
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


TRAINERS = {"The Trainer": _transformers, "Lightning": _lightning, "Accelerate": _accelerate}


def _worker(trainer: str, ours: bool, width: int, layers: int, steps: int) -> None:
    from ftrt.launch.demo_model import CharDataset, load_text

    TRAINERS[trainer](ours, width, layers, CharDataset(load_text()), _Turns(steps))


def _start(stack: contextlib.ExitStack, trainer: str, ours: bool, sizes: list[int]):
    shared = harness.environment("ftrt") | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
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
        for *sizes, samples in CASES:
            with contextlib.ExitStack() as stack:
                jobs = {ours: _start(stack, trainer, ours, sizes) for ours in (False, True)}
                harness.paired(jobs, 2)
                stock, ours = harness.paired(jobs, samples // 6 if quick else samples).values()
            rows.append(
                Row(
                    f"{trainer}: a step of a transformer of width {sizes[0]} and {sizes[1]} layers",
                    f"{ours * 1e3:.1f} ms",
                    f"its own under DDP {stock * 1e3:.1f} ms",
                    f"{ours / stock:.2f}",
                    f"≤ {TARGET}",
                    ours / stock <= TARGET,
                )
            )
    return rows


if __name__ == "__main__":
    harness.main(run)
