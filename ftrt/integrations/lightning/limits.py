"""What a Trainer may ask for that the replicas could not do right."""

from collections.abc import Iterator
from typing import NoReturn

import torch
from lightning.pytorch import Trainer, callbacks
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

FIXED_STEP = "the batches of a step are fixed for the job"
ONE_FIT = "a replica that restarts could not tell which one the job is in. Launch a job for each"
_NO_TUNING = "tune in a run of its own, without this strategy"
_ONE_FAILURE = (
    "one replica's failure is not the job's. For a job that is stopped, use a Checkpointer"
)
_CALLBACKS = {
    callbacks.GradientAccumulationScheduler: FIXED_STEP,
    callbacks.BatchSizeFinder: _NO_TUNING,
    callbacks.LearningRateFinder: _NO_TUNING,
    callbacks.OnExceptionCheckpoint: _ONE_FAILURE,
    callbacks.StochasticWeightAveraging: "it replaces the schedule. Use WeightAveraging",
    callbacks.ModelPruning: "it replaces parameters, so a replica that joins would have others",
}
_ONE_GRADIENT = "a step's gradient is computed once, by all replicas together"


def refuse(what: str, why: str) -> NoReturn:
    raise MisconfigurationException(f"ftrt's Strategy does not support {what}: {why}")


def check_trainer(trainer: Trainer) -> None:
    for what, why in _unsupported(trainer):
        refuse(what, why)


def _unsupported(trainer: Trainer) -> Iterator[tuple[str, str]]:
    module = trainer.lightning_module
    if not module.automatic_optimization:
        yield "automatic_optimization=False", "write that loop with ftrt.ElasticLoader"
    if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        yield "training_step(dataloader_iter)", "take one batch at a time"
    if trainer.reload_dataloaders_every_n_epochs:
        yield "reload_dataloaders_every_n_epochs", "one loader covers all epochs"
    if getattr(trainer, "_val_check_time_interval", None) is not None:
        yield "a time as val_check_interval", "each replica has its own clock. Give it in batches"
    if trainer._accelerator_connector._layer_sync is not None:
        yield "sync_batchnorm", "the replicas do not run equally many batches"
    if isinstance(trainer.strategy.checkpoint_io, AsyncCheckpointIO):
        yield "AsyncCheckpointIO", "the others must know that a file is whole. Use a Checkpointer"
    for callback in trainer.callbacks:
        for kind, why in _CALLBACKS.items():
            if isinstance(callback, kind):
                yield kind.__name__, why
        if getattr(callback, "save_on_exception", False):
            yield "ModelCheckpoint(save_on_exception=True)", _ONE_FAILURE


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    if isinstance(optimizer, torch.optim.LBFGS):
        refuse("LBFGS", _ONE_GRADIENT)
    if hasattr(optimizer, "consolidate_state_dict"):
        refuse(type(optimizer).__name__, "each rank must hold the optimizer's whole state")


def refuse_second_closure() -> NoReturn:
    refuse("an optimizer that calls its closure twice", _ONE_GRADIENT)
