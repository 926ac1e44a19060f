"""The CPU's FP8 kernels beside memcpy of the unquantized values, on one thread.

Rates count those values' bytes. A kernel moves fewer bytes than memcpy, so a ratio can exceed 1.
"""

import ctypes
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks import harness
from benchmarks.harness import Row
from ftrt import kernels
from ftrt.kernels import reference
from ftrt.kernels.format import TILE_BYTES, TILE_CODES, Piece, lay_out

MIB = 1 << 20
TWO_SHARES = "reduce two FP8 shares"
TARGETS = {"quantize": 0.7, "dequantize": 0.7, TWO_SHARES: 0.5}


class Case(NamedTuple):
    call: Callable[[], object]
    bytes_moved: int


def cases(backend, values: torch.Tensor, world_sizes=(), tensors: int = 1) -> dict[str, Case]:
    """Each kernel on `values`, which must be whole tiles, given as a list of `tensors`."""
    pieces = lay_out(values.chunk(tensors))
    outputs = lay_out(torch.zeros_like(values).chunk(tensors))
    nothing = [Piece(values[:0], values.numel() // 256)]
    shape = (max([3, *world_sizes]) - 1, values.numel() // TILE_CODES, TILE_BYTES)
    shares = values.new_empty(shape, dtype=torch.uint8)
    for share in shares:
        backend.quantize(pieces, share)
    packed = shares[0].clone()
    both = values.nbytes + packed.nbytes
    found = {
        "quantize": Case(lambda: backend.quantize(pieces, packed), both),
        "dequantize": Case(lambda: backend.dequantize(packed, outputs), both),
        TWO_SHARES: Case(lambda: backend.reduce(nothing, shares[:2], packed, 2), 3 * packed.nbytes),
    }
    for size in world_sizes:
        found[f"reduce for {size} ranks, own share unquantized"] = Case(
            lambda size=size: backend.reduce(pieces, shares[: size - 1], packed, size),
            values.nbytes + size * packed.nbytes,
        )
    return found


def _rows(label: str, backend, mib: float, samples: int, dtype=torch.float32, world_sizes=()):
    values = torch.randn(int(mib * MIB) // dtype.itemsize).to(dtype)
    copy = torch.zeros_like(values)
    repeats = max(1, int(16 / mib))

    def sampler(call):
        def sample() -> float:
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            return (time.perf_counter() - start) / repeats

        call()
        return sample

    calls = {name: case.call for name, case in cases(backend, values, world_sizes).items()}
    calls["memcpy"] = lambda: ctypes.memmove(copy.data_ptr(), values.data_ptr(), values.nbytes)
    seconds = harness.paired({name: sampler(call) for name, call in calls.items()}, samples)
    memcpy = seconds.pop("memcpy")
    for name, taken in seconds.items():
        target = TARGETS.get(name) if (label, mib) == ("fp32", 64) else None
        yield Row(
            f"CPU {name}, {mib:g} MiB of {label}",
            f"{values.nbytes / taken / 1e9:.1f} GB/s",
            f"memcpy {values.nbytes / memcpy / 1e9:.1f} GB/s",
            f"{memcpy / taken:.2f}",
            f"at least {target}" if target else "",
            memcpy / taken >= target if target else None,
        )


def run(quick: bool = False) -> list[Row]:
    torch.set_num_threads(1)
    samples = 5 if quick else 21
    rows = [*_rows("fp32", kernels, 64, samples, world_sizes=(2, 4, 8))]
    if not quick:
        for mib in (0.25, 4, 256):
            rows += _rows("fp32", kernels, mib, samples)
        rows += _rows("bf16", kernels, 64, samples, torch.bfloat16)
        rows += _rows("fp16", kernels, 64, samples, torch.float16)
        rows += _rows("fp32, without numba", reference, 64, 5)
    return rows


if __name__ == "__main__":
    harness.main(run)
