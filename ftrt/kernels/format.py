"""The FP8 wire format, and where a list of tensors lies in it.

A block is 256 e4m3 codes and one fp32 scale, the block's largest magnitude. A value is
`code / 256 * scale`: the largest is exact, and decoding cannot overflow. Eight blocks make a tile,
their codes followed by their scales, so any run of tiles is a slice and is aligned for wide loads.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

BLOCK = 256
TILE_BLOCKS = 8
TILE_CODES = TILE_BLOCKS * BLOCK
TILE_BYTES = TILE_CODES + 4 * TILE_BLOCKS

TOP_CODE = 256.0
"""What a block's largest magnitude is encoded as."""
TINY = 2.0**-64
"""A block below this is first multiplied by its inverse, or `TOP_CODE / scale` could overflow."""
NAN_BITS = 0x7FFFFFFF
"""The scale of a block with an inf or a NaN, whose codes are zero. GPUs make no other NaN."""


class Piece(NamedTuple):
    """Flat, contiguous values that take up `blocks` blocks. What they leave over is zero."""

    values: torch.Tensor
    blocks: int


def blocks_for(count: int) -> int:
    return -(-count // BLOCK)


def tiles_for(blocks: int) -> int:
    return -(-blocks // TILE_BLOCKS)


def blocks_in(pieces: Iterable[Piece]) -> int:
    return sum(piece.blocks for piece in pieces)


def lay_out(flats: Iterable[torch.Tensor]) -> list[Piece]:
    """Each tensor starts a block, so that none is coarsened by a larger neighbour."""
    return [Piece(flat, blocks_for(flat.numel())) for flat in flats]


def cut(pieces: Sequence[Piece], tiles: Iterable[int]) -> list[list[Piece]]:
    """Consecutive runs of exactly these numbers of tiles, with zeros past the last piece."""
    runs = []
    index = used = 0
    for count in tiles:
        run = []
        wanted = count * TILE_BLOCKS
        while wanted and index < len(pieces):
            values, blocks = pieces[index]
            if taken := min(wanted, blocks - used):
                run.append(Piece(values[used * BLOCK : (used + taken) * BLOCK], taken))
            wanted -= taken
            used += taken
            if used == blocks:
                index, used = index + 1, 0
        if wanted:
            run.append(Piece(pieces[-1].values[:0], wanted))
        runs.append(run)
    return runs


def split_divisor(divisor: int) -> tuple[float, float]:
    """A power of two to multiply each addend by, and what is left to divide the scale by.

    The first is exact and keeps the sum finite when the average is. The second costs one division
    a block.
    """
    weight = 2.0 ** -(divisor - 1).bit_length()
    return weight, divisor * weight
