"""FP8 collectives between threads with real Gloo groups, against sums in float64."""

import contextlib
import itertools
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed import ReduceOp

from ftrt.comm import (
    ErrorSwallowingProcessGroupWrapper,
    ProcessGroupBabyGloo,
    ProcessGroupDummy,
    ProcessGroupGloo,
    allocate_reduce_scatter_output,
    allreduce_quantized,
    get_padded_sizes,
    reduce_scatter_quantized,
)
from ftrt.comm.store import serve_store
from ftrt.kernels.format import DTYPES
from tests.kernels.bounds import reduction_error
from tests.support.waiting import in_threads, wait_until

LARGE = 3_200_001  # more chunks than the pipeline has buffers
SHAPES = [(), (0,), (3, 0), (1,), (257,), (5, 3), (2, 3, 4), (7, 11, 13), (9000,), (64, 256)]


class Cluster:
    def __init__(self):
        self._store, self._address = serve_store("127.0.0.1")
        self._prefixes = itertools.count()
        self._groups = []
        self._shared = {}

    def new_address(self):
        return f"{self._address}/{next(self._prefixes)}"

    def configure(self, groups):
        address = self.new_address()
        self._groups += groups
        in_threads(len(groups), lambda r: groups[r].configure(address, str(r), r, len(groups)))
        return groups

    def fresh(self, size):
        return self.configure([ProcessGroupGloo() for _ in range(size)])

    def shared(self, size):
        if size not in self._shared:
            self._shared[size] = self.fresh(size)
        return self._shared[size]

    def close(self):
        for group in self._groups:
            group.shutdown()


@pytest.fixture(scope="module")
def cluster():
    cluster = Cluster()
    yield cluster
    cluster.close()


def noise(shape, seed, dtype=torch.float32, scale=1.0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return (values * scale).to(dtype)


def strided(tensor, layout):
    if layout == "reversed":
        order = list(range(tensor.dim()))[::-1]
        return tensor.permute(order).contiguous().permute(order)
    return torch.stack([tensor, tensor], -1)[..., 1] if layout == "gaps" else tensor


@st.composite
def inputs(draw):
    """For each rank, a list of tensors. Ranks agree on shapes and dtypes but not on strides."""
    ranks = [[] for _ in range(draw(st.integers(1, 5)))]
    for _ in range(draw(st.integers(1, 3))):
        shape, dtype = draw(st.sampled_from(SHAPES)), draw(st.sampled_from(DTYPES))
        info = torch.finfo(dtype)
        scale = draw(st.sampled_from([1.0, 0.0, info.tiny, info.max / 40]))
        for tensors in ranks:
            layout = draw(st.sampled_from(["dense", "reversed", "gaps"]))
            tensors.append(strided(noise(shape, draw(st.integers(0, 999)), dtype, scale), layout))
    return ranks


def allreduce(groups, ranks, opts=ReduceOp.SUM, **options):
    """Every rank is started from this one thread, which only an asynchronous call allows."""
    pairs = zip(ranks, groups, strict=True)
    for work in [allreduce_quantized(tensors, opts, group, **options) for tensors, group in pairs]:
        work.wait()


def assert_reduced(result, addends, divisor=1):
    addends = [addend.double().flatten() for addend in addends]
    error = (result.double().flatten() - sum(addends) / divisor).abs()
    assert (error <= reduction_error(addends, divisor, result.dtype)).all()


def assert_same_bits(tensors):
    first, *others = (t.flatten().clone(memory_format=torch.contiguous_format) for t in tensors)
    assert all(torch.equal(first.view(torch.int16), other.view(torch.int16)) for other in others)


def check_allreduce(groups, ranks, op=ReduceOp.SUM):
    originals = [[tensor.clone() for tensor in tensors] for tensors in ranks]
    allreduce(groups, ranks, op)
    for index, results in enumerate(zip(*ranks, strict=True)):
        addends = [tensors[index] for tensors in originals]
        assert_reduced(results[0], addends, len(ranks) if op == ReduceOp.AVG else 1)
        if results[0].numel():
            assert_same_bits(results)


def rows_of(tensor, rank, size):
    tensor = torch.atleast_1d(tensor)
    padding = tensor.new_zeros(-len(tensor) % size, *tensor.shape[1:])
    return torch.cat([tensor, padding]).tensor_split(size)[rank]


def check_reduce_scatter(groups, ranks, op=ReduceOp.SUM):
    size = len(groups)
    originals = [[tensor.clone() for tensor in tensors] for tensors in ranks]
    outputs = [allocate_reduce_scatter_output(tensors, size)[0].fill_(9) for tensors in ranks]
    calls = zip(outputs, ranks, groups, strict=True)
    for work in [reduce_scatter_quantized(out, tensors, op, g) for out, tensors, g in calls]:
        work.wait()
    torch.testing.assert_close(ranks, originals, rtol=0, atol=0)
    for rank, output in enumerate(outputs):
        rows = [[rows_of(t, rank, size) for t in same] for same in zip(*ranks, strict=True)]
        parts = output.split([addends[0].numel() for addends in rows])
        for part, addends in zip(parts, rows, strict=True):
            assert_reduced(part, addends, size if op == ReduceOp.AVG else 1)


@pytest.mark.parametrize("check", [check_allreduce, check_reduce_scatter])
@settings(max_examples=80)
@given(ranks=inputs(), op=st.sampled_from([ReduceOp.SUM, ReduceOp.AVG]))
def test_any_tensors_reduce_within_the_bound(cluster, check, ranks, op):
    check(cluster.shared(len(ranks)), ranks, op)


@pytest.mark.parametrize("check", [check_allreduce, check_reduce_scatter])
def test_many_chunks(cluster, check):
    values = noise((LARGE,), 0)
    ranks = [[noise((77,), rank), values.roll(rank)] for rank in range(3)]
    check(cluster.shared(3), ranks, ReduceOp.AVG)


@pytest.mark.parametrize("count", [131_072, 131_073], ids=["one round", "two rounds"])
def test_two_ranks_average_the_largest_numbers_and_spread_a_nan_over_its_block(cluster, count):
    largest = torch.finfo(torch.float32).max
    ranks = [[torch.full((count,), largest)] for _ in range(2)]
    ranks[1][0][300] = torch.inf
    allreduce(cluster.shared(2), ranks, ReduceOp.AVG)
    expected = torch.full((count,), largest)
    expected[256:512] = torch.nan
    torch.testing.assert_close(ranks, [[expected]] * 2, rtol=0, atol=0, equal_nan=True)


def test_one_rank_is_exact(cluster):
    tensor = noise((999,), 0)
    allreduce(cluster.shared(1), [[tensor]], ReduceOp.AVG)
    allreduce([ProcessGroupDummy(0, 1)], [[tensor]])
    assert torch.equal(tensor, noise((999,), 0))


@pytest.mark.parametrize(("op", "expected"), [(ReduceOp.AVG, 2.0), (ReduceOp.SUM, 4.0)])
def test_an_options_object_and_a_divisor(cluster, op, expected):
    ranks = [[torch.full((5000,), value)] for value in (1.0, 0.0, 3.0)]
    options = dist.AllreduceOptions()
    options.reduceOp = op
    allreduce(cluster.shared(3), ranks, options, divisor=2)
    assert all((tensor == expected).all() for (tensor,) in ranks)


def test_large_fp16_values_overflow_in_a_sum_but_not_in_an_average(cluster):
    for op, expected in [(ReduceOp.AVG, 65504), (ReduceOp.SUM, torch.inf)]:
        ranks = [[torch.full((7000,), 65504, dtype=torch.float16)] for _ in range(3)]
        allreduce(cluster.shared(3), ranks, op)
        assert (ranks[0][0] == expected).all()


@pytest.mark.parametrize("index", [0, 4095])  # in the rank's own share, and in the other's
def test_every_rank_sees_an_overflow_on_one(cluster, index):
    ranks = [[torch.ones(4096)] for _ in range(2)]
    ranks[0][0][index] = torch.inf
    allreduce(cluster.shared(2), ranks)
    for (tensor,) in ranks:
        assert tensor[index].isnan() and (tensor == 2).sum() == 4096 - 256


def test_parameters_and_inference_tensors(cluster):
    with torch.inference_mode():
        frozen = torch.ones(4, 3).t()
    parameter = torch.nn.Parameter(torch.ones(4, 3).t())
    allreduce(cluster.shared(2), [[frozen], [parameter]])
    assert (frozen == 2).all() and (parameter == 2).all()


def test_a_tensor_listed_twice_is_reduced_once(cluster):
    tensors = [torch.ones(LARGE) for _ in range(2)]
    allreduce(cluster.shared(2), [[tensor, tensor] for tensor in tensors])
    assert all((tensor == 2).all() for tensor in tensors)


def test_the_output_may_lie_in_an_input(cluster):
    tensors = [torch.ones(2 * LARGE) for _ in range(2)]
    outputs = [tensor[LARGE - 9 : -9] for tensor in tensors]
    calls = zip(outputs, tensors, cluster.shared(2), strict=True)
    for work in [reduce_scatter_quantized(out, [t], ReduceOp.SUM, g) for out, t, g in calls]:
        work.wait()
    assert all((output == 2).all() for output in outputs)


@pytest.mark.parametrize("size", [1, 2])
def test_no_tensors(cluster, size):
    allreduce(cluster.shared(size), [[]] * size)
    for group in cluster.shared(size):
        reduce_scatter_quantized(torch.ones(0), [], ReduceOp.SUM, group).wait()
        assert group.errored() is None


def test_padded_sizes():
    tensors = [torch.zeros(shape) for shape in [(5, 3), (7,), (), (4, 2, 2), (0,)]]
    expected = [(8, 3), (8, 1), (4, 1), (4, 2, 2), (0, 1)]
    assert get_padded_sizes(tensors, 4) == expected
    output, shapes = allocate_reduce_scatter_output(tensors, 4)
    assert (output.shape, shapes) == ((13,), expected)


def test_it_ends_without_being_waited_for(cluster):
    tensors = [torch.ones(LARGE) for _ in range(2)]
    pairs = zip(tensors, cluster.shared(2), strict=True)
    works = [allreduce_quantized([tensor], ReduceOp.SUM, group) for tensor, group in pairs]
    wait_until(lambda: all((tensor == 2).all() for tensor in tensors))
    assert works[1].get_future().wait()[0] is tensors[1]


def wrapped_gloo():
    return ErrorSwallowingProcessGroupWrapper(ProcessGroupGloo())


@pytest.mark.parametrize(
    "kinds", [[ProcessGroupGloo] * 3, [wrapped_gloo, ProcessGroupBabyGloo]], ids=["3", "mixed"]
)
def test_order_among_other_collectives(cluster, kinds):
    """The others make all of their calls before rank 0 makes any, and rank 0 waits for each."""
    groups = cluster.configure([kind() for kind in kinds])
    sizes = [5, LARGE, 3, 70, 3000, 9]
    ranks = [[torch.full((n,), index + 1.0) for index, n in enumerate(sizes)] for _ in groups]

    def start(rank, index):
        if index in (1, 3, 4):
            return allreduce_quantized([ranks[rank][index]], ReduceOp.SUM, groups[rank])
        return groups[rank].allreduce([ranks[rank][index]], ReduceOp.SUM)

    early = [start(rank, index) for rank in range(1, len(groups)) for index in range(len(sizes))]
    for index in range(len(sizes)):
        start(0, index).wait()
    for work in reversed(early):
        work.wait()
    for tensors in ranks:
        assert all((t == len(groups) * (index + 1)).all() for index, t in enumerate(tensors))


@pytest.mark.parametrize("ending", ["abort", "shutdown", "configure"])
@pytest.mark.parametrize("size", [2, 3])
def test_ending_the_group_fails_all_that_is_queued(cluster, ending, size):
    groups = cluster.fresh(size)
    tensors = [torch.ones(LARGE), torch.ones(3), torch.ones(3)]
    works = [
        allreduce_quantized([tensors[0]], ReduceOp.SUM, groups[0]),
        groups[0].allreduce([tensors[1]], ReduceOp.SUM),
        allreduce_quantized([tensors[2]], ReduceOp.SUM, groups[0]),
    ]
    if ending != "configure":
        getattr(groups[0], ending)()
    cluster.configure(groups)
    check_allreduce(groups, [[noise((5000,), rank)] for rank in range(size)])
    for work in works:
        with pytest.raises(RuntimeError):
            work.wait()
    assert all((tensor == 1).all() for tensor in tensors)


def test_nothing_is_written_after_an_abort_in_midstream(cluster):
    groups = cluster.fresh(2)
    tensors = [torch.ones(4 * LARGE) for _ in groups]
    pairs = zip(tensors, groups, strict=True)
    works = [allreduce_quantized([tensor], ReduceOp.SUM, group) for tensor, group in pairs]
    while tensors[0][0] == 1:
        time.sleep(0)
    groups[0].abort()
    written = (tensors[0][::2048] == 2).sum()
    groups[1].abort()
    wait_until(lambda: all(work.is_completed() for work in works))
    assert (tensors[0][::2048] == 2).sum() == written


def test_the_timeout_of_the_options_counts(cluster):
    options = dist.AllreduceOptions()
    options.timeout = timedelta(seconds=0.1)
    with pytest.raises(TimeoutError, match=r"0\.1 s"):
        allreduce_quantized([torch.ones(9)], options, cluster.fresh(2)[0]).wait()


def idle_rank(address):
    group = ProcessGroupGloo()
    group.configure(address, "1", 1, 2)
    signal.pause()


@pytest.mark.parametrize("swallowing", [False, True])
def test_a_killed_peer_is_an_error_and_no_garbage(cluster, processes, swallowing):
    address, tensor = cluster.new_address(), torch.ones(9000)
    peer = processes.start(idle_rank, address)
    group = wrapped_gloo() if swallowing else ProcessGroupGloo()
    group.configure(address, "0", 0, 2)
    work = allreduce_quantized([tensor], ReduceOp.SUM, group)
    peer.kill()
    with contextlib.nullcontext() if swallowing else pytest.raises(RuntimeError):
        work.wait()
    assert group.errored() and (tensor == 1).all()
    group.shutdown()


@pytest.mark.parametrize(
    ("tensors", "op", "message"),
    [
        ([torch.ones(3, dtype=torch.float64)], ReduceOp.SUM, "float64"),
        ([torch.ones(3), torch.ones(3, dtype=torch.int32)], ReduceOp.SUM, "int32"),
        ([torch.ones(3)], ReduceOp.MAX, "MAX"),
        ([torch.ones(3)], dist._make_nccl_premul_sum(2.0), "PREMUL_SUM"),
        ([torch.ones(3)], "sum", "'sum'"),
        ([torch.ones(3).to_sparse()], ReduceOp.SUM, "sparse"),
        ([torch.ones(3, device="meta")], ReduceOp.SUM, "meta"),
        ([[1.0]], ReduceOp.SUM, "list"),
    ],
)
def test_bad_arguments_raise_at_once_and_spare_the_group(cluster, tensors, op, message):
    group = cluster.shared(2)[0]
    with pytest.raises(ValueError, match=message):
        allreduce_quantized(tensors, op, group)
    with pytest.raises(ValueError, match=message):
        reduce_scatter_quantized(torch.ones(2), tensors, op, group)
    assert group.errored() is None


def test_an_output_that_cannot_hold_the_result_is_refused(cluster):
    group = cluster.shared(2)[0]
    with pytest.raises(ValueError, match="has 3 values, but a rank of 2 gets 2"):
        reduce_scatter_quantized(torch.ones(3), [torch.ones(3)], ReduceOp.SUM, group)
    with pytest.raises(ValueError, match="expanded"):
        allreduce_quantized([torch.ones(1).expand(4)], ReduceOp.SUM, group)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_rank_on_a_gpu_matches_one_on_a_cpu(cluster, own_stream):
    addends = [noise((LARGE,), rank) for rank in range(2)]
    on_cpu, source, on_gpu = addends[0].clone(), addends[1].cuda(), torch.zeros(LARGE).cuda()
    groups, stream = cluster.shared(2), torch.cuda.Stream() if own_stream else None
    torch.cuda._sleep(10**8)  # the input is not ready when the call is made
    on_gpu.copy_(source)
    work = allreduce_quantized([on_gpu], ReduceOp.AVG, groups[1], stream)
    allreduce_quantized([on_cpu], ReduceOp.AVG, groups[0]).wait()
    work.wait()
    assert_same_bits([on_cpu, on_gpu.cpu()])
    assert_reduced(on_cpu, addends, 2)
