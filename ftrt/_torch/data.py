"""The DataLoader's private state."""

import contextlib
import multiprocessing.util
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data._utils import worker
from torch.utils.data._utils.worker import _worker_loop


def end_workers(loader: DataLoader[Any]) -> None:
    """Persistent ones too. Iterating again starts new ones."""
    loader._iterator = None


@contextlib.contextmanager
def as_if_no_worker() -> Iterator[None]:
    """`get_worker_info()` gives None meanwhile."""
    info, worker._worker_info = worker._worker_info, None
    try:
        yield
    finally:
        worker._worker_info = info


def at_worker_start(function: Callable[[], None]) -> None:
    """Call `function` first thing in each worker that any DataLoader of this process forks."""

    def if_worker(function: Callable[[], None]) -> None:
        if getattr(multiprocessing.current_process(), "_target", None) is _worker_loop:
            function()

    multiprocessing.util.register_after_fork(function, if_worker)
