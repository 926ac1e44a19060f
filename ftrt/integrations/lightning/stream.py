"""An IterableDataset as lanes: the n-th has the n-th batch of each step, through all epochs.

A dataset cannot be asked for part of itself, so each lane reads all of it. In return the steps are
those of one process, and every lane knows where an epoch ends.
"""

import copy
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from lightning_utilities import apply_to_collection

Item = tuple[list[Any], bool, bool]
"""A batch's samples, whether it counts or pads a short step, and whether it ends the epoch."""


@dataclass
class Stream:
    dataset: Any
    batch_size: int
    drop_last: bool
    most_batches: int | None
    seed: int
    origin: list[int] = field(default_factory=lambda: [0, 0])
    """The epoch, and the step in it, at which the lanes begin."""

    def lane(self, lane: int, lanes: int) -> "Lane":
        return Lane(self, lane, lanes)

    def repeats(self) -> bool:
        """Judged by the first batch. The loader checks the rest when a lane changes hands."""
        with isolate_rng():
            first, again = (_values(next(self.steps(0, 1), [])) for _ in range(2))
        return first == again

    def steps(self, epoch: int, per_step: int) -> Iterator[list[list[Any]]]:
        batches = itertools.islice(self._batches(), self.most_batches)
        for step in itertools.count():
            self._seed(epoch, step)
            if not (taken := list(itertools.islice(batches, per_step))):
                return
            yield taken

    def _batches(self) -> Iterator[list[Any]]:
        samples = iter(copy.copy(self.dataset))  # it may be its own iterator
        least = self.batch_size if self.drop_last else 1
        while len(batch := list(itertools.islice(samples, self.batch_size))) >= least:
            yield batch

    def _seed(self, epoch: int, step: int) -> None:
        """The same in all lanes, or a dataset that shuffles would give each another order."""
        seed = int(np.random.SeedSequence([self.seed, epoch, step]).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)


class Lane:
    def __init__(self, stream: Stream, lane: int, lanes: int) -> None:
        self._stream, self._lane, self._lanes = stream, lane, lanes
        self._epoch, self._step = stream.origin

    def state_dict(self) -> dict[str, int]:
        """So that whoever takes the lane over reads only this epoch again."""
        return {"epoch": self._epoch, "step": self._step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._epoch, self._step = state["epoch"], state["step"]

    def __iter__(self) -> Iterator[Item]:
        while True:
            steps = itertools.islice(self._stream.steps(self._epoch, self._lanes), self._step, None)
            if (batches := next(steps, None)) is None:
                raise ValueError(f"the dataset has no batch for step {self._step} of an epoch")
            while batches is not None:
                following, counts = next(steps, None), self._lane < len(batches)
                is_last = following is None and self._lane + 1 == len(batches)
                self._epoch += following is None
                self._step = 0 if following is None else self._step + 1
                yield batches[self._lane if counts else 0], counts, is_last
                batches = following


def _values(samples: object) -> str:
    found: list[Any] = []
    kinds = torch.Tensor, np.ndarray, np.generic, str, bytes, int, float
    apply_to_collection(samples, kinds, found.append, allow_frozen=True)
    return repr([value.tolist() if hasattr(value, "tolist") else value for value in found])
