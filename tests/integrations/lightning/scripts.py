"""What a user would write. Each function uses ftrt's Strategy if it is run as part of a job."""

import fractions
import os
import runpy
import signal
import sys
import time
from pathlib import Path

import lightning as L
import s3fs  # noqa: F401 (or Lightning would import it in each process, as that saves)
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import ftrt
from ftrt.integrations.lightning import Strategy
from tests.support.waiting import wait_until


def in_job():
    return "FTRT_LIGHTHOUSE" in os.environ


def samples(count, seed, flipped=0):
    x = torch.randn(count, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    x = x.to(torch.get_default_dtype())
    y = (x[:, 0] > 0).long() + (x[:, 1] > 0)
    y[:flipped] = 2 - y[:flipped]
    return TensorDataset(x, y)


class Classifier(L.LightningModule):
    def __init__(self, schedule="step", lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
        self.register_buffer("epochs_begun", torch.zeros(()))
        self.batches_seen, self.skipped, self.spoilt = 0, (), ()

    def on_train_epoch_start(self):
        self.smoothing = 0.1 / (1 + self.current_epoch)  # in no checkpoint
        self.epochs_begun += 1  # must not happen twice

    def training_step(self, batch, batch_idx):
        if batch_idx in self.skipped:  # Lightning lets a batch be skipped
            return None
        x, y = batch
        logits = self.net(x)
        loss = nn.functional.cross_entropy(logits, y, label_smoothing=self.smoothing)
        if (self.current_epoch, batch_idx, os.environ.get("REPLICA_GROUP_ID")) in self.spoilt:
            loss = loss * torch.nan
        self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max", sync_dist=True)
        if batch_idx == 1:  # only one replica ever sees this name
            self.log("second", loss, on_step=False, on_epoch=True)
        self.measure(logits, y)
        return loss

    def measure(self, logits, y):
        pass

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.batches_seen += 1
        self.log(
            "returned", outputs.get("loss", 0.0), on_step=False, on_epoch=True, reduce_fx="sum"
        )

    def validation_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("val_loss", loss, sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        adam = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], self.hparams.lr)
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


class WithMetrics(Classifier):
    def __init__(self, schedule):
        super().__init__(schedule)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        scores = {"f1": torchmetrics.F1Score, "recall": torchmetrics.Recall}
        scores |= {"auroc": torchmetrics.AUROC}
        self.scores = torchmetrics.MetricCollection(
            {name: kind("multiclass", num_classes=3) for name, kind in scores.items()}
        )
        self.count = torchmetrics.SumMetric()

    def measure(self, logits, y):
        self.accuracy(logits, y)
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        self.count.update(len(y))
        self.log("count", self.count, on_step=False, on_epoch=True)
        self.scores.update(logits, y)
        self.log_dict(self.scores, on_step=False, on_epoch=True)


class Faults(L.Callback):
    """The replica that writes dies at `place` after `step` steps, and soon comes back."""

    def __init__(self, place=None, step=None, how=signal.SIGKILL):
        self.place, self.step, self.how = place, step, how
        self.steps = []
        """Those that this process took part in, and with how many replicas."""

    def at(self, place, trainer):
        due = in_job() and place == self.place and trainer.global_step == self.step
        if due and (place == "save" or trainer.is_global_zero):
            try:
                Path("died").touch(exist_ok=False)
            except FileExistsError:
                return
            os.kill(os.getpid(), self.how)

    def setup(self, trainer, *_, **__):
        self.trainer = trainer

    def on_train_start(self, *_):
        if int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)):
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
                # Ever longer, so that the job outlasts the replica's return on any machine.
                time.sleep(min(0.02 * 3 ** (trainer.global_step - self.step), 5))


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


class Averaging(callbacks.WeightAveraging):
    def __init__(self):
        super().__init__(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.7))


class Thawing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer, initial_denom_lr=2)


class StopsInOneBatch(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        trainer.should_stop |= (trainer.current_epoch, batch_idx) == (1, 5)


class OneFastClock(callbacks.Timer):
    """Only in the second replica is the time up, from step 5 on."""

    def __init__(self):
        super().__init__("01:00:00:00")

    def setup(self, trainer, *_, **__):
        self.trainer = trainer

    def time_elapsed(self, stage="train"):
        fast = os.environ["REPLICA_GROUP_ID"] == "1" and self.trainer.global_step >= 5
        return 1e6 * (fast or self.trainer.global_step >= 8)


def new_trainer(**options):
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0 if not int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) else 1)
    defaults = {"accelerator": "cpu", "enable_model_summary": False, "log_every_n_steps": 1}
    defaults |= {"accumulate_grad_batches": 4, "enable_progress_bar": False}
    return L.Trainer(**defaults | options)


def training_loader():
    """Each epoch has three steps. The last is short, and so is its last batch."""
    return DataLoader(samples(38, seed=0), batch_size=4)


class UnevenBatches:
    """Ten batches of two to five samples, in another order in each epoch."""

    def __init__(self):
        self.sampler = torch.utils.data.DistributedSampler(range(38), num_replicas=1, rank=0)

    def __len__(self):
        return 10

    def __iter__(self):
        order = iter(self.sampler)
        return ([next(order) for _ in range(2 + batch % 4)] for batch in range(10))


def sampled_loader():
    return DataLoader(samples(38, seed=0), batch_sampler=UnevenBatches())


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*samples(38, seed=0).tensors, strict=True)


def streaming_loader():
    return DataLoader(Stream(), batch_size=4)


def stream_in_two_workers():
    return DataLoader(Stream(), batch_size=4, num_workers=2)


class Curriculum(TensorDataset):
    scale = 1

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x * self.scale, y


def curriculum_loader(workers=0):
    return DataLoader(Curriculum(*samples(38, seed=0).tensors), batch_size=4, num_workers=workers)


def curriculum_in_a_worker():
    return curriculum_loader(workers=1)


class ScalesTheData(L.Callback):
    def on_train_epoch_start(self, trainer, _):
        trainer.train_dataloader.dataset.scale = 1 + trainer.current_epoch


class Shuffling(IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(38).tolist())


class Counter(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.times_trained = nn.Parameter(torch.zeros(38))

    def training_step(self, batch):
        return -self.times_trained[batch].sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.trainer.accumulate_grad_batches)


def count_shuffled(fault):
    trainer = new_trainer(strategy=Strategy(), max_epochs=4, callbacks=[Faults(*fault)])
    trainer.fit(module := Counter(), DataLoader(Shuffling(), batch_size=4, num_workers=1))
    return module.times_trained.tolist()


def fit(
    fault=(),
    schedule="step",
    saving=None,
    patience=None,
    ckpt_path=None,
    checkpointer=False,
    loader="training_loader",
    extras=(),
    scaler=False,
    metrics=False,
    skipped=(),
    spoilt=(),
    on_bad_batch="raise",
    **options,
):
    faults = Faults(*fault)
    saver = callbacks.ModelCheckpoint(**saving or {})
    hooks = [faults, saver, *[Checkpoints()] * (checkpointer and in_job())]
    hooks += [globals()[name]() for name in extras]
    if patience:
        hooks.append(callbacks.EarlyStopping("val_loss", patience=patience))
    options = {"logger": CSVLogger("."), "plugins": [WatchedIO(faults)]} | options
    if scaler:  # it overflows at first, and again whenever it has grown
        growing = torch.amp.GradScaler("cpu", 2.0**22, growth_interval=2)
        options["plugins"].append(L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", growing))
    if in_job():
        options["strategy"] = Strategy(on_bad_batch=on_bad_batch)
    trainer = new_trainer(callbacks=hooks, **options)
    if "mixed" in trainer.precision:
        torch.set_default_dtype(torch.float32)
    module = (WithMetrics if metrics else Classifier)(schedule)
    module.skipped, module.spoilt = skipped, spoilt
    held_out = DataLoader(samples(16, seed=1, flipped=4), batch_size=4)
    trainer.fit(module, globals()[loader](), held_out, ckpt_path=ckpt_path)
    trainer.save_checkpoint("after.ckpt")
    return {
        "weights": module.state_dict(),
        "metrics": {name: value.item() for name, value in trainer.callback_metrics.items()},
        "place": (trainer.global_step, trainer.current_epoch, module.batches_seen),
        "lr": trainer.optimizers[0].param_groups[0]["lr"],
        "best": os.path.relpath(saver.best_model_path or "."),
        "scaler": trainer.precision_plugin.state_dict(),
        "steps": faults.steps,
    }


def example(killed_at, arguments):
    """examples/train_lightning.py, with a replica killed after so many steps."""
    faults = Faults("backward", killed_at) if killed_at else Faults()
    L.LightningModule.configure_callbacks = lambda _: [faults]
    torch.set_default_dtype(torch.float64)
    sys.argv[1:] = arguments
    names = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "train_lightning.py"))
    names["trainer"].validate(dataloaders=names["held_out"], ckpt_path="best")
    return {"weights": names["trainer"].lightning_module.state_dict(), "steps": faults.steps}


class Manual(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


class TakesIterator(Classifier):
    def training_step(self, dataloader_iter): ...


class WithLBFGS(Classifier):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


class ClosesTwice(Classifier):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        closure()
        optimizer.step(closure)


class SkipsTheEpoch(Classifier):
    def on_train_batch_start(self, *_):
        return -1


class ReadOnce(IterableDataset):
    def __init__(self):
        self.samples = iter(Stream())

    def __iter__(self):
        yield from self.samples


class SavesAnObject(L.Callback):
    def state_dict(self):
        return {"when": fractions.Fraction(1, 2)}


def refusals():
    """For each thing that is refused: the error, and the steps that were trained before it."""
    torch.set_default_dtype(torch.float64)
    loader, with_callback = training_loader(), lambda callback: {"callbacks": [callback]}
    cases = {
        "automatic_optimization=False": {"module": Manual(), "accumulate_grad_batches": 1},
        "dataloader_iter": {"module": TakesIterator()},
        "LBFGS": {"module": WithLBFGS()},
        "closure twice": {"module": ClosesTwice()},
        "returning -1": {"module": SkipsTheEpoch()},
        "reload_dataloaders_every_n_epochs": {"reload_dataloaders_every_n_epochs": 1},
        "val_check_interval": {"val_check_interval": {"minutes": 1}},
        "sync_batchnorm": {"sync_batchnorm": True},
        "devices=2": {"devices": 2},
        "num_nodes": {"num_nodes": 2},
        "AsyncCheckpointIO": {"plugins": [L.pytorch.plugins.AsyncCheckpointIO()]},
        "GradientAccumulationScheduler": {
            **with_callback(callbacks.GradientAccumulationScheduler({1: 2})),
            "accumulate_grad_batches": 1,
        },
        "LearningRateFinder": with_callback(callbacks.LearningRateFinder()),
        "StochasticWeightAveraging": with_callback(callbacks.StochasticWeightAveraging(0.1)),
        "save_on_exception": with_callback(callbacks.ModelCheckpoint(save_on_exception=True)),
        "fractions.Fraction": with_callback(SavesAnObject()),
        "several training loaders": {"loader": [loader, loader]},
        "a generator as the training loader": {"loader": (batch for batch in loader)},
        "other samples when it is read again": {"loader": DataLoader(ReadOnce(), batch_size=4)},
        "a second fit": {"fits": 2, "limit_train_batches": 0},
    }
    errors = {}
    for name, options in cases.items():
        module, given = options.pop("module", Classifier()), options.pop("loader", loader)
        fits, quiet = options.pop("fits", 1), {"logger": False}
        trainer = new_trainer(strategy=Strategy(), max_epochs=1, **quiet, **options)
        try:
            for _ in range(fits):
                trainer.fit(module, given)
        except Exception as error:
            errors[name] = f"{type(error).__name__}: {error}", trainer.global_step
        else:
            errors[name] = None
    return errors
