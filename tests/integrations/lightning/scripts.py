"""What a user would write. Each function uses ftrt's Strategy if it is run as part of a job."""

import os
import signal
import time
from pathlib import Path

import lightning as L
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ftrt
from ftrt.integrations.lightning import Strategy
from tests.support.waiting import wait_until


def in_job():
    return "FTRT_LIGHTHOUSE" in os.environ


def samples(count, seed, flipped=0):
    x = torch.randn(count, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    y = (x[:, 0] > 0).long() + (x[:, 1] > 0)
    y[:flipped] = 2 - y[:flipped]
    return TensorDataset(x, y)


class Classifier(L.LightningModule):
    def __init__(self, schedule="step", lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        scores = {"f1": torchmetrics.F1Score, "recall": torchmetrics.Recall}
        scores |= {"auroc": torchmetrics.AUROC}
        self.scores = torchmetrics.MetricCollection(
            {name: kind("multiclass", num_classes=3) for name, kind in scores.items()}
        )
        self.register_buffer("epochs_begun", torch.zeros(()))
        self.batches_seen = 0

    def on_train_epoch_start(self):
        self.smoothing = 0.1 / (1 + self.current_epoch)  # in no checkpoint
        self.epochs_begun += 1  # must not happen twice

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self.net(x)
        loss = nn.functional.cross_entropy(logits, y, label_smoothing=self.smoothing)
        self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max", sync_dist=True)
        if batch_idx == 1:  # only one replica ever sees this name
            self.log("second", loss, on_step=False, on_epoch=True)
        self.accuracy(logits, y)
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        self.scores.update(logits, y)
        self.log_dict(self.scores, on_step=False, on_epoch=True)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.batches_seen += 1
        self.log("returned", outputs["loss"], on_step=False, on_epoch=True, reduce_fx="sum")

    def validation_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("val_loss", loss, sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        adam = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        schedules = torch.optim.lr_scheduler
        config = {
            "step": lambda: {
                "scheduler": schedules.LinearLR(adam, 1, 0.5, 20),
                "interval": "step",
            },
            "cycle": lambda: {
                "scheduler": schedules.OneCycleLR(
                    adam, self.hparams.lr, self.trainer.estimated_stepping_batches
                ),
                "interval": "step",
            },
            "epoch": lambda: schedules.ExponentialLR(adam, 0.8),
            "plateau": lambda: {
                "scheduler": schedules.ReduceLROnPlateau(adam, "max", 0.5, patience=0),
                "monitor": "loss_epoch",
            },
        }
        return {"optimizer": adam, "lr_scheduler": config[self.hparams.schedule]()}

    def on_save_checkpoint(self, checkpoint):
        checkpoint["batches_seen"] = self.batches_seen

    def on_load_checkpoint(self, checkpoint):
        self.batches_seen = checkpoint["batches_seen"]


class Faults(L.Callback):
    """The first replica to get to `place` at `step` dies, and is back two steps later."""

    def __init__(self, place=None, step=None, how=signal.SIGKILL, writer=True):
        self.place, self.step, self.how, self.writer = place, step, how, writer
        self.steps = []
        """Those that this process took part in, and with how many replicas."""

    def at(self, place, trainer):
        due = in_job() and place == self.place and trainer.global_step == self.step
        if due and (place == "save" or trainer.is_global_zero == self.writer):
            try:
                Path("died").touch(exist_ok=False)
            except FileExistsError:
                return
            os.kill(os.getpid(), self.how)

    def setup(self, trainer, *_, **__):
        self.trainer = trainer

    def on_train_start(self, *_):
        if int(os.environ.get("ATTEMPT", 0)):
            Path("back").touch()

    def on_before_backward(self, trainer, *_):
        self.at("backward", trainer)

    def on_validation_batch_start(self, trainer, *_):
        self.at("validation", trainer)

    def on_before_optimizer_step(self, trainer, *_):
        if in_job():
            self.steps.append(
                (trainer.global_step + 1, trainer.strategy.manager.num_participants())
            )
            if self.place and trainer.global_step == self.step + 1:
                wait_until(Path("back").exists)
            if self.place and trainer.global_step > self.step and self.steps[-1][1] < replicas():
                time.sleep(0.1)  # so that the job outlasts the replica's return


def replicas():
    return int(os.environ["FTRT_REPLICAS"])


class WatchedIO(TorchCheckpointIO):
    def __init__(self, faults):
        self.faults = faults

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.faults.at("save", self.faults.trainer)
        super().save_checkpoint(checkpoint, path, storage_options)
        with open("saves", "a") as saves:
            print(Path(path).name, file=saves)


class Checkpoints(L.Callback):
    def on_fit_start(self, trainer, _):
        ftrt.Checkpointer(trainer.strategy.manager, "job-state", every=2)


def new_trainer(**options):
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0 if not int(os.environ.get("ATTEMPT", 0)) else 1)
    defaults = {"accelerator": "cpu", "enable_model_summary": False, "log_every_n_steps": 1}
    defaults |= {"strategy": Strategy() if in_job() else "auto", "accumulate_grad_batches": 4}
    return L.Trainer(**defaults | options)


def training_loader():
    """Each epoch has three steps. The last is short, and so is its last batch."""
    return DataLoader(samples(38, seed=0), batch_size=4)


def fit(
    fault=(),
    schedule="step",
    saving=None,
    patience=None,
    ckpt_path=None,
    checkpointer=False,
    loader="training_loader",
    extras=(),
    **options,
):
    faults = Faults(*fault)
    saver = callbacks.ModelCheckpoint(**saving or {})
    hooks = [faults, saver, *[Checkpoints()] * (checkpointer and in_job())]
    hooks += [globals()[name]() for name in extras]
    if patience:
        hooks.append(callbacks.EarlyStopping("val_loss", patience=patience))
    options = {"logger": CSVLogger("."), "plugins": [WatchedIO(faults)]} | options
    trainer = new_trainer(callbacks=hooks, **options)
    module = Classifier(schedule)
    held_out = DataLoader(samples(16, seed=1, flipped=4), batch_size=4)
    trainer.fit(module, globals()[loader](), held_out, ckpt_path=ckpt_path)
    trainer.save_checkpoint("after.ckpt")
    return {
        "weights": module.state_dict(),
        "metrics": {name: value.item() for name, value in trainer.callback_metrics.items()},
        "place": (trainer.global_step, trainer.current_epoch, module.batches_seen),
        "lr": trainer.optimizers[0].param_groups[0]["lr"],
        "best": os.path.relpath(saver.best_model_path or "."),
        "steps": faults.steps,
    }
