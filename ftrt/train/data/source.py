"""Loads a rank's batches with PyTorch's DataLoader, ahead of the steps that will ask for them."""

import collections
import contextlib
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from ftrt import _limits
from ftrt._torch.data import end_workers
from ftrt.errors import ConfigError
from ftrt.telemetry import Telemetry
from ftrt.train.data.plan import Assignment, Plan, Seat

Key = tuple[list[int], int | None]
"""A batch's indices, and the seed to load it with."""
SeedFor = Callable[..., int | None]
"""`Plan.random_seed`, or one that gives None so that the generators are left alone."""
_INDICES_AHEAD = 2048


def seed_generators(seed: int | None) -> None:
    if seed is None:
        return
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    # torch.manual_seed would queue a call, with its traceback, for each device that is not in use.
    for device in (torch.cuda, torch.xpu):
        if device.is_initialized():
            device.manual_seed_all(seed)


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    """Puts back what `seed_generators` changes."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    devices = [(d, d.get_rng_state()) for d in (torch.cuda, torch.xpu) if d.is_initialized()]
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        for device, state in devices:
            device.set_rng_state(state)


_DATALOADER_RULES: dict[str, _limits.Rule[Any]] = {
    "num_workers": _limits.whole(0, 2**15),
    "prefetch_factor": _limits.whole(1, 2**20),
    "timeout": _limits.number("from 0 to 2e6 seconds", 0, _limits.LONGEST_POLL_S),
}


def check_source(user: str, dataset: Any, options: dict[str, Any]) -> None:
    indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, IterableDataset) or not indexable:
        raise ConfigError(
            f"{user} needs a dataset with __getitem__ and __len__, not an iterable one such "
            f"as {type(dataset).__name__}: any replica must be able to load any batch"
        )
    for name in ("sampler", "batch_sampler"):
        if options.pop(name, None) is not None:
            raise ConfigError(f"{user} chooses the samples itself, and takes no {name}")
    for name, rule in _DATALOADER_RULES.items():
        if options.get(name) is not None:
            options[name] = rule.argument(name, options[name])
    if not options.get("in_order", True):
        raise ConfigError(f"{user} needs its batches in order, and takes no in_order=False")


class _Batches:
    """The user's dataset, a batch at a time, so that each can be loaded under its own seed."""

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[Any], Any],
        init_worker: Callable[[int], None] | None,
    ) -> None:
        self._dataset, self._collate, self._init_worker = dataset, collate, init_worker

    def __getitem__(self, key: Key) -> Any:
        indices, seed = key
        seed_generators(seed)
        if many := getattr(self._dataset, "__getitems__", None):
            return self._collate(many(indices))
        return self._collate([self._dataset[index] for index in indices])

    def init_worker(self, worker: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self._dataset)  # as its code expects
        if self._init_worker is not None:
            self._init_worker(worker)


class _Sampler:
    def __init__(self) -> None:
        self.keys: Callable[[], Iterator[Key]] = lambda: iter(())

    def __iter__(self) -> Iterator[Key]:
        return self.keys()


def _as_it_is(batch: Any) -> Any:
    return batch


class Reader:
    """Loads any batches, with workers that last from one reading to the next."""

    def __init__(self, dataset: Any, options: dict[str, Any], telemetry: Telemetry) -> None:
        options = dict(options)
        collate = options.pop("collate_fn", None) or default_collate
        batches = _Batches(dataset, collate, options.pop("worker_init_fn", None))
        if options.get("num_workers"):
            options.setdefault("persistent_workers", True)
        if options.get("generator") is None:  # or each reading would draw from the global one
            options["generator"] = torch.Generator().manual_seed(torch.initial_seed())
        self._sampler, self._telemetry = _Sampler(), telemetry
        self._loader: DataLoader[Any] = DataLoader(
            batches,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._sampler,
            collate_fn=_as_it_is,
            worker_init_fn=batches.init_worker,
            **options,
        )

    def read(self, keys: Callable[[], Iterator[Key]]) -> Iterator[Any]:
        loader, self._sampler.keys = self._loader, keys
        if loader.num_workers or loader.pin_memory or loader.timeout:
            return iter(loader)
        # The DataLoader would add nothing but its own cost.
        return map(self.load_here, keys())

    def load_here(self, key: Key) -> Any:
        profiled = self._telemetry.begin_range("ftrt::load")
        try:
            return self._loader.dataset[key]
        finally:
            self._telemetry.end_range(profiled)

    def close(self) -> None:
        """Let the workers go."""
        end_workers(self._loader)


class Fetcher:
    def __init__(self, reader: Reader, plan: Plan, steps: int, seed_for: SeedFor) -> None:
        self._reader, self.plan, self._steps, self.seed_for = reader, plan, steps, seed_for
        self._batches: Iterator[Any] = iter(())
        self._coming: collections.deque[tuple[int, int]] = collections.deque()
        """The epoch and number of each batch that `_batches` is known to give next."""
        self._ahead: list[Any] = []
        """The first of them, or the error that loading it raised, if it has been read already."""

    def read_ahead(self) -> None:
        """Load a step's first batch while its round is on the wire, in case the seat stays."""
        if self._coming and not self._ahead:
            try:
                self._ahead = [next(self._batches), None]
            except Exception as error:  # it belongs inside `for batch in share`
                self._ahead = [None, error]

    def fetch(self, step: int, seat: Seat, wanted: list[Assignment]) -> Any:
        """The first of `wanted`. Prefetching assumes the rest, and then that the seat stays."""
        ahead, self._ahead = self._ahead, []
        if not self._coming or self._coming[0] != wanted[0][:2]:
            ahead = []
            self._batches = self._reader.read(lambda: self._keys(step, seat, wanted))
        try:
            batch, error = ahead or (next(self._batches), None)
            if error is not None:
                raise error
        except BaseException:
            self._coming = collections.deque()
            raise
        self._coming.popleft()
        return batch

    def load_here(self, assignment: Assignment) -> Any:
        return self._reader.load_here(self._key(assignment))

    def culprit(self, assignment: Assignment) -> int | None:
        """The place in its batch of a sample that raises even when it is loaded alone."""
        indices, seed = self._key(assignment)
        for place, index in enumerate(indices):
            try:
                self._reader.load_here(([index], seed))
            except Exception:
                return place
        return None

    def _key(self, assignment: Assignment) -> Key:
        epoch, batch = assignment[:2]
        return self.plan.indices(epoch, batch), self.seed_for("load", epoch, batch)

    def _keys(self, step: int, seat: Seat, first: list[Assignment]) -> Iterator[Key]:
        plan = self.plan
        later = (a for after in range(step + 1, self._steps) for a in plan.share(after, seat))
        assignments = itertools.chain(first, later)
        coming = self._coming = collections.deque()
        # Many at a time, since code that runs once between two batches runs from a cold cache.
        size = max(_INDICES_AHEAD // plan.batch_size, 1)
        run = list(itertools.islice(assignments, size))
        coming.extend(assignment[:2] for assignment in run)
        while run:
            keys, run = list(map(self._key, run)), list(itertools.islice(assignments, size))
            coming.extend(assignment[:2] for assignment in run)
            yield from keys

    def close(self) -> None:
        self._batches, self._coming, self._ahead = iter(()), collections.deque(), []
        self._reader.close()
