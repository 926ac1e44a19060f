"""Turns the Trainer's DataLoader into steps that any replica can train on."""

import math
from collections.abc import Iterator
from typing import Any

from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler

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


class Epochs:
    """The steps of a dataset that has a length."""

    def __init__(self, args: Any, dataloader: Any) -> None:
        if isinstance(dataloader.dataset, IterableDataset):
            raise ValueError("ftrt's Trainer does not support an IterableDataset")
        self._args, self._dataloader = args, dataloader
        self._batches = whole_batch_sampler(dataloader)
        if not isinstance(self._batches.sampler, RandomSampler | SequentialSampler):
            raise ValueError("ftrt's Trainer does not support group_by_length or other samplers")
        self.batches_per_step: int = args.gradient_accumulation_steps * args.world_size
        self.steps_per_epoch = max(math.ceil(len(self._batches) / self.batches_per_step), 1)
        if args.max_steps > 0:
            self.steps: int = args.max_steps
            self.samples = self.steps * self.batches_per_step * args.train_batch_size
        else:
            self.steps = math.ceil(args.num_train_epochs * self.steps_per_epoch)
            self.samples = len(dataloader.dataset) * args.num_train_epochs
        self.epochs = math.ceil(self.steps / self.steps_per_epoch)

    def open(self, manager: "ftrt.Manager", on_bad_batch: Any) -> None:
        args, batches = self._args, self._batches
        self.loader = ftrt.ElasticLoader(
            manager,
            self._dataloader.dataset,
            batches.batch_size,
            self.batches_per_step,
            max(self.epochs, 1),
            shuffle=isinstance(batches.sampler, RandomSampler),
            seed=args.seed,
            drop_last=batches.drop_last,
            on_bad_batch=on_bad_batch,
            **loading_options(self._dataloader),
        )

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

    @property
    def epoch(self) -> float:
        """How many epochs have been trained, as `TrainerState` counts them."""
        whole, steps = divmod(int(self.loader.state_dict()["position"]), self.steps_per_epoch)
        return whole + steps * self.batches_per_step / len(self._batches)

    @property
    def batches_of_step(self) -> int:
        done = self.loader.state_dict()["position"] % self.steps_per_epoch * self.batches_per_step
        return int(min(self.batches_per_step, len(self._batches) - done))

    def first_batches(self) -> Iterator[Any]:
        """The same in every rank, for a look at the loss."""
        dataset, size = self._dataloader.dataset, self._args.train_batch_size
        return iter(DataLoader(dataset, size, collate_fn=self._dataloader.collate_fn))

    def end_epoch(self) -> None:
        self._seek(math.ceil(self.epoch) * self.steps_per_epoch)

    def resume(self, step: int) -> None:
        self._seek(step - step % self.steps_per_epoch if self._args.ignore_data_skip else step)

    def _seek(self, position: int) -> None:
        self.loader.load_state_dict(self.loader.state_dict() | {"position": position})
