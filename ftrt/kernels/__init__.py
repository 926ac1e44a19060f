"""Fused FP8 kernels. Three back ends give the same bytes; the tensors' device picks one.

Packed data is a contiguous uint8 tensor of shape (tiles, TILE_BYTES). Values are a list of
`Piece`s on the same device, whose blocks fill those tiles exactly.
"""

import functools
import importlib
import logging
from collections.abc import Sequence
from typing import Protocol, cast

import torch

from ftrt.kernels.format import BLOCK, DTYPES, TILE_BLOCKS, TILE_BYTES, Piece, blocks_in

logger = logging.getLogger("ftrt.kernels")

_FAST = {"cpu": ("cpu", "numba"), "cuda": ("gpu", "triton")}


class Backend(Protocol):
    def quantize(self, pieces: Sequence[Piece], packed: torch.Tensor) -> None: ...

    def reduce(
        self, own: Sequence[Piece], shares: torch.Tensor, packed: torch.Tensor, divisor: int
    ) -> None: ...

    def dequantize(self, packed: torch.Tensor, pieces: Sequence[Piece]) -> None: ...


@functools.cache
def backend_for(device_type: str) -> Backend:
    if device_type in _FAST:
        module, extra = _FAST[device_type]
        try:
            return cast(Backend, importlib.import_module(f"ftrt.kernels.{module}"))
        except ImportError as error:
            logger.warning(
                "FP8 on %s uses the slow plain-torch kernels (%s); the fast ones need ftrt[%s]",
                device_type,
                error,
                extra,
            )
    return cast(Backend, importlib.import_module("ftrt.kernels.reference"))


def quantize(pieces: Sequence[Piece], packed: torch.Tensor) -> None:
    _check(pieces, packed)
    backend_for(packed.device.type).quantize(pieces, packed)


def reduce(
    own: Sequence[Piece], shares: torch.Tensor, packed: torch.Tensor, divisor: int = 1
) -> None:
    """Quantize `(own + shares[0] + shares[1] + ...) / divisor`, summed in fp32 in that order."""
    _check(own, packed)
    _check_packed(shares, (len(shares), *packed.shape), packed.device)
    if divisor < 1:
        raise ValueError(f"the divisor must be at least 1, not {divisor}")
    backend_for(packed.device.type).reduce(own, shares, packed, divisor)


def dequantize(packed: torch.Tensor, pieces: Sequence[Piece]) -> None:
    _check(pieces, packed)
    backend_for(packed.device.type).dequantize(packed, pieces)


def _check(pieces: Sequence[Piece], packed: torch.Tensor) -> None:
    """The fast kernels work on bare addresses, so nothing else stands before a stray write."""
    device = packed.device
    _check_packed(packed, (len(packed), TILE_BYTES), device)
    for values, blocks in pieces:
        if values.dtype not in DTYPES or values.device != device:
            raise ValueError(f"cannot pack {values.dtype} on {values.device} as FP8 on {device}")
        if values.dim() != 1 or not values.is_contiguous() or values.numel() > blocks * BLOCK:
            raise ValueError("a piece must be flat, contiguous and no longer than its blocks")
    if blocks_in(pieces) != len(packed) * TILE_BLOCKS:
        raise ValueError(f"{blocks_in(pieces)} blocks do not fill {len(packed)} tiles")


def _check_packed(packed: torch.Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    found = (packed.dtype, packed.shape, packed.device)
    if found != (torch.uint8, shape, device) or not packed.is_contiguous():
        raise ValueError(f"packed data must be contiguous uint8 {shape} on {device}, not {found}")
    if packed.data_ptr() % 16:
        raise ValueError("packed data must be aligned to 16 bytes")
