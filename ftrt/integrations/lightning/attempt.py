"""One attempt at a step: this rank's batches, and what the other replicas need to know of them."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer import call
from torch import Tensor

from ftrt.integrations.lightning.data import Batch
from ftrt.integrations.lightning.limits import refuse
from ftrt.integrations.lightning.metrics import MetricStates, Note, Results


class Report(NamedTuple):
    """What running one batch did, apart from its gradient."""

    batch_idx: int
    is_last: bool
    notes: list[Note]
    metric_updates: dict[str, Any]
    outputs: dict[str, Any]
    """The numbers among what `training_step` returned."""
    should_stop: bool


class Attempt:
    """Runs a share's forward and backward passes, and leaves the trainer as it was."""

    def __init__(self, trainer: Trainer, results: Results, metrics: MetricStates) -> None:
        self._trainer, self._results, self._metrics = trainer, results, metrics
        self._loop = trainer.fit_loop.epoch_loop
        # Lightning divides each loss by the batches of a full step, and the loader takes their
        # mean. One of the two is best undone on the loss, but in 16 bits that could overflow.
        scales = getattr(trainer.precision_plugin, "scaler", None) is not None
        self._factor = 1 if scales else trainer.accumulate_grad_batches
        self.reports: list[Report] = []
        self.batch: Any = None
        self.outputs: dict[str, Any] = {}
        """These two are the latest batch's. In hooks they stand in for those of other replicas."""

    def train(self, batches: Iterator[Batch]) -> None:
        trainer = self._trainer
        for batch, batch_idx, counts, is_last in batches:
            batch = trainer.precision_plugin.convert_input(batch)
            batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
            batch = call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=0)
            was_stopping = trainer.should_stop
            with (
                self._results.noting(batch) as notes,
                self._metrics.apart() as updates,
                self._at(batch_idx, is_last),
            ):
                self.batch, self.outputs = batch, self._run(batch, batch_idx)
            stops, trainer.should_stop = trainer.should_stop, was_stopping
            if counts:
                scalars = {name: value for name, value in self.outputs.items() if _is_scalar(value)}
                self.reports.append(Report(batch_idx, is_last, notes, updates, scalars, stops))

    def finish_gradients(self, batches: int) -> None:
        if batches != self._factor:
            for parameter in self._trainer.lightning_module.parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(batches / self._factor)

    @contextmanager
    def _at(self, batch_idx: int, is_last: bool) -> Iterator[None]:
        """For code that reads `trainer.is_last_batch` and the like."""
        progress = self._loop.batch_progress
        ahead, was_last = batch_idx + 1 - progress.current.ready, progress.is_last_batch
        progress.increment_by(ahead, is_last)
        try:
            yield
        finally:
            progress.increment_by(-ahead, was_last)

    def _run(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        trainer, loop = self._trainer, self._loop
        if batch is None:
            return {}
        call._call_callback_hooks(trainer, "on_train_batch_start", batch, batch_idx)
        if (
            call._call_lightning_module_hook(trainer, "on_train_batch_start", batch, batch_idx)
            == -1
        ):
            refuse("on_train_batch_start returning -1", "the other replicas have begun this step")
        with trainer.profiler.profile("run_training_batch"), torch.enable_grad():
            arguments = loop._build_kwargs(OrderedDict(), batch, batch_idx)
            result = loop.automatic_optimization._training_step(arguments)
            if result.closure_loss is None:
                return {}
            loss = result.closure_loss * self._factor
            call._call_strategy_hook(trainer, "backward", loss, trainer.optimizers[0])
        return result.asdict()


def _is_scalar(value: object) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else type(value) in (bool, int, float)
