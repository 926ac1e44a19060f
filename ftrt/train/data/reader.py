"""Loads batches by their indices, with PyTorch's DataLoader."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from ftrt import _limits
from ftrt._torch.data import end_workers
from ftrt.errors import ConfigError
from ftrt.telemetry import Telemetry
from ftrt.train.data.seeds import seed_generators

Key = tuple[list[int], int | None]
"""A batch's indices, and the seed to load it with."""

_DATALOADER_RULES: dict[str, _limits.Rule[Any]] = {
    "num_workers": _limits.whole(0, 2**15),
    "prefetch_factor": _limits.whole(1, 2**20),
    "timeout": _limits.number("from 0 to 2e6 seconds", 0, _limits.LONGEST_POLL_S),
}


def check_dataset(user: str, dataset: Any, advice: str = "") -> None:
    indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, IterableDataset) or not indexable:
        raise ConfigError(
            f"{user} needs a dataset with __getitem__ and __len__, not an iterable one such "
            f"as {type(dataset).__name__}: any replica must be able to load any batch"
            + f". {advice}"
            * bool(advice)
        )


def check_options(user: str, options: dict[str, Any]) -> None:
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


def as_it_is(batch: Any) -> Any:
    return batch


def own_generator(options: dict[str, Any]) -> None:
    """Or each reading would draw from the global one."""
    if options.get("generator") is None:
        options["generator"] = torch.Generator().manual_seed(torch.initial_seed())


class Reader:
    """Loads any batches, with workers that last from one reading to the next."""

    def __init__(self, dataset: Any, options: dict[str, Any], telemetry: Telemetry) -> None:
        options = dict(options)
        collate = options.pop("collate_fn", None) or default_collate
        batches = _Batches(dataset, collate, options.pop("worker_init_fn", None))
        if options.get("num_workers"):
            options.setdefault("persistent_workers", True)
        own_generator(options)
        self._sampler, self._telemetry = _Sampler(), telemetry
        self._loader: DataLoader[Any] = DataLoader(
            batches,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._sampler,
            collate_fn=as_it_is,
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
