import pytest
import torch
import torch.distributed as dist

from ftrt import comm
from ftrt.comm.fake import FakeProcessGroupWrapper
from ftrt.comm.native import adapt
from ftrt.errors import ConfigError
from tests.comm.groups import HAS_NATIVE, Ranks, plain_group


def wrapped(wrapper):
    ranks = Ranks(count=2)
    ranks.groups = [wrapper(pg) for pg in ranks.groups]
    return ranks.configure()


def test_swallowed_errors_are_kept_until_the_next_configure():
    with wrapped(comm.ErrorSwallowingProcessGroupWrapper) as ranks:
        first, second = ranks.groups
        ranks.check_sum()
        work = first.allreduce([tensor := torch.ones(1)])
        second.abort()
        assert work.get_future().wait()[0] is tensor
        assert first.error() is first.errored() is not None
        assert first.barrier().wait()
        old = second.barrier()
        ranks.configure().check_sum()
        assert old.wait() and second.error() is None
        first.report_error(error := ValueError("mine"))
        assert first.barrier().wait() and first.error() is error


def test_a_faked_error_hits_one_allreduce_of_one_rank():
    with wrapped(FakeProcessGroupWrapper) as ranks:
        ranks.groups[0].report_future_error(ValueError("injected"))
        first, second = [pg.allreduce([torch.ones(1)]) for pg in ranks.groups]
        with pytest.raises(ValueError, match="injected"):
            first.get_future().wait()
        assert second.result()[0].item() == 2
        ranks.check_sum()


@pytest.mark.parametrize("wrapper", [comm.ProcessGroupWrapper, comm.ProcessGroupGloo])
def test_a_plain_group_can_be_wrapped(wrapper):
    pg = wrapper(pg=plain_group(dist.HashStore(), 0, 1))
    assert pg.all_gather_single(torch.empty(2), torch.ones(2)).result()[0].tolist() == [1, 1]
    assert pg.size() == 1 and pg.errored() is None


def test_an_empty_wrapper_says_so():
    with pytest.raises(RuntimeError, match="pg="):
        comm.ProcessGroupWrapper().barrier()


@pytest.mark.parametrize(
    "call",
    [
        lambda pg, out, given: pg.allgather([[out]], [given]),
        lambda pg, out, given: pg.allgather_into_tensor_coalesced([out], [given]),
        lambda pg, out, given: pg.reduce_scatter([out], [[given]]),
        lambda pg, out, given: pg.reduce_scatter_tensor_coalesced([out], [given]),
        lambda pg, out, given: pg.gather([[out]], [given]),
        lambda pg, out, given: pg.scatter([out], [[given]]),
        lambda pg, out, given: pg.alltoall([out], [given]),
        lambda pg, out, given: pg.alltoall_base(out, given, [], []),
        lambda pg, out, given: pg.allreduce([out]),
        lambda pg, out, given: pg.broadcast([out]),
        lambda pg, out, given: pg.barrier(),
    ],
)
def test_the_dummy_equals_a_group_of_one(call):
    outputs = []
    for pg in (comm.ProcessGroupDummy(0, 1), comm.ProcessGroupGloo()):
        pg.configure("127.0.0.1:1/alone", "r", 0, 1)
        call(pg, out := torch.zeros(2, 2), torch.arange(4.0).view(2, 2)).wait()
        outputs.append(out.tolist())
        pg.shutdown()
    assert outputs[0] == outputs[1]


def test_a_name_can_be_registered_once_at_a_time():
    first, second = comm.ProcessGroupDummy(0, 1), comm.ProcessGroupDummy(0, 1)
    assert first.register("taken").group_name == "taken"
    with pytest.raises(ConfigError, match="'taken' is already registered"):
        second.register("taken")
    first.unregister()
    second.register("taken").unregister()


def test_adapt_keeps_ours_and_explains_what_it_cannot_use():
    assert adapt(pg := comm.ProcessGroupGloo()) is pg
    for other in ["gloo"] if HAS_NATIVE else ["gloo", plain_group(dist.HashStore(), 0, 1)]:
        with pytest.raises(ConfigError, match="enable_reconfigure"):
            adapt(other)


@pytest.mark.parametrize("name", ["NCCL", "BabyNCCL", "XCCL", "BabyXCCL"])
def test_a_device_group_without_its_hardware_is_a_clear_error(name):
    if (torch.cuda if "NCCL" in name else torch.xpu).is_available():
        pytest.skip("the hardware is present")
    with pytest.raises(ConfigError, match=f"ProcessGroup{name} needs .*ProcessGroupGloo"):
        getattr(comm, f"ProcessGroup{name}")()


def _ranks_beside_a_default_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with Ranks(count=2) as ranks:
        ranks.configure().groups[1].register("replicas")

        def ask(pg, rank):
            dist.broadcast(tensor := torch.tensor(rank + 5), src=0, group=pg)
            return dist.get_rank(pg), tensor.item()

        answers = ranks.run(ask)
    dist.destroy_process_group()
    ranks.groups[1].unregister()
    return answers


def test_ranks_are_the_groups_own_even_beside_a_default_group(processes):
    child = processes.start(_ranks_beside_a_default_group, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert child.result() == [(0, 5), (1, 5)]
