import copy

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

from ftrt._torch import fsdp


def look_inside(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
    plain, mesh, x = copy.deepcopy(model), init_device_mesh("cpu", (2,)), torch.ones(4)
    assert fsdp.sharded_modules(model) == []
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
    assert fsdp.sharded_modules(model) == [model, model[0]]

    groups = fsdp.groups_of(model, model[0], model)
    assert len(groups) == 2 and fsdp.data_parallel_mesh(groups) == mesh
    assert set(map(id, fsdp.sharded_parameters(groups))) == set(map(id, model.parameters()))
    assert fsdp.gathered_parameters(groups) == []

    model(x)
    assert len(gathered := fsdp.gathered_parameters(groups)) == 4
    assert any(parameter is model[1].weight for parameter in gathered)
    model[0].unshard(async_op=True)
    fsdp.reshard(groups)
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())

    model.set_requires_gradient_sync(False)
    model(100 * x).sum().backward()
    assert len(fsdp.accumulated(groups)) == 4 and not fsdp.uses_fp16(groups)
    fsdp.drop_accumulated(groups)
    assert fsdp.accumulated(groups) == []
    model.set_requires_gradient_sync(True)
    for module in (model, plain):
        module(x).sum().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)
    dist.barrier()


def test_a_sharded_model_is_listed_resharded_and_rid_of_accumulated_gradients(processes, tmp_path):
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    for rank in [
        processes.start(look_inside, rank, tmp_path / "store", env=env) for rank in range(2)
    ]:
        rank.result()
