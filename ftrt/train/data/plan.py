"""Which samples of a dataset each step trains on.

The default order is part of what a checkpoint means, so it must never change.
"""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftrt.errors import StateMismatch
from ftrt.train.data.seeds import Seeds, hash_of
from ftrt.train.data.source import require_same

_BLOCK = 8192
"""How many places of the order are worked out at a time."""
_ROUNDS = 8


class Order(ABC):
    """Each epoch's batches. A step takes the next `batches_per_step`, and never spans epochs."""

    batch_size: int | None
    """None if the batches differ."""
    batches_per_step: int
    is_known_ahead = True
    """Whether an epoch may be asked for before the one before it has been trained."""

    @property
    @abstractmethod
    def steps_per_epoch(self) -> int:
        """Those of the first."""

    @abstractmethod
    def locate(self, position: int, epochs: int) -> tuple[int, int]:
        """A step's epoch, and its number within that. Past the end, it is `epochs` or more."""

    @abstractmethod
    def batches_in(self, epoch: int) -> int: ...

    @abstractmethod
    def samples_in(self, epoch: int, first: int, batches: int) -> int: ...

    @abstractmethod
    def indices(self, epoch: int, batch: int) -> list[Any]: ...

    @abstractmethod
    def checksum(self, epoch: int) -> int | None:
        """None if replicas with the same settings cannot have different orders."""

    @abstractmethod
    def state_at(self, position: int) -> dict[str, Any]:
        """What `require_same` needs."""

    @abstractmethod
    def require_same(self, state: Mapping[str, Any]) -> None: ...

    def differs(self, epoch: int) -> str:
        return (
            f"the sampler's order of epoch {epoch} is not the same throughout the job. It must "
            "follow from the epoch alone: let it draw from the global generators, or from one that "
            "every replica seeds alike"
        )


@dataclasses.dataclass(frozen=True)
class Plan(Order):
    """The default order."""

    samples: int
    batch_size: int
    batches_per_step: int
    shuffle: bool
    seed: int
    drop_last: bool

    @functools.cached_property
    def kept(self) -> int:
        """The samples of an epoch."""
        return self.samples - self.samples % self.batch_size * self.drop_last

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.kept // (self.batch_size * self.batches_per_step))

    def locate(self, position: int, epochs: int) -> tuple[int, int]:
        return divmod(position, self.steps_per_epoch)

    def batches_in(self, epoch: int) -> int:
        return -(-self.kept // self.batch_size)

    def samples_in(self, epoch: int, first: int, batches: int) -> int:
        return min(batches * self.batch_size, self.kept - first * self.batch_size)

    def indices(self, epoch: int, batch: int) -> list[int]:
        start = batch * self.batch_size
        stop = min(start + self.batch_size, self.kept)
        if not self.shuffle:
            return list(range(start, stop))
        indices: list[int] = []
        for block in range(start // _BLOCK, -(-stop // _BLOCK)):
            order, offset = _order(self.samples, self.seed, epoch, block), block * _BLOCK
            indices += order[max(start - offset, 0) : stop - offset].tolist()
        return indices

    def random_seed(self, purpose: str, *place: int) -> int:
        return Seeds(self.seed).always(purpose, *place)

    def checksum(self, epoch: int) -> None:
        return None

    def state_at(self, position: int) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def require_same(self, state: Mapping[str, Any]) -> None:
        if kind := state.get("ordered_by"):
            raise StateMismatch(f"the job's ElasticLoader has a {kind}, but this one has none")
        require_same("ElasticLoader", state, dataclasses.asdict(self))


@functools.lru_cache(maxsize=8)
def _order(samples: int, seed: int, epoch: int, block: int) -> NDArray[np.uint64]:
    """Part of a permutation that is computed, not stored: a Feistel network with cycle walking."""
    bits = max((samples - 1).bit_length(), 6)  # narrower halves shuffle unevenly
    keys = [np.uint64(hash_of(8, "order", seed, epoch, turn)) for turn in range(_ROUNDS)]
    order = np.arange(block * _BLOCK, min((block + 1) * _BLOCK, samples), dtype=np.uint64)
    outside = np.arange(len(order))
    while len(outside):
        order[outside] = moved = _encipher(order[outside], bits, keys)
        outside = outside[moved >= samples]
    return order


def _encipher(values: NDArray[np.uint64], bits: int, keys: list[np.uint64]) -> NDArray[np.uint64]:
    left_bits, right_bits = np.uint64(bits // 2), np.uint64(bits - bits // 2)
    left = values >> right_bits
    right = values ^ (left << right_bits)
    for key in keys:
        mixed = (right + key) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0x94D049BB133111EB)
        left, right = right, left ^ (mixed >> (np.uint64(64) - left_bits))
        left_bits, right_bits = right_bits, left_bits
    joined: NDArray[np.uint64] = (left << right_bits) | right
    return joined
