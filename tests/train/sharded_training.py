"""Replicas of several FSDP2 ranks, each a process, and the unsharded run that they must equal."""

import contextlib
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import ftrt
from ftrt.comm.store import serve_store

WIDTH = 5
"""Odd, so that two ranks hold uneven shards. Of a head's one row, the second holds nothing."""


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self, seed=0, hidden=8):
        super().__init__()
        torch.manual_seed(seed)
        self.first = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList([Block(hidden), Block(hidden)])
        self.heads = nn.ModuleList(nn.Linear(WIDTH, 1) for _ in range(3))
        self.double()

    def forward(self, x, head=0, route=(0, 1), reentrant=None):
        x = self.first(x)
        for index in route:
            block = self.blocks[index]
            x = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
        return self.heads[head](x).clone()


def shard(model, tensor_parallel=1, **options):
    """Returns this rank's index among those that take different data."""
    shape = dist.get_world_size() // tensor_parallel, tensor_parallel
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
    for block in model.blocks:
        if tensor_parallel > 1:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, mesh["tensor"], plan)
        fully_shard(block, mesh=mesh["data"], **options)
    fully_shard(model, mesh=mesh["data"], **options)
    return mesh["data"].get_local_rank()


def new_optimizer(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.01, foreach=False)


def samples(*key):
    generator = torch.Generator().manual_seed(hash(key) % 2**31)
    return torch.randn(3, WIDTH, dtype=torch.float64, generator=generator)


def loss(model, x, **options):
    return (model(x, **options) - x[:, :1]).square().mean()


def whole(model):
    return {
        name: value.full_tensor() if isinstance(value, DTensor) else value.clone()
        for name, value in model.state_dict().items()
    }


@contextlib.contextmanager
def process_group():
    """Over the ranks of this replica."""
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    timeout = timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)
    yield
    dist.destroy_process_group()


def _rank(function, *args, **options):
    with process_group():
        return function(*args, **options)


def start_replica(processes, lighthouse, index, function, *args, ranks=2, **options):
    """Each rank runs `function(index, *args, **options)` as a launcher would start it."""
    store, address = serve_store("127.0.0.1", option="host")
    processes.callback([store].clear)
    env = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(address).rpartition(":")[2],
        "WORLD_SIZE": ranks,
        "FTRT_LIGHTHOUSE": lighthouse,
        "GLOO_SOCKET_IFNAME": "lo",
    }
    return [
        processes.start(_rank, function, index, *args, env=env | {"RANK": rank}, **options)
        for rank in range(ranks)
    ]


def run_replicas(processes, lighthouse, count, function, *args, **options):
    """What every rank of every replica returned."""
    replicas = [
        start_replica(processes, lighthouse, index, function, *args, **options)
        for index in range(count)
    ]
    return [rank.result() for replica in replicas for rank in replica]


def new_manager(index, model, optim, **options):
    return ftrt.Manager(state={"model": model, "optim": optim}, replica_id=f"r{index}", **options)


def assert_same(states, reference):
    for state in states:
        torch.testing.assert_close(state, states[0], rtol=0, atol=0)
    torch.testing.assert_close(states[0], reference, rtol=0, atol=1e-10)
