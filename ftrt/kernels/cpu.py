"""The kernels for CPUs, in numba: one thread, one pass over memory, and the GIL released.

They take addresses, so one compilation serves every dtype. Numba widens all integer arithmetic to
64 bits; the `int32` casts let LLVM narrow it again, which doubles the lanes of a vector.
"""

import platform
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numba
import torch
from numba.core.codegen import get_host_cpu_features
from numpy import float32, int8, int16, int32, uint8

from ftrt.kernels.cpu_intrinsics import (
    bits_of,
    float_of,
    from_half,
    pointer,
    prefetch,
    scratch_block,
    to_half,
)
from ftrt.kernels.format import (
    BLOCK,
    NAN_BITS,
    TILE_BLOCKS,
    TILE_BYTES,
    TILE_CODES,
    TINY,
    TOP_CODE,
    Piece,
    split_divisor,
)

if platform.machine() == "x86_64" and "+f16c" not in (
    numba.config.CPU_FEATURES if numba.config.CPU_FEATURES is not None else get_host_cpu_features()
):
    raise ImportError("numba's target CPU lacks F16C")
if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set")

F = TypeVar("F", bound=Callable[..., Any])

_FP32, _BF16, _FP16 = range(3)
_KINDS = {torch.float32: _FP32, torch.bfloat16: _BF16, torch.float16: _FP16}
_INF_BITS = 0x7F800000
_AHEAD_BYTES = 4096


def _inlined(function: F) -> F:
    return cast(F, numba.njit(forceinline=True, error_model="numpy")(function))


def _kernel(function: F) -> F:
    options = {"nogil": True, "error_model": "numpy"}
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # nowhere to write a cache
        return cast(F, numba.njit(**options)(function))


@_inlined
def _codes_at(packed: int, block: int) -> int:
    return packed + block // TILE_BLOCKS * TILE_BYTES + block % TILE_BLOCKS * BLOCK


@_inlined
def _scale_at(packed: int, block: int) -> Any:
    tile = packed + block // TILE_BLOCKS * TILE_BYTES
    return pointer(tile + TILE_CODES + block % TILE_BLOCKS * 4, float32)


@_inlined
def _prefetch_after(address: int, size: int) -> None:
    """A block is read and then worked on, too long a pause for the CPU's own prefetcher."""
    for line in range(0, size, 64):
        prefetch(address + _AHEAD_BYTES + line)


@_inlined
def _fraction(code: Any) -> Any:
    """`code / TOP_CODE`, which is what a code's bits mean when they are moved into an fp16."""
    return from_half(int16((code << 7) & ~0x4000))


@_inlined
def _code(value: Any) -> Any:
    """Round to e4m3. Adding 2**20 times the exponent leaves the mantissa in the lowest bits."""
    bits = bits_of(value)
    exponent = max(int32(bits & _INF_BITS), int32(121 << 23))
    rounded = bits_of(abs(value) + float_of(int32(exponent + (20 << 23))))
    magnitude = int32(rounded + (exponent >> 20) - (121 << 3))
    return uint8(magnitude | ((bits >> 24) & 0x80))


@_inlined
def _load(values: int, kind: int, count: int, index: int, scratch: int) -> int:
    """The address of a piece's block as 256 floats: where it lies, or else in `scratch`."""
    present = min(count - index * BLOCK, BLOCK)
    size = BLOCK * (4 if kind == _FP32 else 2)
    source = values + index * size
    if present == BLOCK:
        _prefetch_after(source, size)
        if kind == _FP32:
            return source
    floats = pointer(scratch, float32)
    if kind == _FP32:
        for i in range(present):
            floats[i] = pointer(source, float32)[i]
    elif kind == _BF16:
        for i in range(present):
            floats[i] = float_of(int32(pointer(source, int16)[i] << 16))
    else:
        for i in range(present):
            floats[i] = from_half(pointer(source, int16)[i])
    for i in range(max(present, 0), BLOCK):
        floats[i] = 0
    return scratch


@_inlined
def _encode(source: int, rest: Any, packed: int, block: int) -> None:
    floats, codes = pointer(source, float32), pointer(_codes_at(packed, block), uint8)
    _prefetch_after(_codes_at(packed, block), BLOCK)
    largest_bits = int32(0)  # as integers, NaN and inf compare above all else
    for i in range(BLOCK):
        largest_bits = max(largest_bits, int32(bits_of(floats[i]) & NAN_BITS))
    largest = float_of(largest_bits)
    scale = largest / rest
    finite = bits_of(scale) < _INF_BITS
    if finite and largest_bits:
        boost = float32(1 / TINY if largest < TINY else 1)
        factor = float32(TOP_CODE) / (largest * boost)
        for i in range(BLOCK):
            codes[i] = _code(floats[i] * boost * factor)
    else:
        for i in range(BLOCK):
            codes[i] = 0
    _scale_at(packed, block)[0] = scale if finite else float_of(int32(NAN_BITS))


@_kernel
def _quantize(values: int, kind: int, count: int, first: int, blocks: int, packed: int) -> None:
    scratch = scratch_block()
    for index in range(blocks):
        _encode(_load(values, kind, count, index, scratch), float32(1), packed, first + index)


@_kernel
def _reduce(
    values: int,
    kind: int,
    count: int,
    first: int,
    blocks: int,
    packed: int,
    shares: int,
    share_count: int,
    share_bytes: int,
    weight: float,
    rest: float,
) -> None:
    scratch, sums = scratch_block(), scratch_block()
    total = pointer(sums, float32)
    for index in range(blocks):
        own = pointer(_load(values, kind, count, index, scratch), float32)
        for i in range(BLOCK):
            total[i] = own[i] * float32(weight)
        for share in range(share_count):
            start = shares + share * share_bytes
            _prefetch_after(_codes_at(start, first + index), BLOCK)
            codes = pointer(_codes_at(start, first + index), int8)
            scale = _scale_at(start, first + index)[0] * float32(weight)
            for i in range(BLOCK):
                total[i] += _fraction(codes[i]) * scale
        _encode(sums, float32(rest), packed, first + index)


@_kernel
def _dequantize(values: int, kind: int, count: int, first: int, blocks: int, packed: int) -> None:
    for index in range(blocks):
        present = min(count - index * BLOCK, BLOCK)
        codes = pointer(_codes_at(packed, first + index), int8)
        scale = _scale_at(packed, first + index)[0]
        floats = pointer(values + index * BLOCK * 4, float32)
        halves = pointer(values + index * BLOCK * 2, int16)
        if kind == _FP32:
            for i in range(present):
                floats[i] = _fraction(codes[i]) * scale
        elif scale != scale:
            for i in range(present):
                halves[i] = NAN_BITS >> 16
        elif kind == _BF16:
            for i in range(present):
                bits = bits_of(_fraction(codes[i]) * scale)
                halves[i] = int32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        else:
            for i in range(present):
                halves[i] = to_half(_fraction(codes[i]) * scale)


def _each(kernel: Callable[..., None], pieces: Sequence[Piece], *arguments: float) -> None:
    first = 0
    for values, blocks in pieces:
        kernel(values.data_ptr(), _KINDS[values.dtype], values.numel(), first, blocks, *arguments)
        first += blocks


def quantize(pieces: Sequence[Piece], packed: torch.Tensor) -> None:
    _each(_quantize, pieces, packed.data_ptr())


def reduce(own: Sequence[Piece], shares: torch.Tensor, packed: torch.Tensor, divisor: int) -> None:
    where = (shares.data_ptr(), len(shares), packed.numel())
    _each(_reduce, own, packed.data_ptr(), *where, *split_divisor(divisor))


def dequantize(packed: torch.Tensor, pieces: Sequence[Piece]) -> None:
    _each(_dequantize, pieces, packed.data_ptr())
