"""How the replicas come to know the same things, in a step and between steps."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import ftrt

_LENGTH_BYTES = 8


def agree(manager: ftrt.Manager, find: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Between steps: one replica calls `find`, and all get its numbers."""
    return ftrt.evaluate(manager, [0], 1, lambda _: find())


class Gatherer:
    """Gives every rank the messages of all, by an allreduce in which each replica fills one row."""

    def __init__(self, manager: ftrt.Manager, device: torch.device) -> None:
        self._manager, self._device = manager, device
        self.width = 256
        """Of a row. It is part of the job's state, since all replicas must use the same."""

    def gather_and_vote(self, message: object) -> list[list[Any]] | None:
        """For each contributor, its ranks' messages. None if the step does not commit."""
        by_rank = [msgspec.msgpack.encode(message, enc_hook=_from_tensor)]
        if dist.is_initialized() and dist.get_world_size() > 1:
            own, by_rank = by_rank[0], by_rank * dist.get_world_size()
            dist.all_gather_object(by_rank, own)
        ours, width = msgspec.msgpack.encode([msgspec.Raw(part) for part in by_rank]), self.width
        rows = self._exchange(ours, width)
        longest = max(map(_length, rows), default=0) + _LENGTH_BYTES
        if longest > width and not self._manager.errored():
            rows = self._exchange(ours, width := longest * 5 // 4)
        if not self._manager.should_commit():
            return None
        self.width = width
        texts = (row[_LENGTH_BYTES : _LENGTH_BYTES + _length(row)] for row in rows)
        return [msgspec.msgpack.decode(text, ext_hook=_to_tensor) for text in texts]

    def _exchange(self, ours: bytes, width: int) -> list[bytearray]:
        manager = self._manager
        count, place = manager.num_participants(), manager.participating_rank()
        table = bytearray(max(count, 1) * width)
        if place is not None:
            row = (len(ours).to_bytes(_LENGTH_BYTES) + ours)[:width]
            table[place * width : place * width + len(row)] = row
        on_host = torch.frombuffer(table, dtype=torch.uint8)
        manager.allreduce(sums := on_host.to(self._device), reduce_op=dist.ReduceOp.SUM).wait()
        on_host.copy_(sums)
        return [table[at : at + width] for at in range(0, count * width, width)]


def _length(row: bytearray) -> int:
    return int.from_bytes(row[:_LENGTH_BYTES])


def _from_tensor(tensor: object) -> object:
    if isinstance(tensor, np.generic):
        return tensor.item()
    if not isinstance(tensor, Tensor):
        raise TypeError(f"a {type(tensor).__name__} cannot be sent to the other replicas")
    parts = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor.tolist()
    return msgspec.msgpack.Ext(0, msgspec.msgpack.encode(parts))


def _to_tensor(_: int, data: memoryview) -> Tensor:
    dtype, shape, values = msgspec.msgpack.decode(data)
    return torch.tensor(values, dtype=getattr(torch, dtype), device="cpu").view(shape)
