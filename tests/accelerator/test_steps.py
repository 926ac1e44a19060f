"""One replica's steps on the simulated device: their order on streams, and the host's waits."""

import contextlib
import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import ftrt
from ftrt._torch.autograd import in_backward
from ftrt.coord import LighthouseServer
from tests.accelerator import rehearsal
from tests.accelerator.simulated import findings, nccl
from tests.support.waiting import wait_until

STEPS = 3


@contextlib.contextmanager
def lone_manager(state, group=None, **options):
    lighthouse = LighthouseServer("127.0.0.1:0", 1)
    address = {"lighthouse_addr": lighthouse.address(), "hostname": "127.0.0.1"}
    with ftrt.Manager(group, state=state, **address, **options) as manager:
        yield manager
    lighthouse.shutdown()


def new_model(width=8, layers=3):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), lr=0.1, **options)


def train(model, optimizer, device, width=8):
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(torch.ones(2, width, device=device)).square().mean().backward()
        optimizer.step()


def matches_plain_training(parameters, width=8):
    plain = new_model(width)
    train(plain, sgd(plain), "cpu", width)
    pairs = zip(parameters, plain.parameters(), strict=True)
    return all(torch.allclose(ours.detach().cpu(), right, atol=1e-6) for ours, right in pairs)


def make_gradient_on(stream, parameter):
    """What autograd does if the forward pass used that stream. Call it after the wrapper."""
    outer = []

    def enter(gradient):
        outer.append(torch.accelerator.current_stream())
        stream.wait_stream(outer[-1])
        gradient.record_stream(stream)
        torch.accelerator.set_stream(stream)
        return gradient.clone()

    parameter.register_hook(enter)
    parameter.register_post_accumulate_grad_hook(
        lambda _: torch.accelerator.set_stream(outer.pop())
    )


def gradients_on_two_streams(device):
    """Each bucket holds a weight and its bias, and the weight's hook starts it."""
    model, side = new_model().to(device), torch.Stream(device)

    def go_on_beside(_):
        with side:  # in the memory of the bias's gradient, once a view has replaced that
            torch.zeros(8, device=device)

    with lone_manager({"model": model}) as manager:
        wrapped = ftrt.DistributedDataParallel(manager, model, bucket_cap_mb=280 / 2**20)
        for layer in model:
            make_gradient_on(side, layer.bias)
            layer.weight.register_post_accumulate_grad_hook(go_on_beside)
        optimizer = sgd(model)
        # Autograd makes the caller's stream wait for the others when the backward pass ends.
        optimizer.register_step_pre_hook(
            lambda *_: torch.accelerator.current_stream().wait_stream(side)
        )
        train(wrapped, ftrt.Optimizer(manager, optimizer), device)
    return matches_plain_training(model.parameters())


def offload_as_in_torch_2_11(device):
    """Later releases block on the copy of a gradient whose parameter has a hook."""
    to = torch.Tensor.to
    torch.Tensor.to = lambda tensor, *args, **options: to(
        tensor, *args, **options | ({"non_blocking": True} if in_backward() else {})
    )
    dist.init_process_group("simccl", store=dist.HashStore(), rank=0, world_size=1)
    model, mesh = new_model(512).to(device), dist.device_mesh.init_device_mesh("sim", (1,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh, offload_policy=CPUOffloadPolicy())
    with lone_manager({"model": model}, ftrt.ProcessGroupNCCL()) as manager:
        train(ftrt.replicate(manager, model), ftrt.Optimizer(manager, sgd(model)), device, 512)
    return matches_plain_training([p.to_local() for p in model.parameters()], 512)


def read_the_global_parameters(device):
    model = new_model()
    initial = copy.deepcopy(model.state_dict())
    model.to(device)
    with lone_manager({"model": model}) as manager:
        diloco = ftrt.DiLoCo(manager, [model], sgd(model), sgd(model), 2)
        return all(map(torch.equal, diloco._audited(), initial.values()))


@pytest.mark.parametrize(
    ("function", "waiter", "scene"),
    [
        ("follow", "stream", gradients_on_two_streams),
        ("lead", "stream", gradients_on_two_streams),
        ("Reducer._fill_in_order", "host", offload_as_in_torch_2_11),
        ("Fragment.save_global", "host", read_the_global_parameters),
    ],
)
def test_training_is_right_with_a_wait_and_not_without(function, waiter, scene, processes):
    assert processes.start(rehearsal.scene, scene).result() == ([], True)
    races, is_right = processes.start(rehearsal.scene, scene, (function, waiter)).result()
    assert races or not is_right


def evaluate_on_the_device(device):
    def score(batch):
        return {"sum": batch.to(device, non_blocking=True).sum(), "samples": len(batch)}

    with lone_manager({"model": new_model().to(device)}) as manager, torch.Stream(device):
        return ftrt.evaluate(manager, torch.arange(10.0), 4, score)


def test_an_evaluation_adds_up_values_on_the_device(processes):
    found = processes.start(rehearsal.scene, evaluate_on_the_device).result()
    assert found == ([], {"sum": 45, "samples": 10})


def used_bytes():
    free, total = torch.sim.mem_get_info()
    return total - free


def group_for_a_model_on_meta(device):
    """Only NCCL takes memory on the device."""
    with lone_manager({"model": new_model().to("meta")}) as manager:
        manager.start_quorum()
        manager.allreduce(torch.ones(2, device=device)).wait()
        return manager.should_commit(), used_bytes() >= nccl.BUFFER_BYTES


def test_a_model_on_meta_gets_the_accelerators_group(processes):
    found = processes.start(rehearsal.scene, group_for_a_model_on_meta).result()
    assert found == ([], (True, True))


def drop_sharded_steps(device):
    """Large jobs turn the garbage collector off."""
    dist.init_process_group("simccl", store=dist.HashStore(), rank=0, world_size=1)
    model, group = new_model(256).to(device), ftrt.ProcessGroupNCCL()
    fully_shard(model, mesh=dist.device_mesh.init_device_mesh("sim", (1,)))
    gradient_bytes = sum(parameter.to_local().nbytes for parameter in model.parameters())
    gc.disable()
    with lone_manager({"model": model}, group) as manager:
        ftrt.replicate(manager, model)
        optimizer = ftrt.Optimizer(manager, sgd(model))
        for step, fails in enumerate([False, False, True, False, True, False, False]):
            optimizer.zero_grad()
            manager.wait_quorum()
            if fails:
                group.abort()
            model(torch.ones(2, 256, device=device)).mean().backward()
            assert optimizer.step() != fails
            if step == 1:
                before = used_bytes()
        wait_until(lambda: used_bytes() - before < gradient_bytes, 10)


def test_a_dropped_step_leaves_no_gradients_on_the_device(processes):
    assert processes.start(rehearsal.scene, drop_sharded_steps).result() == ([], None)


def waits_in_the_last(steps):
    """The files in which the host waited during the last step that `steps` yields after."""
    for _ in steps:
        waits, findings.host_waits[:] = list(findings.host_waits), []
    return [site.partition(":")[0] for site in waits]


def with_a_loader(device, set_to_none=True):
    model = new_model().to(device)
    with lone_manager({"model": model}) as manager:
        wrapped = ftrt.DistributedDataParallel(manager, model)
        optimizer = ftrt.Optimizer(manager, sgd(model))
        for share in ftrt.ElasticLoader(manager, torch.ones(4 * STEPS, 8), 2, 2):
            optimizer.zero_grad(set_to_none)
            for batch in share:
                loss = wrapped(batch := batch.to(device, non_blocking=True)).square().mean()
                share.weigh(batch.sum())
                share.record(loss=loss)
                loss.backward()
            yield optimizer.step()


def with_a_loader_and_kept_gradients(device):
    return with_a_loader(device, set_to_none=False)


def with_a_scaler(device):
    model, scaler = new_model().to(device), torch.amp.GradScaler(device.type, init_scale=2.0)
    with lone_manager({"model": model, "scaler": scaler}) as manager:
        wrapped = ftrt.DistributedDataParallel(manager, model)
        optimizer = ftrt.Optimizer(manager, sgd(model))
        for _ in range(STEPS):
            optimizer.zero_grad()
            scaler.scale(wrapped(torch.ones(2, 8, device=device)).mean()).backward()
            scaler.step(optimizer)
            yield scaler.update()


def plain_steps(manager, model, used, device):
    wrapped = ftrt.DistributedDataParallel(manager, model)
    model.forward, optimizer = used, ftrt.Optimizer(manager, sgd(model))
    for _ in range(STEPS):
        optimizer.zero_grad()
        wrapped(torch.ones(2, 8, device=device)).mean().backward()
        yield optimizer.step()


def with_an_unused_layer(device):
    model = new_model().to(device)
    with lone_manager({"model": model}) as manager:
        yield from plain_steps(manager, model, model[0].forward, device)


def with_an_audit_of_two_devices(device):
    model = new_model().to(device)
    model[0].cpu().requires_grad_(False)
    with lone_manager({"model": model}, ftrt.ProcessGroupNCCL(), audit_every=1) as manager:
        yield from plain_steps(manager, model, model[1:].forward, device)


def with_a_checkpoint(device):
    model = new_model().to(device)
    with lone_manager({"model": model}) as manager:
        ftrt.Checkpointer(manager, "checkpoints", STEPS - 1)
        yield from plain_steps(manager, model, model.forward, device)


def count_waits(loop, folder):
    with contextlib.chdir(folder):
        return rehearsal.scene(lambda device: waits_in_the_last(loop(device)))


@pytest.mark.parametrize(
    ("loop", "expected"),
    [
        (with_a_loader, ["core/batch.py"]),  # to learn whether the gradients are finite
        (with_a_loader_and_kept_gradients, ["data/share.py", "core/batch.py"]),
        (with_a_scaler, ["accelerator/test_steps.py"]),  # GradScaler.step's own
        (with_an_unused_layer, ["gradients/reducer.py"]),
        (with_an_audit_of_two_devices, ["core/audit.py"]),
        (with_a_checkpoint, ["ckpt/codec.py", "ckpt/snapshot.py"]),
    ],
)
def test_the_host_never_waits_once_for_each_tensor(loop, expected, processes, tmp_path):
    """Alone, a replica has nobody to confirm with, so it does not wait at the vote."""
    assert processes.start(count_waits, loop, tmp_path).result() == ([], expected)
