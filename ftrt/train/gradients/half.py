"""Keeps weighted gradients within fp16's range.

`share.weigh` multiplies a gradient by its items per sample, which can be thousands. FSDP2 would
overflow on that, so most of the factor waits until the shards are in full precision again.
"""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from ftrt.train.core.interface import Batch


class CountUnit:
    def __init__(self, groups: list[dist.ProcessGroup], device: torch.device) -> None:
        self._groups = groups
        self._most = torch.ones((), dtype=torch.float32, device=device)
        """The most items per sample that a batch of this rank has had."""

    def note(self, batch: Batch) -> None:
        items = batch.weight / batch.usual
        if isinstance(items, Tensor):
            items = items.to(self._most.device).nan_to_num(0, 0)
        self._most.clamp_(min=items)

    def agree(self, can_defer: bool) -> float:
        """A power of two, which rounds nothing. Ranks add their gradients up, so all get the same.

        Replicas need not agree, since each applies its own before they meet.
        """
        most = self._most.clone() if can_defer else torch.full_like(self._most, math.inf)
        for group in self._groups:
            dist.all_reduce(most, dist.ReduceOp.MAX, group=group)
        found = most.item()
        return 2.0 ** round(math.log2(found)) if math.isfinite(found) else 1.0
