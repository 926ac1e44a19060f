"""The script that every rank runs, and the plain PyTorch run that it must equal."""

import contextlib
import faulthandler
import logging
import math
import os
import signal
import time
import warnings
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import ftrt
from ftrt.ckpt import HTTPTransport
from ftrt.comm.store import serve_store
from tests.support.processes import tell
from tests.train.loading import whole

SAMPLES, BATCH_SIZE, BATCHES_PER_STEP, TOKENS = 131, 2, 9, 5
"""An epoch's last step is short, and so is that step's last batch."""
BATCH_S, SLOW_BATCH_S = 0.002, 0.04
"""They stand for a device's time. Each replica is slow now and then, so that quotas change."""
LINGER_S = 0.03
"""In a mend or a join, so that a fault has time to strike there."""
TIMEOUT = timedelta(seconds=1)
POISON = signal.SIGUSR1
"""Makes the gradients of the rank's next batch NaN."""
SHOW_STACKS = signal.SIGUSR2


class News(NamedTuple):
    kind: str
    at: float
    step: int = 0
    replicas: int = 0
    logged: tuple[float, ...] = ()
    """The step's loss, and its gradient's norm, since clipping would hide a wrong scale."""


def report(kind, *facts):
    tell(News(kind, time.monotonic(), *facts))


def dataset():
    """Sequences of different lengths, as inputs, targets and a mask."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(SAMPLES, TOKENS, 4, dtype=torch.float64, generator=generator)
    lengths = torch.randint(1, TOKENS + 1, (SAMPLES, 1), generator=generator)
    return torch.utils.data.TensorDataset(x, x.sin().roll(1, 2), torch.arange(TOKENS) < lengths)


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 4)).double()


def new_optimizer(model):
    """Weight decay keeps rounding from growing. A wrong step shows in the losses that follow it."""
    sgd = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5, weight_decay=0.02)
    return sgd, torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(sgd, 17)


def token_mean(model, x, y, mask):
    return (model(x) - y)[mask].square().mean()


def one_process(steps):
    """The weights, and what each step logs."""
    model, logs = new_model(), []
    sgd, schedule = new_optimizer(model)
    parts = [tensor.split(BATCH_SIZE * BATCHES_PER_STEP) for tensor in dataset().tensors]
    for step in range(steps):
        sgd.zero_grad()
        loss = token_mean(model, *(part[step % len(part)] for part in parts))
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.12)
        sgd.step()
        schedule.step()
        logs.append((loss.item(), norm.item()))
    return model.state_dict(), logs


class ReportingTransport(HTTPTransport):
    def recv_checkpoint(self, *args, **options):
        report("joining")
        time.sleep(LINGER_S / 2)
        state = super().recv_checkpoint(*args, **options)
        time.sleep(LINGER_S / 2)
        return state


def log_to(path):
    os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    logging.basicConfig(level=logging.INFO, format="%(created).3f %(process)d %(message)s")
    faulthandler.register(SHOW_STACKS, 2)
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")


def meet_ranks(path, rank, ranks):
    """Returns the store that rank 0 hosts, and the Manager's arguments."""
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=ranks)
    store, address = serve_store("127.0.0.1") if rank == 0 else (None, ":0")
    port = torch.tensor(int(address.rpartition(":")[2]))
    dist.broadcast(port, 0)
    return store, {"store_addr": "127.0.0.1", "store_port": int(port)}


def train(directory, lighthouse, index, life, rank, ranks):
    """Until the step that the file `last` names. Returns the weights, or else how it ended."""
    log_to(directory / "log")
    torch.set_num_threads(1)
    poison = []
    signal.signal(POISON, lambda *_: poison.append(math.nan))
    module, options = new_model(), {}
    if ranks > 1:
        _store, options = meet_ranks(directory / f"ranks-{life}", rank, ranks)
        for part in (module[0], module):
            fully_shard(part)
    sgd, schedule = new_optimizer(module)
    manager = ftrt.Manager(
        state={"model": module, "optim": sgd, "schedule": schedule},
        checkpoint_transport=ReportingTransport(TIMEOUT),
        lighthouse_addr=lighthouse,
        replica_id=f"replica_{index}",
        rank=rank,
        world_size=ranks,
        timeout=TIMEOUT,
        **options,
    )

    def is_slow(step):
        return step // 10 % 40 == 3 + 10 * index

    try:
        with manager:
            _loop(manager, module, sgd, schedule, directory, poison, is_slow)
            return {key: whole(value) for key, value in module.state_dict().items()}
    except ftrt.errors.Retired:
        return "retired"
    except SystemExit as leaving:
        return f"exit {leaving.code}"


def _loop(manager, module, sgd, schedule, directory, poison, is_slow):
    if dist.is_initialized():
        model = ftrt.replicate(manager, module)
    else:
        model = ftrt.DistributedDataParallel(manager, module, bucket_cap_mb=1e-4)
    optimizer = ftrt.Optimizer(manager, sgd, scheduler=schedule)
    loader = ftrt.ElasticLoader(manager, dataset(), BATCH_SIZE, BATCHES_PER_STEP, 10**6, False)
    ftrt.Checkpointer(manager, directory / "checkpoints", every=40)
    for share in loader:
        step, dealt = manager.current_step(), len(share)
        with contextlib.suppress(FileNotFoundError):
            if step >= int((directory / "last").read_text()):
                return
        optimizer.zero_grad()
        for place, (x, y, mask) in enumerate(share):
            if place == dealt and share.weight:
                report("mending")
                time.sleep(LINGER_S)
            loss = token_mean(model, x, y, mask)
            if poison and share.weight:
                report("poisoned", step)
                loss = loss * poison.pop()
            share.weigh(mask.sum())
            share.record(loss=loss)
            time.sleep(SLOW_BATCH_S if is_slow(step) else BATCH_S)
            loss.backward()
        norm = whole(nn.utils.clip_grad_norm_(module.parameters(), 0.12)).item()
        if optimizer.step():
            report("commit", step, manager.num_participants(), (share.means["loss"], norm))
        else:
            report("drop", step)
