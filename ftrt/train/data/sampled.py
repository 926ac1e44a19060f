"""The order that a sampler of the script's gives."""

import array
import bisect
import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DistributedSampler

from ftrt.errors import ConfigError, StateMismatch
from ftrt.train.data.fingerprint import fingerprint
from ftrt.train.data.plan import Order
from ftrt.train.data.seeds import Seeds, generators_kept, seed_generators
from ftrt.train.data.source import require_same

_LISTINGS_KEPT = 2
"""A heal may go back by a step, and so into the epoch before."""


class _Listing(NamedTuple):
    indices: Sequence[Any]
    starts: Sequence[int]
    """Of each batch among the indices, and then their end."""


class SampledOrder(Order):
    """Epochs are listed one after the other, also by a replica that joins at a later one: a sampler
    may have a generator of its own, and its epochs may differ in length."""

    is_known_ahead = False  # the script may change its sampler between epochs

    def __init__(
        self,
        samples: int,
        sampler: Iterable[Any] | None,
        batch_sampler: Iterable[Iterable[Any]] | None,
        batch_size: int | None,
        batches_per_step: int,
        seeds: Seeds,
        drop_last: bool,
    ) -> None:
        if batch_sampler is not None and (sampler is not None or drop_last):
            raise ConfigError("a batch_sampler makes the batches, so give no sampler or drop_last")
        self._kind = "sampler" if batch_sampler is None else "batch_sampler"
        self._sampler: Any = sampler if batch_sampler is None else batch_sampler
        if not isinstance(self._sampler, Iterable):
            raise ConfigError(f"{self._kind} must be iterable, not {type(self._sampler).__name__}")
        if isinstance(sampler, BatchSampler):
            raise ConfigError("a BatchSampler gives whole batches: pass it as batch_sampler=")
        for part in self._parts():
            if isinstance(part, DistributedSampler) and part.num_replicas > 1:
                raise ConfigError(
                    "a DistributedSampler gives only one shard, but ElasticLoader deals the whole "
                    "dataset out itself: leave it out"
                )
        self.batch_size, self.batches_per_step = batch_size, batches_per_step
        self._seeds, self._drop_last = seeds, drop_last
        self._settings = {
            "ordered_by": self._kind,
            "samples": samples,
            "batch_size": batch_size,
            "batches_per_step": batches_per_step,
            "seed": seeds.seed,
            "drop_last": drop_last,
        }
        self._listings: dict[int, _Listing] = {}
        self._checksums: list[int] = []
        """Of each epoch that has been listed."""
        self._positions = [0]
        """The first step of each of those, and of the next."""
        self._listing(0)

    @property
    def steps_per_epoch(self) -> int:
        return self._positions[1]

    def locate(self, position: int, epochs: int) -> tuple[int, int]:
        while self._positions[-1] <= position and len(self._checksums) < epochs:
            self._listing(len(self._checksums))
        epoch = bisect.bisect(self._positions, position) - 1
        return epoch, position - self._positions[epoch]

    def batches_in(self, epoch: int) -> int:
        return len(self._listing(epoch).starts) - 1

    def samples_in(self, epoch: int, first: int, batches: int) -> int:
        starts = self._listing(epoch).starts
        return starts[first + batches] - starts[first]

    def indices(self, epoch: int, batch: int) -> list[Any]:
        indices, starts = self._listing(epoch)
        return list(indices[starts[batch] : starts[batch + 1]])

    def checksum(self, epoch: int) -> int:
        while len(self._checksums) <= epoch:
            self._listing(len(self._checksums))
        return self._checksums[epoch]

    def state_at(self, position: int) -> dict[str, Any]:
        """It vouches for the epoch of the last step, so that saving never lists the next."""
        epoch = self.locate(max(position - 1, 0), len(self._checksums))[0]
        epoch = min(epoch, len(self._checksums) - 1)
        return self._settings | {"epoch": epoch, "order": self._checksums[epoch]}

    def require_same(self, state: Mapping[str, Any]) -> None:
        require_same("ElasticLoader", state, self._settings)
        if self.checksum(state["epoch"]) != state["order"]:
            raise StateMismatch(self.differs(state["epoch"]))

    def _parts(self) -> list[Any]:
        """The sampler and those that it wraps, as a `BatchSampler` does."""
        parts = [self._sampler]
        while True:
            inner = (getattr(parts[-1], name, None) for name in ("sampler", "batch_sampler"))
            new = [p for p in inner if p is not None and not any(p is part for part in parts)]
            if not new:
                return parts
            parts.append(new[0])

    def _listing(self, epoch: int) -> _Listing:
        if epoch in self._listings:
            return self._listings[epoch]
        listing = self._list(epoch)
        checksum = int.from_bytes(fingerprint(listing)) >> 2  # it must fit an int64
        if epoch == len(self._checksums):
            steps = -(-(len(listing.starts) - 1) // self.batches_per_step)
            self._checksums.append(checksum)
            self._positions.append(self._positions[-1] + steps)
        elif checksum != self._checksums[epoch]:
            raise StateMismatch(self.differs(epoch))
        self._listings[epoch] = listing
        if len(self._listings) > _LISTINGS_KEPT:
            del self._listings[next(iter(self._listings))]
        return listing

    def _list(self, epoch: int) -> _Listing:
        with generators_kept():
            seed_generators(self._seeds.always("sampler", epoch))
            for part in self._parts():
                if hasattr(part, "set_epoch"):
                    part.set_epoch(epoch)
            given = self._sampler
            listing = self._cut(list(given)) if self.batch_size else self._joined(given)
        if len(listing.starts) < 2:
            raise ConfigError(
                f"nothing to train on: the {self._kind} gives no batch in epoch {epoch}"
                + ". It is listed once an epoch, which an iterator cannot be" * bool(epoch)
            )
        with contextlib.suppress(TypeError, OverflowError):  # a dataset may take any keys
            return listing._replace(indices=array.array("q", listing.indices))
        return listing

    def _cut(self, indices: list[Any]) -> _Listing:
        assert self.batch_size is not None
        kept = len(indices) - len(indices) % self.batch_size * self._drop_last
        return _Listing(indices, array.array("q", [*range(0, kept, self.batch_size), kept]))

    def _joined(self, batches: Iterable[Any]) -> _Listing:
        indices: list[Any] = []
        starts = array.array("q", [0])
        for batch in batches:
            if not isinstance(batch := _as_list(batch), Iterable):
                raise ConfigError(f"a batch_sampler gives lists of indices, not {batch!r:.80}")
            indices.extend(batch)
            if len(indices) == starts[-1]:
                raise ConfigError(f"the batch_sampler's batch {len(starts) - 1} is empty")
            starts.append(len(indices))
        return _Listing(indices, starts)


def _as_list(batch: Any) -> Any:
    return batch.tolist() if isinstance(batch, torch.Tensor) else batch
