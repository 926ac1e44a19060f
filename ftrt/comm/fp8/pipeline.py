"""The rounds of an FP8 collective, in chunks, so that the codec runs while the wire is busy."""

import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from ftrt import kernels
from ftrt.comm.group import ProcessGroup
from ftrt.comm.work import Work
from ftrt.comm.wrappers import ProcessGroupWrapper
from ftrt.kernels.format import (
    BLOCK,
    TILE_BLOCKS,
    TILE_BYTES,
    TILE_CODES,
    Piece,
    blocks_in,
    lay_out,
)

# Ranks must cut alike, so none of these may depend on the device.
# At 64 MiB, 4 chunks overlap too little at 1 Gbit/s, and 16 take half as long again on loopback.
_CHUNKS = 5
_MIN_MESSAGE_TILES = 128
_MAX_CHUNK_VALUES = 1 << 25
BRIEF_TILES = 64
"""Up to here, a round or a thread that waits costs more than the codec and the wire."""
_TAG = 0x7FFFFE08

Run = list[Piece]

# A group runs one pipeline at a time, so one buffer serves them all.
_buffers: weakref.WeakKeyDictionary[ProcessGroup, dict[torch.device, Tensor]] = (
    weakref.WeakKeyDictionary()
)


def chunk_tiles(share_tiles: int, world_size: int) -> list[int]:
    """The tiles that a rank's share has in each chunk."""
    values = share_tiles * world_size * TILE_CODES
    count = max(min(share_tiles // _MIN_MESSAGE_TILES, _CHUNKS), -(-values // _MAX_CHUNK_VALUES), 1)
    count = min(count, share_tiles)
    return [(share_tiles + index) // count for index in range(count)]


class Pipeline:
    """One collective. `shares[rank][chunk]` holds our addend to what `rank` reduces.

    Both rounds are all-to-alls with an empty part for oneself. Gloo's all-gather would copy
    everything twice, and the wire carries the same bytes either way.
    """

    def __init__(
        self, group: ProcessGroup, opts: Any, shares: list[list[Run]], divisor: int
    ) -> None:
        self._group = group
        self._divisor = divisor
        self._own = shares[group.rank()]
        others = shares[: group.rank()] + shares[group.rank() + 1 :]
        self._others = [[p for run in runs for p in run] for runs in zip(*others, strict=True)]
        self._peers = len(others)
        self._tiles = [blocks_in(run) // TILE_BLOCKS for run in self._own]
        self._receives_first = (
            self._peers == 1 and sum(self._tiles) > BRIEF_TILES and _is_gloo(group)
        )
        self._timeout_seconds = max(getattr(opts, "timeout", timedelta()).total_seconds(), 0)
        self._in_flight: dict[int, list[Work]] = {}
        self._slots = torch.empty(0)

    def allreduce(self) -> None:
        def gather(chunk: int) -> None:
            outgoing, _ = self._slot(chunk)
            self._reduce(chunk)
            outgoing[1:] = outgoing[0]
            self._exchange(chunk)
            kernels.dequantize(outgoing[0], self._own[chunk])

        def decode(chunk: int) -> None:
            kernels.dequantize(self._arrived(chunk).flatten(0, 1), self._others[chunk])

        self._run([self._scatter, gather, decode])

    def swap(self) -> None:
        """An allreduce of two ranks in one round, with the same bytes as in two. Each share is
        the whole, and both ranks add up what both have sent, so that they get the same bits."""

        def add_up(chunk: int) -> None:
            sent = self._slot(chunk)[0][0], self._arrived(chunk)[0]
            decoded = sent[0].new_empty((2, self._tiles[chunk] * TILE_CODES), dtype=torch.float32)
            for packed, values in zip(sent, decoded, strict=True):
                kernels.dequantize(packed, lay_out([values]))
            total = torch.add(*decoded.mul_(1 / self._divisor))  # in this order it cannot overflow
            for values, blocks in self._own[chunk]:
                values.copy_(total[: len(values)])
                total = total[blocks * BLOCK :]

        self._run([self._scatter, add_up])

    def reduce_scatter(self, outputs: list[Run]) -> None:
        def decode(chunk: int) -> None:
            kernels.dequantize(self._reduce(chunk), outputs[chunk])

        self._run([self._scatter, decode])

    def _run(self, stages: Sequence[Callable[[int], None]]) -> None:
        """Each stage runs a chunk behind the one before it, in the same order on every rank."""
        chunks = len(self._tiles)
        if not chunks:
            return
        device = self._own[0][0].values.device
        shape = torch.Size(
            (min(len(stages), chunks), 2, self._peers * max(self._tiles) * TILE_BYTES)
        )
        buffers = _buffers.setdefault(self._group, {})
        buffer = buffers.pop(device, None)
        if buffer is None or len(buffer) < shape.numel():
            buffer = torch.empty(shape.numel(), dtype=torch.uint8, device=device)
        self._slots = buffer[: shape.numel()].view(shape)
        for step in range(chunks + len(stages) - 1):
            for lag, stage in enumerate(stages):
                if 0 <= step - lag < chunks:
                    stage(step - lag)
        buffers[device] = buffer  # not after a failure, when a transfer may still hold it

    def _slot(self, chunk: int) -> tuple[Tensor, Tensor]:
        """What goes to and comes from each other rank."""
        shape = torch.Size((self._peers, self._tiles[chunk], TILE_BYTES))
        outgoing, incoming = self._slots[chunk % len(self._slots), :, : shape.numel()]
        return outgoing.view(shape), incoming.view(shape)

    def _scatter(self, chunk: int) -> None:
        kernels.quantize(self._others[chunk], self._slot(chunk)[0].flatten(0, 1))
        self._exchange(chunk)

    def _reduce(self, chunk: int) -> Tensor:
        reduced = self._slot(chunk)[0][0]
        kernels.reduce(self._own[chunk], self._arrived(chunk), reduced, self._divisor)
        return reduced

    def _exchange(self, chunk: int) -> None:
        outgoing, incoming = (buffer.view(-1) for buffer in self._slot(chunk))
        group, rank = self._group, self._group.rank()
        if self._receives_first:
            # Gloo's all-to-all sends first, so its "ready to receive" queues behind its payload and
            # the link runs one way at a time. With more ranks, other connections fill the gaps.
            works = [group.recv([incoming], 1 - rank, _TAG), group.send([outgoing], 1 - rank, _TAG)]
        else:
            splits = [self._tiles[chunk] * TILE_BYTES] * self._peers
            splits.insert(rank, 0)
            works = [group.alltoall_base(incoming, outgoing, splits, splits)]
        self._in_flight[chunk] = works

    def _arrived(self, chunk: int) -> Tensor:
        for work in self._in_flight.pop(chunk):
            work.wait(self._timeout_seconds)
        if error := self._group.errored():  # some groups keep errors out of `wait`
            raise error
        return self._slot(chunk)[1]


def _is_gloo(group: Any) -> bool:
    while isinstance(group, ProcessGroupWrapper):
        group = group.parent
    return isinstance(group, ProcessGroup) and group.getBackendName().endswith("gloo")
