"""One replica of `ftrt demo`. It reports to the demo in lines of JSON."""

import contextlib
import itertools
import os
import signal
import sys
import time
from collections.abc import Iterator

import msgspec
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import ftrt
from ftrt.launch.demo.plan import REPLICAS, SYNC_EVERY, Plan, Progress
from ftrt.launch.demo_model import CharDataset, CharTransformer, load_text, loss_fn

BATCH_SIZE = 4
LEARNING_RATE = 3e-3
WARM_UP_STEPS = 10


class Replica:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.index = int(os.environ["REPLICA_GROUP_ID"])
        is_first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        self.is_victim = self.index == plan.victim and is_first_attempt
        torch.set_num_threads(1)  # the model is too small to gain from more
        # The launcher shows each replica its own share of the GPUs.
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        self.device = accelerator or torch.device("cpu")
        if accelerator is not None and is_first_attempt:
            print(f"training on {accelerator.type}")
        torch.manual_seed(0)
        self.data = CharDataset(load_text(plan.text_file))
        self.model = CharTransformer(self.data.vocabulary_size, dropout=0.05).to(self.device)
        if plan.is_exact:
            self.model.double()  # so that the order of a sum hardly shows in the weights
        self.adam = torch.optim.AdamW(self.model.parameters(), LEARNING_RATE)
        self.manager = ftrt.Manager(state={"model": self.model, "optim": self.adam})

    def train(self) -> None:
        with self.manager:
            weights = self._train_ddp() if self.plan.algorithm == "ddp" else self._train_locally()
        np.save(self.plan.weights_file(self.index), weights.cpu().numpy())

    def _train_ddp(self) -> Tensor:
        manager = self.manager
        model = ftrt.DistributedDataParallel(manager, self.model, should_quantize=self.plan.fp8)
        warm_up = torch.optim.lr_scheduler.LinearLR(self.adam, 0.1, total_iters=WARM_UP_STEPS)
        optimizer = ftrt.Optimizer(manager, self.adam, scheduler=warm_up)
        loader = ftrt.ElasticLoader(manager, self.data, BATCH_SIZE, REPLICAS, epochs=10**6)
        for share in loader:
            optimizer.zero_grad()
            losses = []
            for x, y in share:
                losses.append(self._loss(model, x, y))
                share.record(loss=losses[-1])
                self._die_if_due(manager.current_step())
                losses[-1].backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            if optimizer.step():
                self._report(manager.current_step(), losses)
                if self._is_done(manager.current_step(), manager.num_participants()):
                    break
        return _flat(self.model)

    def _train_locally(self) -> Tensor:
        manager = self.manager
        algorithm: contextlib.AbstractContextManager[object]
        if self.plan.algorithm == "diloco":
            outer = torch.optim.SGD(self.model.parameters(), lr=0.7, momentum=0.5, nesterov=True)
            algorithm = ftrt.DiLoCo(
                manager, [self.model], self.adam, outer, SYNC_EVERY, should_quantize=self.plan.fp8
            )
        else:
            algorithm = ftrt.LocalSGD(manager, self.model, self.adam, SYNC_EVERY)
        with algorithm:
            syncs, inner_steps = manager.current_step(), 0
            for x, y in self._own_batches():
                self.adam.zero_grad()
                loss = self._loss(self.model, x, y)
                self._die_if_due(syncs * SYNC_EVERY + inner_steps)
                loss.backward()
                contributions = manager.batches_committed()
                self.adam.step()
                inner_steps += 1
                has_synced = manager.current_step() != syncs
                if has_synced:
                    syncs, inner_steps = manager.current_step(), 0
                step = syncs * SYNC_EVERY + min(inner_steps, SYNC_EVERY - 1)
                self._report(step, [loss])
                # `num_participants` already speaks of the next sync.
                if has_synced and self._is_done(step, manager.batches_committed() - contributions):
                    break
            return _flat(self.model)  # right after a synchronisation, they are the shared ones

    def _loss(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return loss_fn(model(x.to(self.device)), y.to(self.device))

    def _own_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        torch.manual_seed(self.index + REPLICAS * self.manager.current_step())
        loader = DataLoader(self.data, BATCH_SIZE, shuffle=True)
        return itertools.chain.from_iterable(itertools.repeat(loader))

    def _die_if_due(self, step: int) -> None:
        is_due = self.is_victim and step >= self.plan.kill_at
        if is_due and self.manager.num_participants() == self.plan.replicas:
            os.kill(os.getpid(), signal.SIGKILL)

    def _is_done(self, step: int, contributors: int) -> bool:
        """However long the victim takes to return, the others train on until it has."""
        return step >= self.plan.steps and contributors == self.plan.replicas

    def _report(self, step: int, losses: list[Tensor]) -> None:
        loss = float(torch.stack(losses).detach().mean())
        progress = Progress(step, loss, self.manager.num_participants(), time.monotonic())
        os.write(sys.stdout.fileno(), msgspec.json.encode(progress) + b"\n")


def _flat(model: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no traceback
    Replica(msgspec.json.decode(sys.argv[1], type=Plan)).train()
