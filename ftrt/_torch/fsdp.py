"""FSDP2's private state."""

import sys
from typing import Any

import torch
from torch import Tensor, nn


def sharded_modules(model: nn.Module) -> list[Any]:
    # The package is slow to import, and without it nothing is sharded.
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [module for module in model.modules() if fsdp and isinstance(module, fsdp.FSDPModule)]


def groups_of(*modules: Any) -> list[Any]:
    """The units that FSDP2 gathers and reduces, each once."""
    found: dict[int, Any] = {}
    for module in modules:
        state = module._get_fsdp_state()
        several = hasattr(state, "_fsdp_param_groups")  # older releases have one at most
        groups = state._fsdp_param_groups if several else [state._fsdp_param_group]
        found |= {id(group): group for group in groups if group is not None}
    return list(found.values())


def sharded_parameters(groups: list[Any]) -> list[Tensor]:
    return [parameter.sharded_param for group in groups for parameter in group.fsdp_params]


def gathered_parameters(groups: list[Any]) -> list[Tensor]:
    """What autograd differentiates. Each is made by its first all-gather, and then kept."""
    parameters = (parameter for group in groups for parameter in group.fsdp_params)
    return [p._unsharded_param for p in parameters if hasattr(p, "_unsharded_param")]


def data_parallel_mesh(groups: list[Any]) -> Any:
    """The ranks whose gradients FSDP2 averages."""
    return max((group.mesh_info.mesh for group in groups), key=lambda mesh: mesh.size())


def uses_fp16(groups: list[Any]) -> bool:
    """Whether gradients are computed or reduced in it, as mixed precision."""
    policies = (group.mp_policy for group in groups)
    return any(torch.float16 in (policy.param_dtype, policy.reduce_dtype) for policy in policies)


def accumulated(groups: list[Any]) -> list[Tensor]:
    """The gradients that FSDP2 has yet to reduce."""
    held = [group._partial_reduce_output for group in groups]
    held += [p.unsharded_accumulated_grad for group in groups for p in group.fsdp_params]
    held += [gathered.grad for gathered in gathered_parameters(groups)]
    return [gradient for gradient in held if gradient is not None]


def drop_accumulated(groups: list[Any]) -> None:
    """Forget the gradients that FSDP2 has yet to reduce. `zero_grad()` does not reach them."""
    for group in groups:
        group._partial_reduce_output = None
        for parameter in group.fsdp_params:
            parameter.unsharded_accumulated_grad = None
    for gathered in gathered_parameters(groups):
        gathered.grad = None


def reshard(groups: list[Any]) -> None:
    """Drop gathered parameters, which would hide the shards from a heal and be stale after it.

    The root keeps them after a forward pass that no backward pass follows.
    """
    for group in groups:
        if group._all_gather_result is not None:  # from unshard(async_op=True)
            group.wait_for_unshard()
        if not group.is_sharded:
            group.reshard()
