"""Which samples each step trains on, and which rank gets which of them.

The order and the seeds are part of what a checkpoint means, so they must never change.
"""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftrt.train.core.interface import batches_of

_BLOCK = 8192
"""How many places of the order are worked out at a time."""
_ROUNDS = 8


class Seat(NamedTuple):
    """A rank's place in a step."""

    contributor: int | None
    """None for a spare."""
    contributors: int
    rank: int
    ranks: int
    quotas: tuple[int, ...] = ()

    def part(self, count: int) -> Sequence[int]:
        """Its replica's batches of a step that has so many."""
        if self.contributor is None:
            return ()
        return batches_of(self.contributor, self.contributors, count, self.quotas)


class Assignment(NamedTuple):
    epoch: int
    batch: int
    """Its number within the epoch."""
    weight: float
    """Its part of the step's samples; 0 for a repeat that pads a share."""
    place: int
    """Its number within the step."""


@dataclass(frozen=True)
class Plan:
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

    @functools.cached_property
    def steps_per_epoch(self) -> int:
        return -(-self.kept // (self.batch_size * self.batches_per_step))

    def samples_of(self, step: int) -> int:
        full = self.batch_size * self.batches_per_step
        return min(full, self.kept - step % self.steps_per_epoch * full)

    def batches_of(self, step: int) -> int:
        return -(-self.samples_of(step) // self.batch_size)

    def assignment(self, step: int, place: int) -> Assignment:
        """The batch at that place among the step's."""
        epoch, within = divmod(step, self.steps_per_epoch)
        batch = within * self.batches_per_step + place
        size = min(self.batch_size, self.kept - batch * self.batch_size)
        return Assignment(epoch, batch, size / self.samples_of(step), place)

    def share(self, step: int, seat: Seat, part: Sequence[int] | None = None) -> list[Assignment]:
        """A replica's `part`, dealt round its ranks. All ranks get as many, and some."""
        if part is None:
            part = seat.part(self.batches_of(step))
        share = [self.assignment(step, place) for place in part[seat.rank :: seat.ranks]]
        if len(share) * seat.ranks < max(len(part), 1):
            share.append(self.assignment(step, 0)._replace(weight=0.0))
        return share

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
        """32 bits, which is all that the generators on the CPU use."""
        return _hash(4, purpose, self.seed, *place)


def _hash(size: int, *parts: object) -> int:
    text = " ".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=size).digest())


@functools.lru_cache(maxsize=8)
def _order(samples: int, seed: int, epoch: int, block: int) -> NDArray[np.uint64]:
    """Part of a permutation that is computed, not stored: a Feistel network with cycle walking."""
    bits = max((samples - 1).bit_length(), 6)  # narrower halves shuffle unevenly
    keys = [np.uint64(_hash(8, "order", seed, epoch, turn)) for turn in range(_ROUNDS)]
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
