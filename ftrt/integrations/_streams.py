"""Warns where a trainer's stream is read otherwise than the stock trainer would read it."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset


def warn_of_workers(workers: int) -> None:
    if workers > 1:
        warnings.warn(
            f"an iterable dataset is not divided between its {workers} workers, so its order is "
            "the one that the stock trainer has with one",
            stacklevel=1,
        )


@contextlib.contextmanager
def watching(dataset: Any) -> Iterator[None]:
    """Around the hooks of an epoch's start or end."""
    before = _settings(dataset)
    yield
    if changed := [name for name, value in _settings(dataset).items() if before.get(name) != value]:
        warnings.warn(
            f"a hook has changed {type(dataset).__name__}.{changed[0]} between epochs, but ftrt "
            "reads an iterable dataset ahead, so the change takes effect late or never: have "
            "the dataset go through its epochs by itself",
            stacklevel=1,
        )


def _settings(dataset: Any) -> dict[str, str]:
    if not isinstance(dataset, IterableDataset):
        return {}
    return {
        name: repr(value)
        for name, value in vars(dataset).items()
        if isinstance(value, int | float | str) or (isinstance(value, Tensor) and not value.dim())
    }
