"""What the format promises, checked in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ftrt import kernels
from ftrt.kernels import format
from ftrt.kernels.format import TILE_BYTES, Piece
from tests.kernels.bounds import quantization_error, rounding_error
from tests.kernels.cases import SPECIALS, flats, pieces_of


def pack(*tensors):
    pieces = pieces_of(tensors)
    packed = torch.empty(format.blocks_in(pieces) // 8, TILE_BYTES, dtype=torch.uint8)
    kernels.quantize(pieces, packed)
    return packed


def round_trip(*tensors):
    outputs = [torch.empty_like(tensor) for tensor in tensors]
    kernels.dequantize(pack(*tensors), pieces_of(outputs))
    return outputs


@settings(max_examples=150)
@given(flats(finite=True))
def test_round_trip_stays_within_the_bound(values):
    (decoded,) = round_trip(values)
    exact = values.double()
    bound = quantization_error(exact.abs())
    bound += rounding_error(exact.abs() + bound, values.dtype)
    assert ((decoded.double() - exact).abs() <= bound).all()
    assert (decoded[values == 0] == 0).all()


@pytest.mark.parametrize("value", [0.1, -3.0, 1e-45, 1e-38, 3.4028234e38, 0.0])
def test_the_largest_value_of_a_block_is_exact(value):
    values = torch.tensor([value, value / 3])
    assert round_trip(values)[0][0] == values[0]


def test_the_bytes_are_as_documented():
    packed = pack(torch.tensor([3.0, -1.5, 0.0, 3 / 256]), torch.tensor([-0.25]))
    expected = torch.zeros(1, 2080, dtype=torch.uint8)
    expected[0, :4] = torch.tensor([0x78, 0xF0, 0x00, 0x38])
    expected[0, 256] = 0xF8
    expected[0, 2048:2056] = torch.tensor([3.0, 0.25]).view(torch.uint8)
    assert torch.equal(packed, expected)


@pytest.mark.parametrize("dtype", format.DTYPES)
@pytest.mark.parametrize("special", SPECIALS[2:])
def test_a_non_finite_value_spoils_its_block_alone(dtype, special):
    values = torch.ones(700, dtype=dtype)
    values[300] = special
    (decoded,) = round_trip(values)
    assert decoded[256:512].isnan().all()
    assert (decoded[:256] == 1).all() and (decoded[512:] == 1).all()


def test_a_small_tensor_is_not_coarsened_by_its_neighbour():
    assert round_trip(torch.tensor([1e30]), torch.tensor([1e-30]))[1] == torch.tensor(1e-30)


@pytest.mark.parametrize("dtype", format.DTYPES)
@pytest.mark.parametrize("count", range(1, 12))
def test_an_average_of_the_largest_values_is_finite(dtype, count):
    values = torch.full((5,), torch.finfo(dtype).max, dtype=dtype)
    packed, average = pack(values), torch.empty_like(values)
    kernels.reduce(pieces_of([values]), packed.repeat(count - 1, 1, 1), packed, divisor=count)
    kernels.dequantize(packed, pieces_of([average]))
    torch.testing.assert_close(average, values)


@given(st.lists(st.integers(0, 5000), min_size=1), st.lists(st.integers(0, 3)))
def test_cutting_loses_and_repeats_nothing(counts, tiles):
    everything = torch.arange(sum(counts), dtype=torch.float32)
    pieces = format.lay_out(everything.split(counts))
    tiles = [*tiles, format.tiles_for(format.blocks_in(pieces)) + 1]
    runs = format.cut(pieces, tiles)
    assert [format.blocks_in(run) for run in runs] == [8 * count for count in tiles]
    assert torch.equal(torch.cat([values for run in runs for values, _ in run]), everything)


@pytest.mark.parametrize(
    ("piece", "packed", "message"),
    [
        (Piece(torch.ones(2049), 8), (1, TILE_BYTES), "no longer"),
        (Piece(torch.ones(8)[::2], 8), (1, TILE_BYTES), "contiguous"),
        (Piece(torch.ones(8).double(), 8), (1, TILE_BYTES), "float64"),
        (Piece(torch.ones(8, device="meta"), 8), (1, TILE_BYTES), "meta"),
        (Piece(torch.ones(8), 9), (1, TILE_BYTES), "do not fill"),
        (Piece(torch.ones(8), 8), (1, 2048), "packed data"),
    ],
)
def test_what_would_stray_out_of_memory_is_refused(piece, packed, message):
    with pytest.raises(ValueError, match=message):
        kernels.dequantize(torch.zeros(packed, dtype=torch.uint8), [piece])
