"""Fault-tolerant distributed training for PyTorch.

The public names are imported on first use, so that the lighthouse and the launchers need no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ftrt.comm import (
        ProcessGroupBabyGloo,
        ProcessGroupBabyNCCL,
        ProcessGroupBabyXCCL,
        ProcessGroupGloo,
        ProcessGroupNCCL,
        ProcessGroupXCCL,
    )
    from ftrt.errors import JobFinished
    from ftrt.train.checkpointer import Checkpointer
    from ftrt.train.core.settings import WorldSizeMode
    from ftrt.train.core.trainable import trainable
    from ftrt.train.data.evaluation import evaluate
    from ftrt.train.data.loader import ElasticLoader, StreamLoader
    from ftrt.train.data.sampler import DistributedSampler
    from ftrt.train.gradients.ddp import DistributedDataParallel
    from ftrt.train.gradients.fsdp import replicate
    from ftrt.train.local.diloco import DiLoCo
    from ftrt.train.local.local_sgd import LocalSGD
    from ftrt.train.manager import Manager
    from ftrt.train.optimizer import Optimizer

__all__ = [
    "Checkpointer",
    "DiLoCo",
    "DistributedDataParallel",
    "DistributedSampler",
    "ElasticLoader",
    "JobFinished",
    "LocalSGD",
    "Manager",
    "Optimizer",
    "ProcessGroupBabyGloo",
    "ProcessGroupBabyNCCL",
    "ProcessGroupBabyXCCL",
    "ProcessGroupGloo",
    "ProcessGroupNCCL",
    "ProcessGroupXCCL",
    "StreamLoader",
    "WorldSizeMode",
    "evaluate",
    "replicate",
    "trainable",
]

_MODULES = {name: "comm" for name in __all__ if name.startswith("ProcessGroup")} | {
    "Checkpointer": "train.checkpointer",
    "DiLoCo": "train.local.diloco",
    "DistributedDataParallel": "train.gradients.ddp",
    "DistributedSampler": "train.data.sampler",
    "ElasticLoader": "train.data.loader",
    "JobFinished": "errors",
    "LocalSGD": "train.local.local_sgd",
    "Manager": "train.manager",
    "Optimizer": "train.optimizer",
    "StreamLoader": "train.data.loader",
    "WorldSizeMode": "train.core.settings",
    "evaluate": "train.data.evaluation",
    "replicate": "train.gradients.fsdp",
    "trainable": "train.core.trainable",
}


def __getattr__(name: str) -> Any:
    if name in ("ckpt", "comm", "compat", "coord"):
        return importlib.import_module(f"ftrt.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'ftrt' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"ftrt.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
