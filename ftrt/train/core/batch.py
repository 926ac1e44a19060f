"""What the loader tells the wrapped models of each batch, and the sums that go with gradients."""

import math
import zlib
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ftrt.coord.messages import MAX_MEANS
from ftrt.train.core.stopwatch import Stopwatch

Number = float | Tensor
"""A tensor stays on its device, so that nobody waits for it."""

MAX_RECORDS = MAX_MEANS


class Totals(NamedTuple):
    """What leads a tally, summed over all ranks."""

    items: float
    batches: float
    coverage: float
    """A checksum of which batches they were."""
    bad: float
    """How many ranks had gradients that are not finite, or a batch that they could not load."""
    alarms: float
    """How many of those had no excuse, such as a `GradScaler`."""
    squares: float
    """Of the finite gradients."""
    recorders: float
    names: float
    """A checksum of the names that they recorded."""


_HEADER = len(Totals._fields)
TALLY_SIZE = _HEADER + 2 * MAX_RECORDS


def times(value: Tensor, factor: Number) -> Tensor:
    """A factor of 0 gives zeros, even from NaN."""
    if not isinstance(factor, Tensor):
        return value * factor if factor else torch.zeros_like(value)
    if value.is_sparse:
        value = value.coalesce()
        return torch.sparse_coo_tensor(value.indices(), times(value.values(), factor), value.shape)
    factor = factor.to(value.device)
    return torch.where(factor != 0, value * factor, 0)


class Tally:
    """One rank's counts and records in one attempt. A reducer adds up those of all ranks."""

    def __init__(self, samples: int, excused: bool, stopwatch: Stopwatch) -> None:
        self.stopwatch = stopwatch
        """It must stop where the batch's own work ends, and the wait for the others begins."""
        self.excused = excused
        """Gradients that are not finite are ordinary in this step."""
        self.batches = self.coverage = 0
        self.unloaded = False
        self.norms: dict[object, Tensor] = {}
        """Of this rank's part of each bucket."""
        self.samples = samples
        """Of the whole step. Weights are counts over this, since the true total comes last."""
        self.counts: list[Number] = []
        """For each batch so far: its samples, unless the script has weighed it."""
        self.records: list[dict[str, Number]] = []
        self.total: Tensor | None = None

    def names(self) -> list[str]:
        return sorted({name for record in self.records for name in record})

    def write(self, into: Tensor) -> None:
        """`into` holds TALLY_SIZE zeros."""
        squares, bad = self.own()
        alarm = 1.0 if self.unloaded else 0.0 if self.excused else bad
        sums: list[Number] = [sum(self.counts), self.batches, self.coverage, bad, alarm, squares]
        if names := self.names():
            sums += [1, _checksum(names)]
        for name in names:
            pairs = [
                (r[name], c) for r, c in zip(self.records, self.counts, strict=True) if name in r
            ]
            sums += [sum(_product(*pair) for pair in pairs), sum(count for _, count in pairs)]
        plain = [0.0 if isinstance(value, Tensor) else value for value in sums]
        into[: len(sums)].copy_(torch.tensor(plain, dtype=into.dtype, device="cpu"), True)
        for index, value in enumerate(sums):
            if isinstance(value, Tensor):
                into[index].fill_(value)

    def own(self) -> tuple[Number, Number]:
        """This rank's parts of `Totals.squares` and `Totals.bad`."""
        norms = list(self.norms.values())
        if not (devices := [norm.device for norm in norms if not norm.is_cpu]):
            total = sum(value * value for value in map(float, norms))
            return (total, float(self.unloaded)) if math.isfinite(total) else (0.0, 1.0)
        squares = torch.stack([n.to(devices[0], torch.float32, True) for n in norms]).square().sum()
        bad = 1.0 if self.unloaded else squares.isfinite().logical_not().float()
        return squares.nan_to_num(0, 0), bad

    def read(self) -> Totals | None:
        """It waits for the device. None if nothing has been reduced."""
        if self.total is None:
            return None
        self.total = self.total.cpu()
        return Totals(*self.total.tolist()[:_HEADER])

    def divisor(self) -> Number:
        """What the summed gradients must be divided by: 1 unless some rank has weighed a batch."""
        assert self.total is not None
        if self.total.is_cpu:
            return self.total[0].item() / self.samples or 1.0
        return torch.where(self.total[0] > 0, self.total[0] / self.samples, 1)

    def means(self) -> dict[str, float]:
        names = self.names()
        if self.total is None or not names:
            return {}
        ranks, checksums, *sums = self.total.tolist()[_HEADER - 2 :]
        if checksums != ranks * _checksum(names):
            raise RuntimeError(
                f"this rank recorded {names}, but another recorded other names: call "
                "share.record with the same names in every batch"
            )
        triples = zip(names, sums[::2], sums[1::2], strict=False)
        return {name: total / count if count else math.nan for name, total, count in triples}


def _product(value: Number, count: Number) -> Number:
    if isinstance(value, Tensor):
        return times(value, count)
    if isinstance(count, Tensor):
        return times(torch.full_like(count, value), count)
    return value * count if count else 0.0


def _checksum(names: list[str]) -> int:
    """Small, so that its sum over thousands of ranks is exact in float32."""
    return zlib.crc32(repr(names).encode()) % 1021


@dataclass(frozen=True)
class Batch:
    weight: Number
    """The step's gradient is the sum of weight * gradient over a rank's batches, averaged over all
    ranks of all contributors, over the tally's divisor. It is 0 for a repeat that pads a share."""
    usual: float
    """The weight of a full batch. A wrapper may apply it once, when it reduces, so that most
    batches need no scaling of their own."""
    rescale: float
    """The contributors now, over those that the weights were made for. A mend changes it."""
    keep: bool
    """Keep this rank's own gradients, through a reduction, until the share has ended."""
    last: bool
    """Reduce across the replicas in this batch's backward pass, and in no other's."""
    tally: Tally
