"""FSDP2 within a replica, and a fault-tolerant reduction across replicas."""

import sys
from typing import Any

from torch import nn


def sharded_modules(model: nn.Module) -> list[Any]:
    # The package is slow to import, and without it nothing is sharded.
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [module for module in model.modules() if fsdp and isinstance(module, fsdp.FSDPModule)]


def reshard(model: nn.Module) -> None:
    """A forward pass with no backward pass leaves FSDP2's root with gathered parameters."""
    for module in sharded_modules(model):
        module.reshard()
