"""ManagedProcessGroup, through a lighthouse and managers."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

import ftrt
from ftrt.comm import ManagedProcessGroup
from ftrt.coord import LighthouseServer
from tests.comm.groups import HAS_NATIVE, Ranks
from tests.support.waiting import in_threads


@contextlib.contextmanager
def job(groups, **options):
    """A manager and a registered group for each of `groups`."""
    lighthouse = LighthouseServer(bind="127.0.0.1:0", min_replicas=len(groups))
    managers = [
        ftrt.Manager(pg, None, None, 2, lighthouse_addr=lighthouse.address(), **options)
        for pg in groups
    ]
    for manager in managers:
        manager.set_state_dict_fns(lambda state: None, dict)
    managed = [ManagedProcessGroup(m).register(f"dp{index}") for index, m in enumerate(managers)]
    try:
        yield lambda step: in_threads(len(groups), lambda i: step(managers[i], managed[i], i))
    finally:
        for pg in managed:
            pg.unregister()
        in_threads(len(groups), lambda index: managers[index].shutdown())
        lighthouse.shutdown()


@pytest.mark.parametrize("kind", ["gloo", "baby-gloo", "native"])
def test_torchtitans_calls(kind):
    if kind == "native" and not HAS_NATIVE:
        pytest.skip("needs torch 2.14")

    def train(manager, pg, replica):
        assert pg.size() == 1  # before the first step, and without beginning one
        for _ in range(2):
            manager.start_quorum()
            dist.all_reduce(gradient := torch.tensor([2.0 * replica]), ReduceOp.AVG, group=pg)
            assert manager.should_commit() and gradient == 1
            for dtype in (torch.float32, torch.int64):
                logged = torch.tensor(-1 - replica, dtype=dtype)
                assert functional.all_reduce(logged, "SUM", pg).item() == -3
                assert functional.all_reduce(logged, "MAX", pg).item() == -1
        return manager.current_step(), pg.size(), pg.rank()

    with Ranks(kind, 2) as ranks:
        groups = [pg._native.group if kind == "native" else pg for pg in ranks.groups]
        with job(groups) as run:
            assert sorted(run(train)) == [(2, 2, 0), (2, 2, 1)]


def test_other_collectives_run_in_the_step_and_a_failure_only_drops_it():
    def train(manager, pg, replica):
        manager.start_quorum()
        if replica == 0:
            pg.abort()
        dist.all_gather([torch.empty(1), torch.empty(1)], torch.ones(1), group=pg)
        assert not manager.should_commit()
        manager.start_quorum()
        dist.all_gather(ranks := [torch.empty(1), torch.empty(1)], torch.ones(1) * pg.rank(), pg)
        dist.broadcast(root := torch.tensor(pg.rank()), src=1, group=pg)
        assert manager.should_commit() and pg.errored() is None
        return torch.cat(ranks).tolist(), root.item()

    with job([None, None]) as run:
        assert run(train) == [([0, 1], 1)] * 2


def test_a_spare_stays_out_of_every_reduction():
    def train(manager, pg, replica):
        manager.start_quorum()
        value = {0: 1, 1: 2, None: 100}[manager.participating_rank()]
        tensors = [torch.tensor(value) for _ in range(3)]
        pg.allreduce_coalesced(tensors[:2], ReduceOp.SUM).wait()
        dist.reduce(tensors[2], dst=1, group=pg)
        assert manager.should_commit()
        return value, [tensor.item() for tensor in tensors]

    with job([None] * 3, world_size_mode=ftrt.WorldSizeMode.FIXED_WITH_SPARES) as run:
        assert dict(run(train)) == {1: [3, 3, 1], 2: [3, 3, 3], 100: [3, 3, 100]}
