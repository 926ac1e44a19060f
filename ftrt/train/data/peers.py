"""Tells all ranks of all replicas what each has read, with collectives of the step's attempt.

If the attempt has failed by the end of a call, its result is None or means nothing.
"""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ftrt.train.core.interface import Attempt, Gradients

_LENGTH = 4
"""The bytes before a row that give its length."""


class Peers:
    def __init__(self, attempt: Attempt, gradients: Gradients) -> None:
        self._attempt, self._gradients = attempt, gradients

    def extremes(self, number: int) -> tuple[int, int] | None:
        """The least and the greatest that any rank of any contributor gave.

        If they differ the job stops, and the first to leave would abort those that have yet to
        learn why. So this then waits until all replicas know.
        """
        both = torch.tensor([-number, number], device="cpu")
        both = self._across_replicas(self._inside_replica(both))
        if self._attempt.failed:
            return None
        least, greatest = -int(both[0]), int(both[1])
        if least != greatest:
            self._across_replicas(both)
        return least, greatest

    def merge(self, rows: Mapping[int, bytes], count: int, width: int) -> dict[int, bytes]:
        """The rows of all contributors, of which each rank has some.

        All give the same `count` and `width`. A wider row takes a second collective.
        """
        # In two stages, since the ranks must agree on their own collectives even if others fail.
        if self._gradients.place[1] > 1:
            rows = _merged(rows, count, width, self._inside_replica)
        return _merged(rows, count, width, self._across_replicas)

    def _inside_replica(self, values: Tensor) -> Tensor:
        return self._gradients.max_in_replica(values).cpu()

    def _across_replicas(self, values: Tensor) -> Tensor:
        attempt, sent = self._attempt, values.to(self._gradients.device())
        attempt.allreduce(sent, ReduceOp.MAX, False).wait()
        attempt.confirm()
        return torch.zeros_like(values) if attempt.failed else sent.cpu()


def _merged(
    rows: Mapping[int, bytes], count: int, width: int, maximum: Callable[[Tensor], Tensor]
) -> dict[int, bytes]:
    """A rank has zeros for the rows of others, so the maximum holds them all."""
    table = np.zeros((count, _LENGTH + width), np.uint8)
    for place, row in rows.items():
        framed = len(row).to_bytes(_LENGTH) + row[:width]
        table[place, : len(framed)] = np.frombuffer(framed, np.uint8)
    table = maximum(torch.from_numpy(table)).numpy()
    lengths = [int.from_bytes(line[:_LENGTH].tobytes()) for line in table]
    if max(lengths) > width:
        return _merged(rows, count, max(lengths), maximum)
    return {
        place: table[place, _LENGTH : _LENGTH + length].tobytes()
        for place, length in enumerate(lengths)
        if length
    }
