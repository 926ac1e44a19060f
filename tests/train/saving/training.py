"""A job that checkpoints, and the run in plain PyTorch that it must equal."""

import logging
import re
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard

import ftrt
from ftrt.ckpt.disk.export import export


class Training:
    """Every replica sees the same data, so any quorum equals one process bit for bit."""

    def __init__(self, seed=0, width=3, mesh=None):
        torch.manual_seed(seed)
        self.model = torch.nn.Linear(2, width)
        if mesh is not None:
            fully_shard(self.model, mesh=mesh)
        self.optim = torch.optim.AdamW(self.model.parameters(), lr=0.1)
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.optim, [2, 7], 0.5)
        self.objects = {"model": self.model, "optim": self.optim, "schedule": self.schedule}

    def backward(self, step):
        self.optim.zero_grad()
        self.model(torch.tensor([[1.0, step]])).square().sum().backward()

    def step(self):
        self.optim.step()
        self.schedule.step()

    def state(self):
        return {name: item.state_dict() for name, item in self.objects.items()}

    def run(self, manager, until):
        """Returns the steps that it trained."""
        trained = []
        while manager.current_step() < until:
            manager.start_quorum()
            step = manager.current_step()
            self.backward(step)
            manager.allreduce(torch.ones(1)).wait()
            if manager.should_commit():
                self.step()
                trained.append(step)
        return trained


def reference(steps, **options):
    training = Training(**options)
    for step in range(steps):
        training.backward(step)
        training.step()
    return training.state()


def job(directory, until, every=5, keep=3, seed=0, width=3):
    training = Training(seed, width)
    with ftrt.Manager(state=training.objects) as manager:
        ftrt.Checkpointer(manager, directory, every, keep)
        return training.run(manager, until), training.state(), manager.batches_committed()


def steps_in(directory):
    return sorted(int(path.name[5:]) for path in Path(directory).glob("step-*"))


def complaints(caplog, word):
    warnings = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    # A temporary folder is named after its test, and so may hold the word too.
    return [text for text in warnings if word in re.sub(r"/test_\w+", "", text)]


def model_in(directory, step, scratch):
    export(str(directory), scratch / "exported", step, "model", patience_s=1)
    return load_file(scratch / "exported")
