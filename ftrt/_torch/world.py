"""The tables of groups that the functions of `torch.distributed` consult."""

from typing import Any

import torch.distributed as dist
from torch.distributed.distributed_c10d import GroupName, _world

from ftrt._torch import backends, c10d


def rank_tables() -> dict[Any, Any]:
    """For each group, a mapping from global ranks to its own."""
    return _world.pg_group_ranks


def own_backends() -> list[Any]:
    """Those of all groups that `init_process_group` and `new_group` have made."""
    groups = [group for group in _world.pg_names if type(group) is dist.ProcessGroup]
    found = (backend for group in groups for backend in backends.backends_of(group).values())
    return list(dict.fromkeys(found))  # Gloo serves two types of device


def add_name(group: dist.ProcessGroup, name: str, backend: str) -> None:
    """Raises `RuntimeError` if the name is taken."""
    c10d._register_process_group(GroupName(name), group)
    _world.pg_map[group] = (backend, c10d.HashStore())


def remove_name(group: dist.ProcessGroup, name: str) -> None:
    if _world.pg_map.pop(group, None) is not None:
        c10d._unregister_process_group(GroupName(name))
