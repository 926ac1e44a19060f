"""Awkward values for the FP8 kernels, and the check that a back end matches the reference."""

import torch
from hypothesis import strategies as st

from ftrt.kernels import format, reference
from ftrt.kernels.format import TILE_BYTES, Piece

SPECIALS = [0.0, -0.0, float("inf"), -float("inf"), float("nan")]


@st.composite
def flats(draw, finite=False):
    """Values of any magnitude that the dtype has, at any alignment."""
    dtype = draw(st.sampled_from(format.DTYPES))
    count = draw(st.sampled_from([0, 1, 255, 256, 257, 4096, 8200]) | st.integers(0, 5000))
    random = torch.Generator().manual_seed(draw(st.integers(0, 2**20)))
    info = torch.finfo(dtype)
    top = draw(st.sampled_from([1.0, 1e-3, info.max, info.tiny, info.tiny / 64, 2.0**-64]))
    binades = draw(st.sampled_from([0, 3, 24]))
    signs, powers = torch.rand(2, count, dtype=torch.float64, generator=random)
    values = (2 * signs - 1) * top * 2 ** (-binades * powers)
    if count:
        plants = st.sampled_from([top, -top, *(SPECIALS[:2] if finite else SPECIALS)])
        for index, value in draw(st.lists(st.tuples(st.integers(0, count - 1), plants))):
            values[index] = value
    offset = draw(st.sampled_from([0, 0, 1, 3]))
    return torch.empty(offset + count, dtype=dtype)[offset:].copy_(values)


def every_code():
    """Blocks scaled by 1: every e4m3 value up to 256, the ties between them, and their sides."""
    exact = torch.arange(0x79, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    points = torch.cat([exact, (exact[1:] + exact[:-1]) / 2])
    sides = [points, points.nextafter(exact[0]), points.nextafter(exact[-1])]
    blocks = torch.full((3, 256), 256.0)
    blocks[:, : len(points)] = torch.stack(sides)
    return torch.cat([blocks, -blocks]).view(-1)


def pieces_of(tensors):
    pieces = format.lay_out(tensors)
    return format.cut(pieces, [format.tiles_for(format.blocks_in(pieces))])[0]


def outcome(backend, tensors, share_count, divisor, device="cpu"):
    """The bytes that each kernel leaves, with those around its output, which must not change."""
    pieces = pieces_of([tensor.to(device) for tensor in tensors])
    tiles = format.blocks_in(pieces) // format.TILE_BLOCKS
    memory = torch.full((share_count + 4, tiles, TILE_BYTES), 0xAB, dtype=torch.uint8).to(device)
    shares, reduced = memory[1 : 1 + share_count], memory[-2]
    for index, share in enumerate(shares):
        rolled = [Piece(values.roll(index), blocks) for values, blocks in pieces]
        backend.quantize(rolled if index else pieces, share)
    backend.reduce(pieces, shares, reduced, divisor)
    guarded = [values.new_full((len(values) + 16,), 7) for values, _ in pieces]
    outputs = [Piece(g[8:-8], blocks) for g, (_, blocks) in zip(guarded, pieces, strict=True)]
    backend.dequantize(reduced, outputs)
    return [result.view(torch.uint8).cpu() for result in (memory, *guarded)]


def assert_matches_reference(backend, tensors, share_count, divisor, device="cpu"):
    found = outcome(backend, tensors, share_count, divisor, device)
    expected = outcome(reference, tensors, share_count, divisor)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
