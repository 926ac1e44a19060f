# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The Triton kernels. To Triton an annotation is a directive, so only constants have one.

A program takes up to PROGRAM_BLOCKS blocks of one piece, which it finds in an int64 table with a
row for each piece: first program, address, number of values, first block, number of blocks. Each
kernel's body is compiled twice, since masks and unaligned addresses rule out 128-bit accesses.
"""

import triton
import triton.language as tl

from ftrt.kernels import format

PROGRAM_BLOCKS = 16

ROWS = tl.constexpr(PROGRAM_BLOCKS)
COLUMNS = tl.constexpr(5)
BLOCK = tl.constexpr(format.BLOCK)
TILE_BLOCKS = tl.constexpr(format.TILE_BLOCKS)
TILE_CODES = tl.constexpr(format.TILE_CODES)
TILE_BYTES = tl.constexpr(format.TILE_BYTES)
TOP_CODE = tl.constexpr(format.TOP_CODE)
TINY = tl.constexpr(format.TINY)
NAN_BITS = tl.constexpr(format.NAN_BITS)
INF_BITS = tl.constexpr(0x7F800000)


@triton.jit
def _locate(table, pieces, ELEMENT: tl.constexpr):
    """This program's address, values, first block and blocks, and whether it needs no masks."""
    program = tl.program_id(0)
    low = pieces * 0
    high = pieces
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * COLUMNS) <= program
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    row = table + low * COLUMNS
    skipped = (program - tl.load(row)) * ROWS
    address = tl.load(row + 1) + skipped * (BLOCK * ELEMENT.primitive_bitwidth // 8)
    count = tl.minimum(tl.maximum(tl.load(row + 2) - skipped * BLOCK, 0), ROWS * BLOCK)
    blocks = tl.minimum(tl.load(row + 4) - skipped, ROWS)
    whole = (count == ROWS * BLOCK) & (address % 16 == 0)
    return address, count.to(tl.int32), tl.load(row + 3) + skipped, blocks.to(tl.int32), whole


@triton.jit
def _values_at(address, count, ELEMENT: tl.constexpr, WHOLE: tl.constexpr):
    start = address.to(tl.pointer_type(ELEMENT))
    if WHOLE:
        start = tl.multiple_of(start, 16)
    offsets = tl.arange(0, ROWS)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    return start + offsets, WHOLE | (offsets < count)


@triton.jit
def _blocks_at(packed, first, blocks, WHOLE: tl.constexpr):
    block = first + tl.arange(0, ROWS)[:, None]
    tile = packed + block // TILE_BLOCKS * TILE_BYTES
    codes = tile + block % TILE_BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    scales = (tile + TILE_CODES).to(tl.pointer_type(tl.int32)) + block % TILE_BLOCKS
    return codes, scales, WHOLE | (tl.arange(0, ROWS)[:, None] < blocks)


@triton.jit
def _load(address, count, ELEMENT: tl.constexpr, WHOLE: tl.constexpr):
    pointers, mask = _values_at(address, count, ELEMENT, WHOLE)
    values = tl.load(pointers, mask, other=0)
    if ELEMENT.is_int16():
        values = (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def _to_codes(values, HARDWARE: tl.constexpr):
    if HARDWARE:
        codes = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:  # adding 2**20 times the exponent leaves the rounded mantissa in the lowest bits
        bits = values.to(tl.int32, bitcast=True)
        exponent = tl.maximum(bits & INF_BITS, 121 << 23)
        rounded = tl.abs(values) + (exponent + (20 << 23)).to(tl.float32, bitcast=True)
        magnitude = rounded.to(tl.int32, bitcast=True) + (exponent >> 20) - (121 << 3)
        codes = (magnitude | ((bits >> 24) & 0x80)).to(tl.uint8)
    return codes


@triton.jit
def _encode(values, rest, packed, first, blocks, HARDWARE: tl.constexpr, WHOLE: tl.constexpr):
    # As integers, NaN and inf compare above all else.
    largest_bits = tl.max(values.to(tl.int32, bitcast=True) & NAN_BITS, axis=1, keep_dims=True)
    largest = largest_bits.to(tl.float32, bitcast=True)
    scale_bits = tl.div_rn(largest, rest).to(tl.int32, bitcast=True)
    finite = (scale_bits & NAN_BITS) < INF_BITS
    boost = tl.where(largest < TINY, 1 / TINY, 1.0)
    scaled = values * boost * tl.div_rn(TOP_CODE, largest * boost)
    codes, scales, mask = _blocks_at(packed, first, blocks, WHOLE)
    tl.store(codes, _to_codes(tl.where(finite & (largest_bits > 0), scaled, 0.0), HARDWARE), mask)
    tl.store(scales, tl.where(finite, scale_bits, NAN_BITS), mask)


@triton.jit
def _decode(packed, first, blocks, weight, HARDWARE: tl.constexpr, WHOLE: tl.constexpr):
    code_pointers, scale_pointers, mask = _blocks_at(packed, first, blocks, WHOLE)
    codes = tl.load(code_pointers, mask, other=0)
    scale = tl.load(scale_pointers, mask, other=0).to(tl.float32, bitcast=True) * weight
    if HARDWARE:
        fractions = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32) * (1 / TOP_CODE)
    else:  # moved into an fp16, a code's bits mean its value over TOP_CODE
        halves = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        fractions = halves.to(tl.float16, bitcast=True).to(tl.float32)
    return fractions * scale


@triton.jit
def _quantize(place, packed, ELEMENT: tl.constexpr, HARDWARE: tl.constexpr, WHOLE: tl.constexpr):
    address, count, first, blocks, _ = place
    _encode(_load(address, count, ELEMENT, WHOLE), 1.0, packed, first, blocks, HARDWARE, WHOLE)


@triton.jit
def _reduce(
    place, packed, addends, ELEMENT: tl.constexpr, HARDWARE: tl.constexpr, WHOLE: tl.constexpr
):
    address, count, first, blocks, _ = place
    shares, share_count, share_tiles, weight, rest = addends
    total = _load(address, count, ELEMENT, WHOLE) * weight
    share = share_count * 0
    while share < share_count:
        start = shares + share.to(tl.int64) * share_tiles * TILE_BYTES
        total += _decode(start, first, blocks, weight, HARDWARE, WHOLE)
        share += 1
    _encode(total, rest, packed, first, blocks, HARDWARE, WHOLE)


@triton.jit
def _dequantize(place, packed, ELEMENT: tl.constexpr, HARDWARE: tl.constexpr, WHOLE: tl.constexpr):
    address, count, first, blocks, _ = place
    values = _decode(packed, first, blocks, 1.0, HARDWARE, WHOLE)
    if ELEMENT.is_int16():
        bits = values.to(tl.int32, bitcast=True)
        values = tl.where(values == values, bits + 0x7FFF + ((bits >> 16) & 1), NAN_BITS) >> 16
    pointers, mask = _values_at(address, count, ELEMENT, WHOLE)
    tl.store(pointers, values.to(ELEMENT), mask)


@triton.jit(do_not_specialize=["pieces"])
def quantize(table, pieces, packed, ELEMENT: tl.constexpr, HARDWARE: tl.constexpr):
    place = _locate(table, pieces, ELEMENT)
    if place[4]:
        _quantize(place, packed, ELEMENT, HARDWARE, True)
    else:
        _quantize(place, packed, ELEMENT, HARDWARE, False)


@triton.jit(do_not_specialize=["pieces", "share_count", "share_tiles"])
def reduce(
    table,
    pieces,
    packed,
    shares,
    share_count,
    share_tiles,
    weight,
    rest,
    ELEMENT: tl.constexpr,
    HARDWARE: tl.constexpr,
):
    place = _locate(table, pieces, ELEMENT)
    addends = (shares, share_count, share_tiles, weight, rest)
    if place[4]:
        _reduce(place, packed, addends, ELEMENT, HARDWARE, True)
    else:
        _reduce(place, packed, addends, ELEMENT, HARDWARE, False)


@triton.jit(do_not_specialize=["pieces"])
def dequantize(table, pieces, packed, ELEMENT: tl.constexpr, HARDWARE: tl.constexpr):
    place = _locate(table, pieces, ELEMENT)
    if place[4]:
        _dequantize(place, packed, ELEMENT, HARDWARE, True)
    else:
        _dequantize(place, packed, ELEMENT, HARDWARE, False)
