"""What PyTorch's argument checks let through, on which device, and when the host waits."""

import pytest
import torch
from torch.distributed import ReduceOp

import ftrt
from ftrt import comm
from ftrt.comm.default import default_group
from ftrt.coord import LighthouseServer
from tests.nccl_stub.controls import stub
from tests.nccl_stub.groups import configure, fresh_address, nccl, on_gpu
from tests.support.waiting import in_threads


def _every_collective(kind):
    pg = nccl() if kind == "nccl" else configure(ftrt.ProcessGroupBabyNCCL(in_thread=True))
    for device, dtype in [("cuda", torch.float32), ("cuda", torch.int16), ("cpu", torch.cfloat)]:
        a, b, strided = (torch.empty(n, dtype=dtype, device=device) for n in (4, 4, 8))
        for work in [
            pg.allreduce([a]),
            pg.allreduce([strided[::2]]),
            pg.allreduce([a[:0]]),
            pg.allreduce_coalesced([a, on_gpu(dtype=torch.int64)]),
            pg.reduce([a]),
            pg.broadcast([a]),
            pg.allgather([[a]], [b]),
            pg.all_gather_single(a, b),
            pg.gather([[a]], [b]),
            pg.scatter([a], [[b]]),
            pg.reduce_scatter([a], [[b]]),
            pg.reduce_scatter_single(a, b),
            pg.alltoall([a], [b]),
            pg.alltoall_base(a, b, [4], [4]),
            pg.alltoall_base(a, b, [], []),
            pg.send([a, b], 0),
            pg.recv([a, b], 0),
            pg.barrier(),
        ]:
            assert work.wait()
    for op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR):
        assert pg.allreduce([on_gpu(dtype=torch.int32)], op).wait()
    pg.shutdown()


@pytest.mark.parametrize("kind", ["nccl", "baby-thread"])
def test_nccl_takes_what_gloo_takes(run, kind, capfd):
    run(_every_collective, kind)
    assert "unbatched P2P" not in capfd.readouterr().err


def _contexts_after(what):
    torch.cuda.set_device(1)
    pg = nccl()
    tensor = torch.empty(1024, device="cuda:1")
    pg.allreduce([tensor]).get_future().wait()
    pg.allreduce([tensor[::2]]).wait()
    if what == "fp8":
        quantized = comm.allreduce_quantized([tensor], ReduceOp.AVG, pg, divisor=2)
        pg.allreduce([tensor]).get_future().wait()
        quantized.wait()
    stub.kernels_hang = 1
    pg.allreduce([tensor])
    pg.shutdown()
    return [index for index in range(2) if stub.contexts >> index & 1]


@pytest.mark.parametrize("what", ["plain", "fp8"])
def test_a_group_on_the_second_gpu_makes_no_context_on_the_first(run, what):
    assert run(_contexts_after, what) == [1]


def _device_of_a_managers_group():
    """The script never chooses a current device."""
    model = torch.nn.Module()
    model.weight = torch.nn.Parameter(torch.empty(4, device="cuda:1"))
    lighthouse = LighthouseServer("127.0.0.1:0", min_replicas=1)
    options = {"lighthouse_addr": lighthouse.address(), "hostname": "127.0.0.1"}
    with ftrt.Manager(state={"model": model}, **options) as manager:
        manager.start_quorum()
        manager.allreduce(torch.ones(2)).wait()  # a CPU tensor, which NCCL refuses
        assert manager.should_commit()
    lighthouse.shutdown()
    return stub.communicator_device


def test_a_managers_group_is_on_the_device_of_the_parameters(run):
    assert run(_device_of_a_managers_group) == 1


def _default_groups():
    devices = [None, *map(torch.device, ("meta", "cuda", "cpu"))]
    names = [type(default_group(device, 30)).__name__ for device in devices]
    return names, stub.contexts


def test_the_default_group_is_nccl_unless_the_tensors_are_on_the_host(run):
    assert run(_default_groups) == (["ProcessGroupNCCL"] * 3 + ["ProcessGroupGloo"], 0)


def _host_waits_in_a_step():
    address = fresh_address()
    groups = [ftrt.ProcessGroupNCCL(30) for _ in range(2)]
    in_threads(2, lambda rank: groups[rank].configure(address, "replica", rank, 2))
    before = stub.host_waits
    for _ in range(3):
        groups[0].allreduce([on_gpu()]).block_current_stream()
    ordering = stub.host_waits - before
    # The stand-in adds nothing for the peer, just as an aborted peer might not.
    with pytest.raises(RuntimeError, match="garbage"):
        groups[0]._confirm()
    return ordering, stub.host_waits - before


def test_a_step_makes_the_host_wait_once_to_confirm_it(run):
    assert run(_host_waits_in_a_step) == (0, 1)
