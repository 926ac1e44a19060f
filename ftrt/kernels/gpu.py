"""The kernels for GPUs: a list of tensors in one launch for each dtype, and no waiting."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl

from ftrt.kernels import gpu_kernels
from ftrt.kernels.format import Piece, split_divisor

# Of 2, 4 and 8, the fastest on an H200.
WARPS = {"quantize": 2, "reduce": 8, "dequantize": 2}
# Triton's interpreter gets bf16 wrong, so the kernels handle it as integers and tests see them all.
ELEMENTS = {torch.float32: tl.float32, torch.bfloat16: tl.int16, torch.float16: tl.float16}


def quantize(pieces: Sequence[Piece], packed: torch.Tensor) -> None:
    _launch(gpu_kernels.quantize, pieces, packed)


def reduce(own: Sequence[Piece], shares: torch.Tensor, packed: torch.Tensor, divisor: int) -> None:
    where = (shares, len(shares), len(packed))
    _launch(gpu_kernels.reduce, own, packed, *where, *split_divisor(divisor))


def dequantize(packed: torch.Tensor, pieces: Sequence[Piece]) -> None:
    _launch(gpu_kernels.dequantize, pieces, packed)


def options(name: str) -> dict[str, Any]:
    # Fused multiply-adds would round differently from the CPU.
    return {"num_warps": WARPS[name], "enable_fp_fusion": False}


def casts_in_hardware(capability: tuple[int, int]) -> bool:
    return capability >= (9, 0)


@functools.cache
def _device_casts(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and casts_in_hardware(torch.cuda.get_device_capability(device))


def _launch(kernel: Any, pieces: Sequence[Piece], packed: torch.Tensor, *arguments: Any) -> None:
    tables: dict[torch.dtype, list[tuple[int, ...]]] = {}
    programs: dict[torch.dtype, int] = {}
    first = 0
    for values, blocks in pieces:
        if blocks:
            program = programs.get(values.dtype, 0)
            row = (program, values.data_ptr(), values.numel(), first, blocks)
            tables.setdefault(values.dtype, []).append(row)
            programs[values.dtype] = program - (-blocks // gpu_kernels.PROGRAM_BLOCKS)
            first += blocks
    device = packed.device
    with torch.cuda.device(device) if packed.is_cuda else contextlib.nullcontext():
        for dtype, rows in tables.items():
            # From pinned memory, the copy joins the stream instead of waiting for it.
            table = torch.tensor(rows, dtype=torch.int64, device="cpu", pin_memory=packed.is_cuda)
            kernel[(programs[dtype],)](
                table.to(device, non_blocking=True),
                len(rows),
                packed,
                *arguments,
                ELEMENT=ELEMENTS[dtype],
                HARDWARE=_device_casts(device),
                **options(kernel.__name__),
            )
