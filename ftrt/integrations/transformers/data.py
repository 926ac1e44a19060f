"""Turns the Trainer's DataLoader into steps that any replica can train on."""

import abc
import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import DataLoader

import ftrt

_LOADING = (
    "collate_fn",
    "num_workers",
    "pin_memory",
    "prefetch_factor",
    "multiprocessing_context",
    "worker_init_fn",
)


def loading_options(dataloader: Any) -> dict[str, Any]:
    return {name: getattr(dataloader, name) for name in _LOADING}


def whole_batch_sampler(dataloader: Any) -> Any:
    """That of the whole dataset, before Accelerate divided it among a replica's ranks."""
    sampler = dataloader.batch_sampler
    return sampler.batch_sampler if isinstance(sampler, BatchSamplerShard) else sampler


class Mark(NamedTuple):
    """Where a stream stands after a step. Only the ranks that have read that step know it."""

    epoch: int
    batches_done: int
    ends_epoch: int


class Batch(NamedTuple):
    inputs: Any
    of_step: int
    """How many batches its step has."""
    is_filler: bool = False
    mark: Mark | None = None


class Steps(abc.ABC):
    loader: Any

    def __init__(self, args: Any, dataloader: Any, batches: int | None) -> None:
        """`batches` are those of an epoch, if that is known."""
        self._args, self._dataloader, self.dataset = args, dataloader, dataloader.dataset
        self.batches_per_step: int = args.gradient_accumulation_steps * args.world_size
        self._batches_per_epoch: int = batches or args.max_steps * self.batches_per_step
        self.steps_per_epoch = max(math.ceil(self._batches_per_epoch / self.batches_per_step), 1)
        if args.max_steps > 0:
            self.steps: int = args.max_steps
            self.samples = self.steps * self.batches_per_step * args.train_batch_size
        else:
            self.steps = math.ceil(args.num_train_epochs * self.steps_per_epoch)
            self.samples = len(dataloader.dataset) * args.num_train_epochs
        self.epochs = math.ceil(self.steps / self.steps_per_epoch) if batches else sys.maxsize

    @abc.abstractmethod
    def open(self, manager: "ftrt.Manager", on_bad_batch: Any) -> None:
        """Make the loader."""

    @abc.abstractmethod
    def first_batches(self) -> Iterator[Any]:
        """The same in every rank, to try the model on."""

    @abc.abstractmethod
    def unpack(self, given: Any) -> Batch:
        """What a share gave."""

    @property
    @abc.abstractmethod
    def epoch(self) -> int:
        """That of the coming step."""

    def ready_dataset(self) -> None:  # noqa: B027 (a stream's reader does this)
        """Before a step's batches are read, and after the callbacks that may change them."""

    @abc.abstractmethod
    def after_step(self, mark: Mark | None) -> float:
        """Gives the epochs that have been trained, as `TrainerState` counts them."""

    @abc.abstractmethod
    def end_epoch(self) -> None: ...

    @abc.abstractmethod
    def resume(self, step: int, saved: dict[str, Any] | None) -> None:
        """`saved` has this object's state and its loader's, if the checkpoint does."""

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Epochs(Steps):
    """Of a dataset that can be indexed, in the order of the Trainer's own sampler."""

    def __init__(self, args: Any, dataloader: Any) -> None:
        self._sampler = whole_batch_sampler(dataloader)
        if not len(self._sampler):
            raise ValueError(
                f"train_dataset gives no batch: it has {len(dataloader.dataset)} samples"
            )
        super().__init__(args, dataloader, len(self._sampler))
        self._length, self._dataset_epoch = len(self.dataset), -1

    def open(self, manager: "ftrt.Manager", on_bad_batch: Any) -> None:
        self.loader = ftrt.ElasticLoader(
            manager,
            self._dataloader.dataset,
            None,
            self.batches_per_step,
            max(self.epochs, 1),
            seed=self._args.seed,
            batch_sampler=self._sampler,
            on_bad_batch=on_bad_batch,
            persistent_workers=self._dataloader.persistent_workers,
            **loading_options(self._dataloader),
        )

    def first_batches(self) -> Iterator[Any]:
        dataset, size = self._dataloader.dataset, self._args.train_batch_size
        return iter(DataLoader(dataset, size, collate_fn=self._dataloader.collate_fn))

    def unpack(self, given: Any) -> Batch:
        done = self._position % self.steps_per_epoch * self.batches_per_step
        return Batch(given, min(self.batches_per_step, self._batches_per_epoch - done))

    @property
    def epoch(self) -> int:
        return self._position // self.steps_per_epoch

    def ready_dataset(self) -> None:
        if (epoch := self.epoch) != self._dataset_epoch and hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        self._dataset_epoch = epoch
        if len(self.dataset) != self._length:
            raise ValueError(
                "ftrt's Trainer does not support a train_dataset whose length changes: it had "
                f"{self._length} samples, and has {len(self.dataset)}"
            )

    def after_step(self, mark: Mark | None) -> float:
        whole, steps = divmod(self._position, self.steps_per_epoch)
        return whole + steps * self.batches_per_step / self._batches_per_epoch

    def end_epoch(self) -> None:
        self._seek(math.ceil(self._position / self.steps_per_epoch) * self.steps_per_epoch)

    def resume(self, step: int, saved: dict[str, Any] | None) -> None:
        if saved is not None:
            self.loader.load_state_dict(saved["loader"])
        else:
            self._seek(step - step % self.steps_per_epoch * self._args.ignore_data_skip)

    def state_dict(self) -> dict[str, Any]:
        return {}  # the loader has it all

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    @property
    def _position(self) -> int:
        return int(self.loader.state_dict()["position"])

    def _seek(self, position: int) -> None:
        self.loader.load_state_dict(self.loader.state_dict() | {"position": position})
