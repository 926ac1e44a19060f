"""Cuts a state's blobs into frames of a few MiB, and moves frames in and out of tensors.

Both ends derive the same frames from the manifest. A frame is part of one large tensor, used
where it lies if it can be, or several small ones packed together.
"""

import ctypes
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ftrt.ckpt.manifest import DTYPES, Blob
from ftrt.comm import streams

FRAME_BYTES = 4 << 20
_ALIGNMENT = 16
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
CPU = torch.device("cpu")


class Piece(NamedTuple):
    """The elements of a blob from `start` to `stop`."""

    blob: int
    start: int
    stop: int
    offset_bytes: int


@dataclass
class Frame:
    pieces: list[Piece] = field(default_factory=list)
    size_bytes: int = 0


def plan(blobs: Sequence[Blob], frame_bytes: int = FRAME_BYTES) -> list[Frame]:
    frames, packed_below = [], frame_bytes // 32
    packed: Frame | None = None
    for index, blob in enumerate(blobs):
        count, itemsize = math.prod(blob.shape), DTYPES[blob.dtype].itemsize
        if count * itemsize >= packed_below:
            for start in range(0, count, frame_bytes // itemsize):
                stop = min(start + frame_bytes // itemsize, count)
                frames.append(Frame([Piece(index, start, stop, 0)], (stop - start) * itemsize))
        elif count:
            if packed is None or packed.size_bytes > frame_bytes - packed_below:
                frames.append(packed := Frame())
            offset = packed.size_bytes + -packed.size_bytes % _ALIGNMENT
            packed.pieces.append(Piece(index, 0, count, offset))
            packed.size_bytes = offset + count * itemsize
    return frames


def allocate(blob: Blob) -> torch.Tensor:
    # Not on huge pages: asking for them made a receive three times slower on a virtual machine.
    return torch.empty(blob.shape, dtype=DTYPES[blob.dtype], device=CPU)


def memory(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, which the caller keeps alive.

    `Tensor.numpy` would make the user's storage unresizable for good.
    """
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


class Stage:
    """Shows one frame at a time as contiguous bytes on `device`, through one reused buffer.

    The host waits for an accelerator once a frame. Its copies have then ended, for every stream.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], device: torch.device = CPU) -> None:
        self._tensors = tensors
        self._device = device
        self._buffer: torch.Tensor | None = None

    def buffers(self, frame: Frame) -> bool:
        """Whether the frame goes through the buffer."""
        return self._in_place(frame) is None

    def gather(self, frame: Frame) -> torch.Tensor:
        """The frame's bytes."""
        if self.buffers(frame):
            for block, staged in self._pairs(frame):
                staged.copy_(block, non_blocking=True)
            streams.wait_for_current_streams(self._touched(frame))
        return self.space(frame)

    def space(self, frame: Frame) -> torch.Tensor:
        """Where to put the frame's bytes before calling `scatter`."""
        direct = self._in_place(frame)
        return self._staging(frame) if direct is None else direct

    def scatter(self, frame: Frame) -> None:
        if self.buffers(frame):
            for block, staged in self._pairs(frame):
                block.copy_(staged, non_blocking=True)
            streams.wait_for_current_streams(self._touched(frame))

    def _touched(self, frame: Frame) -> list[torch.Tensor]:
        return [self._staging(frame), *(self._tensors[piece.blob] for piece in frame.pieces)]

    def _in_place(self, frame: Frame) -> torch.Tensor | None:
        blob, start, stop, _ = frame.pieces[0]
        tensor = self._tensors[blob]
        if len(frame.pieces) > 1 or tensor.device != self._device:
            return None
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            return None
        first = int(tensor.storage_offset()) + start
        return tensor.as_strided((stop - start,), (1,), first).view(torch.uint8)

    def _staging(self, frame: Frame) -> torch.Tensor:
        if self._buffer is None or len(self._buffer) < frame.size_bytes:
            pin = self._device == CPU and not all(tensor.is_cpu for tensor in self._tensors)
            size = 1 << (frame.size_bytes - 1).bit_length()
            self._buffer = torch.zeros(size, dtype=torch.uint8, device=self._device, pin_memory=pin)
        return self._buffer[: frame.size_bytes]

    def _pairs(self, frame: Frame) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Views of the tensors, each with its place in the buffer."""
        buffer = self._staging(frame)
        for blob, start, stop, offset in frame.pieces:
            for block in _blocks(as_integers(self._tensors[blob]), start, stop):
                staged = buffer[offset : offset + block.nbytes]
                yield block, staged.view(block.dtype).view(block.shape)
                offset += block.nbytes


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """A view that copies bit for bit, also for the dtypes that have no copy kernel."""
    if tensor.is_conj() or tensor.is_neg():
        return tensor
    return tensor.view(_INTEGERS.get(tensor.element_size(), tensor.dtype))


def _blocks(tensor: torch.Tensor, start: int, stop: int) -> Iterator[torch.Tensor]:
    """Views that cover the elements from `start` to `stop` in row-major order."""
    if stop - start == tensor.numel():
        yield tensor
        return
    row = tensor.numel() // len(tensor)
    while start < stop:
        index, skipped = divmod(start, row)
        if skipped == 0 and (rows := (stop - start) // row):
            yield tensor[index : index + rows]
            start += rows * row
        else:
            count = min(row - skipped, stop - start)
            yield from _blocks(tensor[index], skipped, skipped + count)
            start += count
