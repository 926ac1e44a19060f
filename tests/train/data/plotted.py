"""A job whose replicas each follow a plot of mishaps, and the plain run that it must equal."""

import itertools
import math
import os
import signal
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import ftrt
from ftrt.coord import LighthouseServer
from ftrt.coord.net.admin import fetch_status
from tests.support.processes import listen, tell
from tests.support.waiting import wait_until
from tests.train import sharded_training as sharded
from tests.train.together import seeded, sgd

BATCH_SIZE, BATCHES, STEPS = 2, 12, 4
SAMPLES = BATCH_SIZE * BATCHES


class Rows:
    """Each sample has its own number of items. One may be broken."""

    def __init__(self, steps=STEPS, nan=None, unreadable=None):
        self.steps, self.nan, self.unreadable = steps, nan, unreadable

    def __len__(self):
        return self.steps * SAMPLES

    def __getitem__(self, index):
        if index == self.unreadable:
            raise OSError("the file is truncated")
        x = (torch.arange(4, dtype=torch.float64) + 4 * index).sin()
        return x * (math.nan if index == self.nan else 1), index % 3 + 1


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 5), nn.Linear(5, 4)
        self.double()

    def forward(self, x, items):
        errors = (self.last(self.first(x).tanh()) - x).square().mean(1)
        return (errors * items).sum() / items.sum()


def one_process(steps=STEPS, skipped=(), passes=1, order=None):
    """`order` has the indices of each step."""
    model, losses, rows = seeded(Model), {}, Rows()
    optimizer = sgd(model.parameters())
    order = order or [range(step * SAMPLES, (step + 1) * SAMPLES) for step in range(steps)]
    for step in sorted(set(range(len(order))).difference(skipped)):
        samples = [rows[index] for index in order[step]]
        optimizer.zero_grad()
        loss = model(*torch.utils.data.default_collate(samples))
        (loss * passes).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
        losses[step] = loss.item()
    return model.state_dict(), losses


class Try(NamedTuple):
    step: int
    batches: list
    """The places of those that counted."""
    stepped: bool
    loss: float


class Outcome(NamedTuple):
    weights: dict
    tries: list


@dataclass
class Script:
    plot: dict = field(default_factory=dict)
    """What happens at (step, point). A point is a batch's turn in the share, or a name below."""
    rows: Rows = field(default_factory=Rows)
    loader: dict = field(default_factory=dict)
    fsdp: bool = False
    set_to_none: bool = True
    passes: int = 1
    batch_s: float = 0.0
    checkpoints: str | None = None
    scaled: bool = False
    clips_inside: bool = False

    def reach(self, point):
        """The factor for the loss. Each line of the plot happens once."""
        match self.plot.pop((self.step, point), None):
            case "die":
                os.kill(os.getpid(), signal.SIGKILL)
            case "wait":
                tell((self.step, point))
                listen()
            case "compile":
                time.sleep(1.5)
            case "drain":
                self.manager.drain()
            case "report":
                self.manager.report_error(MemoryError())
            case "allreduce":
                self.manager.allreduce(ones := torch.ones(1)).wait()
                assert point != "stepped" or (ones.item() == 1 and not self.manager.errored())
            case "write":
                self.module.first.bias.detach().add_(0)
            case "write unseen":
                self.module.first.bias.data.add_(1)
            case "undo":
                self.module.first.bias.data.sub_(1)
            case float(factor):
                return factor
        return 1.0

    def make_loader(self):
        options = {"shuffle": False} | self.loader
        return ftrt.ElasticLoader(self.manager, self.rows, BATCH_SIZE, BATCHES, **options)

    def __call__(self, index):
        self.module = module = seeded(Model)
        for part in (module.first, module) if self.fsdp else ():
            fully_shard(part)
        inner, scaler = sgd(module.parameters()), torch.GradScaler("cpu", 4, enabled=self.scaled)
        state = {"model": module, "optim": inner, "scaler": scaler}
        with ftrt.Manager(state=state, replica_id=f"r{index}") as self.manager:
            if self.fsdp:
                model = ftrt.replicate(self.manager, module)
            else:
                model = ftrt.DistributedDataParallel(self.manager, module, bucket_cap_mb=1e-5)
            optimizer, tries = ftrt.Optimizer(self.manager, inner), []
            loader = self.make_loader()
            if self.checkpoints:
                ftrt.Checkpointer(self.manager, self.checkpoints, every=1000)
            for share in loader:
                self.step = self.manager.current_step()
                self.reach("before")
                optimizer.zero_grad(self.set_to_none)
                batches = self.accumulate(share, model, scaler)
                self.reach("after")
                scaler.unscale_(optimizer)
                if not self.clips_inside:
                    nn.utils.clip_grad_norm_(module.parameters(), 0.2)
                stepped = bool(scaler.step(optimizer))
                scaler.update()
                if stepped:
                    self.reach("stepped")
                tries.append(Try(self.step, batches, stepped, share.means["loss"]))
            return Outcome(sharded.whole(module), tries)

    def accumulate(self, share, model, scaler):
        batches = []
        for turn, (x, items) in enumerate(share):
            factor = self.reach(turn)
            time.sleep(self.batch_s)
            share.weigh(items.sum())
            for again in range(self.passes):
                loss = model(x, items)
                if not again:
                    share.record(loss=loss)
                scaler.scale(loss * factor).backward()
            if self.clips_inside and turn == len(share) - 1:
                nn.utils.clip_grad_norm_(self.module.parameters(), 0.2)
            batches += [share.index] * (share.weight > 0)
        return batches


class Job:
    def __init__(self, processes, monkeypatch, ranks=1):
        self._processes, self._monkeypatch, self._ranks = processes, monkeypatch, ranks
        self._server = LighthouseServer("127.0.0.1:0", 1)
        processes.callback(self._server.shutdown)
        self._indices = itertools.count()

    def start(self, *scripts):
        """For each script, its replica's ranks."""
        self._monkeypatch.setenv("FTRT_REPLICAS", str(len(scripts)))
        place = self._processes, self._server.address()
        return [
            sharded.start_replica(*place, next(self._indices), script, ranks=self._ranks)
            for script in scripts
        ]

    def events(self, kind):
        return [e for e in fetch_status(self._server.address()).events if e.kind == kind]

    def await_waiting(self, name):
        """Until its request has reached the lighthouse, where it is the only one."""
        wait_until(lambda: fetch_status(self._server.address()).waited_s > 0, what=name)

    def await_event(self, kind, count=1):
        wait_until(lambda: len(self.events(kind)) >= count, what=kind)


def outcomes(*replicas):
    """One for each replica, with the batches of all its ranks."""
    merged = []
    for ranks in replicas:
        results = [rank.result() for rank in ranks]
        tries = [
            same[0]._replace(batches=sorted(b for one in same for b in one.batches))
            for same in zip(*(result.tries for result in results), strict=True)
        ]
        merged.append(Outcome(results[0].weights, tries))
    return merged


def assert_plain(results, **options):
    weights, losses = one_process(**options)
    sharded.assert_same([result.weights for result in results], weights)
    for result in results:
        logged = {one.step: one.loss for one in result.tries if one.stepped}
        torch.testing.assert_close(logged, {s: losses[s] for s in logged}, rtol=0, atol=1e-12)


def dropped(result):
    return [one.step for one in result.tries if not one.stepped]


def batches_at(step, results):
    """Of each replica, in the try that committed."""
    return [one.batches for r in results for one in r.tries if one.step == step and one.stepped]
