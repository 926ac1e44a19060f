"""The tensors of a state by key path, and how two states differ."""

from collections.abc import Iterator, Mapping
from typing import TypeAlias

import torch

from ftrt.ckpt import dtensor
from ftrt.ckpt.manifest import MAX_DEPTH, Blob, Sharding

Path: TypeAlias = tuple[object, ...]


def show(path: Path) -> str:
    return "state" + "".join(f"[{key!r}]" for key in path)


def tensors(tree: object, path: Path = ()) -> Iterator[tuple[Path, torch.Tensor]]:
    """Every dense tensor that has a shape, with its path."""
    if isinstance(tree, torch.Tensor):
        if not torch.nn.parameter.is_lazy(tree) and is_dense(tree):
            yield path, tree
    elif isinstance(tree, Mapping | list | tuple) and len(path) < MAX_DEPTH:
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from tensors(value, (*path, key))


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def blob_of(tensor: torch.Tensor) -> Blob:
    return Blob(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))


def form(blob: Blob, sharding: Sharding | None) -> str:
    """All that two tensors must share for one to take the other's place, in words."""
    text = f"{blob.dtype} {list(blob.shape)}"
    if sharding is None:
        return text
    placements = ", ".join(
        f"{kind}({dim}{f', {split}' if split != 1 else ''})" if "Shard" in kind else kind
        for kind, dim, split in sharding.placements
    )
    return (
        f"{text} of a DTensor {list(sharding.shape)} placed [{placements}] "
        f"on a mesh of shape {list(sharding.mesh_shape)}"
    )


def form_of(tensor: torch.Tensor) -> str:
    return form(blob_of(dtensor.local(tensor)), dtensor.describe(tensor))


def mismatches(theirs: object, ours: object) -> list[str]:
    """A line for each path at which both states hold a tensor, but not of the same form.

    A path that only one has is no mismatch: an optimizer's state appears at its first step.
    """
    own = dict(tensors(ours))
    return [
        f"{show(path)} is {form_of(tensor)} there, but {form_of(own[path])} here"
        for path, tensor in tensors(theirs)
        if path in own and tensor is not own[path] and form_of(tensor) != form_of(own[path])
    ]
