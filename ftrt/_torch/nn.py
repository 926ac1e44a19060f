"""What PyTorch's own DistributedDataParallel uses of modules and their inputs."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.distributed.utils import _recursive_to
from torch.utils._pytree import tree_leaves

F = TypeVar("F", bound=Callable[..., Any])


class ModuleWalk:
    """`named_modules()`, which is slow, walked again only when some module's children change."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._modules: list[tuple[str, nn.Module]] = []
        self._children: list[object] | None = None

    def __call__(self) -> list[tuple[str, nn.Module]]:
        if self._children != self._look():
            self._modules = list(self._root.named_modules())
            self._children = self._look()
        return self._modules

    def _look(self) -> list[object]:
        return [[*module._modules.items()] for _, module in self._modules]


# Every forward pass calls these for every module. Each gives the module's own table, so that a
# write to it takes effect.
own_parameters: Callable[[nn.Module], dict[str, nn.Parameter | None]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_buffers")


def ignored_by_ddp(module: nn.Module) -> frozenset[str]:
    return frozenset(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def moved_to(inputs: Any, device: torch.device) -> Any:
    return _recursive_to(inputs, device, False)[0]


def tensors_in(output: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


def untraced(function: F) -> F:
    """Unlike `torch.compiler.disable`, this imports the compiler only at the first call."""
    return _disable_dynamo(function)  # type: ignore[return-value]


def zero_all(tensors: list[Tensor]) -> None:
    torch._foreach_zero_(tensors)
