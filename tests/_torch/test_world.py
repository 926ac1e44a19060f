from datetime import timedelta

import pytest
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group

from ftrt._torch import backends, world


def test_a_rank_table_answers_for_its_group():
    group = dist.ProcessGroup(0, 2)
    world.rank_tables()[group] = {5: 0, 9: 1}
    try:
        assert dist.get_process_group_ranks(group) == [5, 9]
        assert dist.get_group_rank(group, 9) == 1
    finally:
        del world.rank_tables()[group]


def test_a_name_is_found_until_it_is_removed():
    group = dist.ProcessGroup(0, 1)
    world.add_name(group, "named", "custom")
    assert _resolve_process_group("named") is group
    assert dist.get_backend(group) == "custom"
    other = dist.ProcessGroup(0, 1)
    with pytest.raises(RuntimeError):
        world.add_name(other, "named", "custom")
    world.remove_name(other, "named")
    assert _resolve_process_group("named") is group
    world.remove_name(group, "named")
    with pytest.raises(RuntimeError):
        _resolve_process_group("named")


def test_own_groups_are_found_and_their_timeouts_can_be_read_and_set():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.new_group(timeout=timedelta(seconds=7))
        first, second = world.own_backends()
        backends.set_timeout(first, timedelta(seconds=9))
        assert [backends.timeout_of(backend).seconds for backend in (first, second)] == [9, 7]
    finally:
        dist.destroy_process_group()
    assert world.own_backends() == []
