"""DTensors as a local tensor and a description."""

import gc
import math
import sys
from collections.abc import Iterable
from typing import Any

import torch

from ftrt._torch import dtensor as private
from ftrt.ckpt.manifest import Sharding


def is_dtensor(value: object) -> bool:
    # The module is slow to import, and without it there are no DTensors.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    """The part of `tensor` that this rank holds, outside autograd."""
    return private.awaited(private.local_shard(tensor) if is_dtensor(tensor) else tensor).detach()


def describe(tensor: Any) -> Sharding | None:
    if not is_dtensor(tensor):
        return None
    placements = tuple(_describe_placement(placement) for placement in tensor.placements)
    mesh = _describe_mesh(tensor.device_mesh)
    return Sharding(tuple(tensor.shape), tuple(tensor.stride()), placements, *mesh)


def _describe_placement(placement: Any) -> tuple[str, int, int]:
    kind = type(placement).__name__
    if kind == "Partial":
        kind = f"Partial:{placement.reduce_op}"
    return kind, getattr(placement, "dim", 0), int(getattr(placement, "split_factor", 1))


def _describe_mesh(mesh: Any) -> tuple[tuple[int, ...], tuple[str, ...] | None, tuple[int, ...]]:
    return tuple(mesh.shape), mesh.mesh_dim_names, tuple(mesh.mesh.flatten().tolist())


def placements(sharding: Sharding) -> tuple[Any, ...]:
    from torch.distributed.tensor import placement_types as types

    def placement(kind: str, dim: int, split_factor: int) -> Any:
        if kind == "Replicate":
            return types.Replicate()
        if kind.startswith("Partial:"):
            return types.Partial(kind.removeprefix("Partial:"))
        if kind == "Shard" and 0 <= dim < len(sharding.shape):
            return types.Shard(dim)
        if kind == "_StridedShard" and 0 <= dim < len(sharding.shape):
            return private.strided_shard(dim, split_factor)
        raise ValueError(f"the placement {kind}({dim}) is not supported")

    if len(sharding.placements) != len(sharding.mesh_shape):
        raise ValueError("the placements do not fit the mesh")
    if len(sharding.mesh_ranks) != math.prod(sharding.mesh_shape):
        raise ValueError("the ranks do not fit the mesh")
    return tuple(placement(*described) for described in sharding.placements)


class Meshes:
    """Finds this process's counterpart of a donor's mesh: making one is a collective."""

    def __init__(self, own_tensors: Iterable[Any]) -> None:
        sharded = filter(is_dtensor, own_tensors)
        meshes = {(t.device.type, id(t.device_mesh)): t.device_mesh for t in sharded}
        self._known: dict[object, Any] = {
            (device_type, *_describe_mesh(mesh)): mesh for (device_type, _), mesh in meshes.items()
        }
        """By where the shards lie. With CPU offload, that is not the mesh's own type of device."""

    def wrap(self, part: torch.Tensor, sharding: Sharding, requires_grad: bool) -> torch.Tensor:
        mesh, placed = self._find(part.device.type, sharding), placements(sharding)
        return private.around(part, mesh, placed, sharding.shape, sharding.stride, requires_grad)

    def _find(self, device_type: str, sharding: Sharding) -> Any:
        from torch.distributed.device_mesh import DeviceMesh

        wanted = (device_type, sharding.mesh_shape, sharding.mesh_names, sharding.mesh_ranks)
        if wanted not in self._known:
            # PyTorch keeps no list of meshes, and a staged receive is shown no tensors.
            meshes = [x for x in gc.get_objects() if issubclass(type(x), DeviceMesh)]
            meshes = [mesh for mesh in meshes if private.has_groups(mesh)]
            for mesh in sorted(meshes, key=lambda mesh: mesh.device_type != device_type):
                self._known.setdefault((device_type, *_describe_mesh(mesh)), mesh)
        if wanted not in self._known:
            # Enough to read the shard, or to report that the replicas differ in shape.
            ranks = torch.tensor(sharding.mesh_ranks).view(sharding.mesh_shape)
            self._known[wanted] = private.mesh_without_groups(
                device_type, ranks, sharding.mesh_names
            )
        return self._known[wanted]
