"""An iterable dataset as the stock Trainer's steps, batch for batch and epoch for epoch.

Lane i of the `StreamLoader` is the i-th batch of every step. The lanes of one process share one
reading of the dataset, so each process reads all of it, as the stock Trainer's first rank does.
"""

import copy
import functools
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from transformers import set_seed

import ftrt
from ftrt.integrations._streams import warn_of_workers
from ftrt.integrations.transformers.data import Batch, Mark, Steps, loading_options

_STEPS_KEPT = 16
"""More than lanes are apart by reading ahead."""


class _Place(NamedTuple):
    epoch: int
    step: int
    """Within the epoch."""
    state: Any = None
    """The dataset's, before that step. Without one, the epoch is read again up to there."""


def _shuffles(source: Any) -> bool:
    """Whether a stream of Hugging Face's has a shuffle buffer, which its state leaves out."""
    inner = [getattr(source, name, None) for name in ("_ex_iterable", "ex_iterable")]
    inner += getattr(source, "ex_iterables", ())
    is_buffer = type(source).__name__ == "BufferShuffledExamplesIterable"
    return is_buffer or any(_shuffles(part) for part in inner if part is not None)


class _Reader:
    def __init__(self, dataloader: Any, lanes: int, seed: int) -> None:
        self._dataset, self._lanes, self._seed = dataloader.dataset, lanes, seed
        self._size, self._drop_last = dataloader.batch_size, dataloader.drop_last
        self.has_state = hasattr(self._dataset, "state_dict") and not _shuffles(self._dataset)
        self._recent: dict[tuple[int, int], tuple[list[Any], Any]] = {}
        """By epoch and step: its batches, and the dataset's state after them."""
        self._next: tuple[int, int] | None = None

    def step(self, place: _Place) -> tuple[list[Any], _Place]:
        """Its batches, as lists of samples, and the place of the next step."""
        batches, state = self._read(place)
        if not batches:
            raise ValueError(f"train_dataset gives no batch in epoch {place.epoch}")
        after = _Place(place.epoch, place.step + 1, state)
        goes_on = len(batches) == self._lanes and self._read(after)[0]
        return batches, after if goes_on else _Place(place.epoch + 1, 0)

    def _read(self, place: _Place) -> tuple[list[Any], Any]:
        epoch, wanted, state = place
        if (epoch, wanted) in self._recent:
            return self._recent[epoch, wanted]
        at, self._next = self._next, None  # so that after an error it is opened anew
        if at is None or at[0] != epoch or at[1] > wanted or (at[1] < wanted and state):
            at = epoch, wanted if state else 0
            self._open(epoch, state)
        for step in range(at[1], wanted + 1):
            self._seed_for(epoch, step)
            batches = [
                list(itertools.islice(self._samples, self._size)) for _ in range(self._lanes)
            ]
            batches = [b for b in batches if len(b) >= (self._size if self._drop_last else 1)]
            after = copy.deepcopy(self._opened.state_dict()) if self.has_state else None
            self._recent[epoch, step] = batches, after
            if len(self._recent) > _STEPS_KEPT:
                del self._recent[next(iter(self._recent))]
        self._next = epoch, wanted + 1
        return batches, after

    def _open(self, epoch: int, state: Any) -> None:
        # A copy, since a dataset remembers the state that it was given.
        self._opened = copy.deepcopy(self._dataset) if self.has_state else self._dataset
        if hasattr(self._opened, "set_epoch"):
            self._opened.set_epoch(epoch)
        if state:
            self._opened.load_state_dict(copy.deepcopy(state))
        self._seed_for(epoch, "open")
        self._samples = iter(self._opened)

    def _seed_for(self, *place: object) -> None:
        set_seed(zlib.crc32(repr((self._seed, place)).encode()))

    def __getstate__(self) -> dict[str, Any]:
        """For a worker that is not forked."""
        return vars(self) | {"_next": None, "_samples": None, "_opened": None}

    def forget_reading(self) -> None:
        self._next = None


class _Lane:
    def __init__(self, reader: _Reader, first: list[int], lane: int, lanes: int) -> None:
        self._reader, self._place, self._lane, self._lanes = reader, _Place(*first), lane, lanes

    def __iter__(self) -> Iterator[Batch]:
        while True:
            place = self._place
            batches, self._place = self._reader.step(place)
            done = place.step * self._lanes + len(batches)
            mark = Mark(place.epoch, done, int(self._place.epoch > place.epoch))
            is_filler = self._lane >= len(batches)  # in an epoch's last step
            yield Batch(batches[0 if is_filler else self._lane], len(batches), is_filler, mark)

    def state_dict(self) -> dict[str, Any]:
        return self._place._asdict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._place = _Place(**state)


def _collated(collate: Callable[[Any], Any], one: list[Batch]) -> Batch:
    # Collators may change their samples, which other lanes have yet to read.
    return one[0]._replace(inputs=collate(copy.deepcopy(one[0].inputs)))


class Stream(Steps):
    def __init__(self, args: Any, dataloader: Any) -> None:
        batches = None
        if hasattr(dataloader.dataset, "__len__"):
            whole, rest = divmod(len(dataloader.dataset), dataloader.batch_size)
            batches = whole + bool(rest and not dataloader.drop_last)
        super().__init__(args, dataloader, batches)
        self._reader = _Reader(dataloader, self.batches_per_step, args.seed)
        self._first = [0, 0]
        """The epoch and the step at which the loader began."""
        self._mark = Mark(0, 0, 0)
        self._checksum = self._jobs_checksum = self._checksum_of_first_batch()

    def open(self, manager: "ftrt.Manager", on_bad_batch: Any) -> None:
        options = loading_options(self._dataloader)
        options["collate_fn"] = functools.partial(_collated, options["collate_fn"])
        warn_of_workers(options["num_workers"])
        options["num_workers"] = min(options["num_workers"], 1)  # each would read all the samples
        self.loader = ftrt.StreamLoader(
            manager,
            functools.partial(_Lane, self._reader, self._first),
            1,
            self.batches_per_step,
            seed=self._args.seed,
            on_bad_batch=on_bad_batch,
            **options,
        )

    def first_batches(self) -> Iterator[Any]:
        reader, place = _Reader(self._dataloader, 1, self._args.seed), _Place(0, 0)
        while place.epoch == 0:
            (samples,), place = reader.step(place)
            yield self._dataloader.collate_fn(samples)

    def _checksum_of_first_batch(self) -> int:
        values = next(self.first_batches()).values()
        # Whole numbers only, which no machine's rounding changes.
        tensors = [v for v in values if isinstance(v, torch.Tensor) and not v.is_floating_point()]
        return zlib.crc32(repr([tensor.tolist() for tensor in tensors]).encode())

    def unpack(self, given: Any) -> Batch:
        # Here and not in the heal, which would take an error for a passing fault.
        if self._jobs_checksum != self._checksum:
            raise ValueError(
                "train_dataset begins with other samples than the job's: it must give the same "
                "ones in every replica, so give its shuffle a seed"
            )
        return Batch(*given)

    @property
    def epoch(self) -> int:
        return self._mark.epoch + self._mark.ends_epoch

    def after_step(self, mark: Mark | None) -> float:
        self._mark = mark or self._mark
        return self._mark.epoch + self._mark.batches_done / self._batches_per_epoch

    def end_epoch(self) -> None:
        raise ValueError("ftrt's Trainer does not support should_epoch_stop on an iterable dataset")

    def resume(self, step: int, saved: dict[str, Any] | None) -> None:
        if saved is not None:
            self.load_state_dict(saved["data"])
            self.loader.load_state_dict(saved["loader"])
        elif not self._args.ignore_data_skip:
            place = _Place(0, 0)
            for _ in range(step):
                place = self._reader.step(place)[1]
            self._first[:] = place.epoch, place.step
            self._mark = Mark(place.epoch, place.step * self.batches_per_step, 0)
        if self._dataloader.num_workers:
            self._reader.forget_reading()  # its files and threads would not survive the fork
        elif not (self._reader.has_state or self._mark.ends_epoch):
            # Now, since the other replicas would wait for this once it has joined.
            self._reader.step(_Place(self.epoch, self._mark.batches_done // self.batches_per_step))

    def state_dict(self) -> dict[str, Any]:
        return {
            "first": list(self._first),
            "mark": list(self._mark),
            "checksum": self._jobs_checksum,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._jobs_checksum = state["checksum"]
        self._first[:], self._mark = state["first"], Mark(*state["mark"])
