"""The kernels in plain torch: the definition that the others match bit for bit."""

import functools
from collections.abc import Iterator, Sequence

import torch

from ftrt.kernels.format import (
    BLOCK,
    NAN_BITS,
    TILE_BLOCKS,
    TILE_BYTES,
    TILE_CODES,
    TINY,
    TOP_CODE,
    Piece,
    cut,
    split_divisor,
)

# Temporaries of 512 KiB stay in a CPU's cache; an accelerator wants few launches instead.
_CPU_TILES = 64
_ACCELERATOR_TILES = 8192


def quantize(pieces: Sequence[Piece], packed: torch.Tensor) -> None:
    for run, tiles in _runs(pieces, packed):
        _encode(_gather(run), 1.0, packed[tiles])


def reduce(own: Sequence[Piece], shares: torch.Tensor, packed: torch.Tensor, divisor: int) -> None:
    weight, rest = split_divisor(divisor)
    for run, tiles in _runs(own, packed):
        total = _gather(run).mul_(weight)
        for share in shares:
            total += _decode(share[tiles], weight)
        _encode(total, rest, packed[tiles])


def dequantize(packed: torch.Tensor, pieces: Sequence[Piece]) -> None:
    for run, tiles in _runs(pieces, packed):
        decoded = _decode(packed[tiles], 1.0).view(-1)
        for (values, _), source in zip(run, _split(decoded, run), strict=True):
            values.copy_(source)
            if values.dtype != torch.float32:  # which NaN a cast gives depends on the device
                values.view(torch.int16).masked_fill_(source.isnan(), NAN_BITS >> 16)


def _runs(pieces: Sequence[Piece], packed: torch.Tensor) -> Iterator[tuple[list[Piece], slice]]:
    step = _CPU_TILES if packed.is_cpu else _ACCELERATOR_TILES
    starts = range(0, len(packed), step)
    runs = cut(pieces, (min(step, len(packed) - start) for start in starts))
    return zip(runs, (slice(start, start + step) for start in starts), strict=True)


def _split(flat: torch.Tensor, run: Sequence[Piece]) -> list[torch.Tensor]:
    rooms = flat.split([blocks * BLOCK for _, blocks in run])
    return [room[: len(values)] for room, (values, _) in zip(rooms, run, strict=True)]


def _gather(run: Sequence[Piece]) -> torch.Tensor:
    count = sum(blocks for _, blocks in run) * BLOCK
    flat = torch.zeros(count, dtype=torch.float32, device=run[0].values.device)
    for room, (values, _) in zip(_split(flat, run), run, strict=True):
        room.copy_(values)
    return flat.view(-1, TILE_BLOCKS, BLOCK)


def _encode(values: torch.Tensor, rest: float, packed: torch.Tensor) -> None:
    largest = values.abs().amax(dim=2, keepdim=True)
    # With a Python number on either side, torch may multiply by a reciprocal instead.
    scale = largest / torch.full_like(largest, rest)
    finite = scale.isfinite()
    boost = torch.ones_like(largest).masked_fill_(largest < TINY, 1 / TINY)
    factor = torch.full_like(largest, TOP_CODE) / (largest * boost)
    codes = values.mul_(boost).mul_(factor).to(torch.float8_e4m3fn).view(torch.uint8)
    codes.mul_(finite & (largest > 0))
    scale_bits = scale.view(torch.int32).masked_fill_(~finite, NAN_BITS)
    packed[:, :TILE_CODES] = codes.flatten(1)
    packed[:, TILE_CODES:TILE_BYTES] = scale_bits.flatten(1).view(torch.uint8)


def _decode(packed: torch.Tensor, weight: float) -> torch.Tensor:
    codes = packed[:, :TILE_CODES].int().view(-1)
    fractions = _fractions(packed.device).index_select(0, codes).view(-1, TILE_BLOCKS, BLOCK)
    return fractions.mul_(packed[:, TILE_CODES:].view(torch.float32).unsqueeze(2) * weight)


@functools.cache
def _fractions(device: torch.device) -> torch.Tensor:
    """Each code's value over `TOP_CODE`: a look-up is several times as fast as torch's cast."""
    codes = torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn)
    return (codes.float() / TOP_CODE).to(device)
