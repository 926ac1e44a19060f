"""Turns a script's DataLoader into a loader whose batches any replica can take."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler

import ftrt
from ftrt.integrations._streams import warn_of_workers
from ftrt.integrations.lightning.limits import refuse
from ftrt.integrations.lightning.stream import Item, Stream

_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)
_ENDLESS = 2**31


class Batch(NamedTuple):
    data: Any
    batch_idx: int
    counts: bool
    """False for padding."""
    is_last: bool
    """Of its epoch."""


def source_of(trainer: Trainer, loaders: list[Any]) -> "Indexed | Streamed":
    if len(loaders) != 1:
        refuse("several training loaders", "join their datasets into one")
    given = loaders[0]
    if not isinstance(given, DataLoader) or type(given).__iter__ is not DataLoader.__iter__:
        why = "any replica must be able to load any batch. Use a plain DataLoader"
        refuse(f"a {type(given).__name__} as the training loader", why)
    options = {name: getattr(given, name) for name in _OPTIONS}
    if given.batch_sampler is None:  # each sample is a batch already
        options["collate_fn"] = functools.partial(_collate_only, given.collate_fn)
    options["seed"] = int(os.environ.get("PL_GLOBAL_SEED", 0))
    options["on_bad_batch"] = trainer.strategy.on_bad_batch
    kind = Streamed if isinstance(given.dataset, IterableDataset) else Indexed
    return kind(trainer, given, options)


class Indexed:
    origin = None
    """A stream's lanes begin where the job resumed, and a joiner must be told where that was."""

    def __init__(self, trainer: Trainer, given: DataLoader[Any], options: dict[str, Any]) -> None:
        if trainer.num_training_batches == math.inf:
            refuse("a sampler with no length", "give it __len__")
        self._batches, per_step = trainer.num_training_batches, trainer.accumulate_grad_batches
        self._steps_per_epoch, self._weight = -(-self._batches // per_step), given.batch_size or 1
        if _is_plain(given) and self._batches == len(given):  # this order takes no memory
            options |= {
                "shuffle": type(given.sampler) is RandomSampler,
                "drop_last": given.drop_last,
            }
        else:
            options["batch_sampler"] = _Epoch(given, self._batches)
        epochs = trainer.max_epochs if (trainer.max_epochs or 0) > 0 else _ENDLESS
        self.loader = ftrt.ElasticLoader(
            trainer.strategy.manager, given.dataset, given.batch_size, per_step, epochs, **options
        )

    def batches(self, share: Any, first: int) -> Iterator[Batch]:
        for data in share:
            share.weigh(self._weight)  # Lightning gives a short batch the weight of a full one
            batch_idx = first + share.index
            yield Batch(data, batch_idx, share.weight > 0, batch_idx + 1 == self._batches)

    def seek(self, epoch: int, step: int) -> None:
        position = epoch * self._steps_per_epoch + step
        self.loader.load_state_dict(self.loader.state_dict() | {"position": position})


class Streamed:
    def __init__(self, trainer: Trainer, given: DataLoader[Any], options: dict[str, Any]) -> None:
        if options["on_bad_batch"] == "skip":
            refuse('on_bad_batch="skip" with an IterableDataset', "that step might end the epoch")
        limit, per_step = trainer.num_training_batches, trainer.accumulate_grad_batches
        if isinstance(trainer.limit_train_batches, int):
            limit = min(limit, trainer.limit_train_batches)
        size, most = given.batch_size or 1, None if limit == math.inf else limit
        stream = Stream(given.dataset, size, given.drop_last, most, options["seed"])
        if not stream.repeats():
            why = (
                "all lanes must read the same. Shuffle with a fixed seed, or the global generators"
            )
            refuse("an IterableDataset that gives other samples when it is read again", why)
        warn_of_workers(given.num_workers)
        self.origin = stream.origin
        options["collate_fn"] = functools.partial(_collate_item, options["collate_fn"])
        self.loader = ftrt.StreamLoader(
            trainer.strategy.manager, stream.lane, 1, per_step, **options
        )

    def batches(self, share: Any, first: int) -> Iterator[Batch]:
        for data, counts, is_last in share:
            share.weigh(int(counts))
            counts = counts and share.weight > 0
            yield Batch(data, first + share.index, counts, counts and is_last)

    def seek(self, epoch: int, step: int) -> None:
        self.origin[:] = epoch, step


def _is_plain(given: DataLoader[Any]) -> bool:
    sampler: Any = given.sampler
    dataset: Any = given.dataset
    if given.batch_size is None or type(sampler) not in (SequentialSampler, RandomSampler):
        return False
    whole = sampler.data_source is dataset and len(sampler) == len(dataset)
    return whole and not (getattr(sampler, "replacement", 0) or getattr(sampler, "generator", None))


class _Epoch:
    """As many batches as Lightning expects. The loader finds `set_epoch` through `sampler`."""

    def __init__(self, given: DataLoader[Any], batches: int) -> None:
        self._single = given.batch_sampler is None
        self.sampler: Any = given.sampler if self._single else given.batch_sampler
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        listed = list(itertools.islice(self.sampler, self._batches))
        if len(listed) < self._batches:
            what = f"a sampler that gives {len(listed)} batches after a length of {self._batches}"
            refuse(what, "set limit_train_batches to a number that every epoch has")
        return ([index] for index in listed) if self._single else iter(listed)


def _collate_only(collate: Callable[[Any], Any], samples: list[Any]) -> Any:
    return collate(samples[0])


def _collate_item(collate: Callable[[Any], Any], items: list[Item]) -> tuple[Any, bool, bool]:
    samples, counts, is_last = items[0]
    return collate(samples), counts, is_last
