"""Flat buffers that carry gradients. Their layout follows from the model alone."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ftrt._torch.nn import zero_all
from ftrt.ckpt import dtensor
from ftrt.kernels.format import BLOCK

FIRST_BUCKET_BYTES = 2**20
"""Small, so that the wire gets busy early in the backward pass."""
_ALIGNMENT = 8
"""In values. Fused optimizers are slower on gradients that are not aligned."""


Layout = list[Tensor]
"""The parameters of one bucket."""


class Bucket:
    def __init__(self, parameters: Layout, extra: int, quantize: bool, sparse: set[int]) -> None:
        """`extra` values follow the gradients."""
        self.parameters, self._sparse = parameters, sparse
        # In FP8, a parameter with small gradients must not share a scale with its neighbour.
        alignment = BLOCK if quantize else _ALIGNMENT
        shards = [dtensor.local(parameter.detach()) for parameter in parameters]
        sizes = [shard.numel() + -shard.numel() % alignment for shard in shards]
        self.flat = shards[0].new_zeros(sum(sizes) + extra, dtype=dtype_of(parameters[0]))
        *slots, self.extra = self.flat.split([*sizes, extra])
        self._gradients = self.flat[: sum(sizes)]
        self._views = [
            slot.as_strided(shard.shape, torch.empty_like(shard, device="meta").stride())
            for slot, shard in zip(slots, shards, strict=True)
        ]
        gaps = (slot[shard.numel() :] for slot, shard in zip(slots, shards, strict=True))
        self._gaps = [gap for gap in gaps if quantize and gap.numel()]
        self._plain = [not dtensor.is_dtensor(p) and id(p) not in sparse for p in parameters]
        self.replaced: list[Tensor] = []
        """Autograd's own CPU gradients, kept until the next forward pass. Freed as they arrive,
        malloc returns them to the kernel, and faulting them in again costs a tenth of a step."""

    def fill(self, factor: float, as_views: bool) -> None:
        """Take the gradients, times `factor`. A missing one counts as zero."""
        self.replaced.clear()
        if self._gaps:  # one overflow turns a whole FP8 block into NaN
            zero_all(self._gaps)
        scale: Tensor | float = factor
        if self.flat.dtype == torch.float32:  # or PyTorch would convert it for each parameter
            scale = torch.scalar_tensor(factor, dtype=torch.float32, device="cpu")
        for parameter, view, plain in zip(self.parameters, self._views, self._plain, strict=True):
            gradient = parameter.grad
            if gradient is None:
                view.zero_()
                continue
            if gradient.is_sparse:
                gradient = gradient.to_dense()
            elif not plain:
                gradient = dtensor.local(gradient)
            if factor != 1 or gradient is not view:
                torch.mul(gradient, scale, out=view)
            if as_views and plain:
                if gradient.is_cpu:
                    self.replaced.append(gradient)
                parameter.grad = view

    def norm(self) -> Tensor:
        values = self._gradients
        if values.dtype in (torch.float32, torch.float64) and values.numel() < 2**31:
            return values.dot(values).sqrt()  # several times as fast on a CPU
        wide = None if values.is_complex() or values.dtype == torch.float64 else torch.float32
        norm: Tensor = torch.linalg.vector_norm(values, dtype=wide)
        return norm

    def give_back(self, used: Iterator[bool], as_views: bool, overwrite: bool) -> None:
        """Make the buffer's values the gradients. `used` has a flag for each parameter."""
        for index, (parameter, view) in enumerate(zip(self.parameters, self._views, strict=True)):
            if not next(used):
                parameter.grad = None
            elif parameter.grad is view:
                continue
            elif id(parameter) in self._sparse:
                parameter.grad = view.to_sparse(1)
            elif as_views and self._plain[index]:
                parameter.grad = view
            else:
                if not overwrite or parameter.grad is None or parameter.grad.is_sparse:
                    parameter.grad = torch.empty_like(parameter, dtype=view.dtype)
                dtensor.local(parameter.grad).copy_(view)


def dtype_of(parameter: Tensor) -> torch.dtype:
    """That of its gradient."""
    return parameter.grad_dtype or parameter.dtype


def lay_out(parameters: list[Tensor], cap_bytes: int) -> list[Layout]:
    """Runs of one dtype and device, in the order that a backward pass is likely to fill them."""
    groups: list[list[Tensor]] = []
    filling: dict[object, tuple[list[Tensor], int]] = {}
    for parameter in reversed(parameters):
        kind = dtype_of(parameter), parameter.device
        members, size = filling.pop(kind, ([], 0))
        members.append(parameter)
        size += dtensor.local(parameter.detach()).nbytes
        if size >= (cap_bytes if groups else min(cap_bytes, FIRST_BUCKET_BYTES)):
            groups.append(members)
        else:
            filling[kind] = members, size
    return groups + [members for members, _ in filling.values()]
