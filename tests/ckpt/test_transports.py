"""One suite over every transport."""

import itertools
import os
import signal
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from ftrt.ckpt import HTTPTransport, PGTransport, tree
from ftrt.ckpt.codec import UnsupportedState
from ftrt.ckpt.manifest import BadStream
from ftrt.comm import ProcessGroupGloo
from ftrt.comm.store import serve_store
from tests.ckpt.states import (
    LONG,
    MIB,
    SHORT,
    Custom,
    assert_same,
    awkward_tensors,
    every_dtype,
    large,
)
from tests.support.processes import listen, tell
from tests.support.waiting import in_threads, wait_until


def make(kind, address, rank, size, timeout=LONG, **options):
    if kind != "pg":
        return HTTPTransport(timeout, 3 if kind == "chunked" else 0, **options)
    pg = ProcessGroupGloo(LONG)
    transport = PGTransport(pg, timeout, torch.device("cpu"), **options)
    pg.configure(address, str(rank), rank, size)
    return transport


class Rig:
    def __init__(self, kind, store):
        self.kind, self.store = kind, store
        self.pool = ThreadPoolExecutor(8)
        self.made = []

    def address(self):
        return f"{self.store}/{uuid.uuid4()}"

    def connect(self, size=2, timeout=LONG, **options):
        """A donor and its joiners. Each option is a list, with a value for each."""
        address = self.address()

        def one(rank):
            own = {name: values[rank] for name, values in options.items()}
            return make(self.kind, address, rank, size, timeout, **own)

        self.made += in_threads(size, one)
        return self.made[-size:]

    def send(self, donor, state, step=1, joiners=(1,)):
        return self.pool.submit(donor.send_checkpoint, list(joiners), step, state, LONG)

    def recv(self, joiner, donor, step=1, timeout=LONG):
        return self.pool.submit(joiner.recv_checkpoint, 0, donor.metadata(), step, timeout)

    def move(self, state, into=None):
        donor, joiner = self.connect()
        joiner.prepare_receive(into, lambda _: None)
        sent, received = self.send(donor, state), self.recv(joiner, donor)
        sent.result()
        return received.result()


@pytest.fixture(params=["http", "chunked", "pg"])
def rig(request):
    _store, address = serve_store("127.0.0.1")
    rig = Rig(request.param, address)
    yield rig
    for transport in rig.made:
        transport.shutdown()
    rig.pool.shutdown()


class Gate:
    """A progress callback that holds the joiner after its first frame."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, size):
        if size:
            self.reached.set()
            assert self.opened.wait(60)


def test_awkward_tensors_arrive_bit_for_bit(rig):
    state = awkward_tensors(0) | every_dtype()
    got = rig.move(state)
    assert_same(got, state)
    assert got["tied"][0].is_set_to(got["tied"][1])


def test_the_joiners_own_tensors_are_filled(rig):
    state, own = awkward_tensors(0), awkward_tensors(1)
    missing = own.pop("bf16")
    got = rig.move(state, own)
    assert_same(got, state)
    assert got["bf16"] is not missing
    for name in ("large", "transposed", "sliced", "channels_last", "scalar", "parameter", "leaf"):
        assert got[name] is own[name], name
    assert got["tied"][0] is own["tied"][0] and got["tied"][1] is own["tied"][1]
    assert_same(own["expanded"], awkward_tensors(1)["expanded"])
    own["large"].untyped_storage().resize_(0)  # as FSDP does


def test_tensors_that_share_memory_on_one_side_only(rig):
    flat, tied = torch.zeros(8), torch.zeros(4)
    own = {"flat": flat, "view": flat[2:6], "a": tied, "b": tied}
    own |= {"c": torch.zeros(4), "d": torch.zeros(4)}
    state = {name: torch.randn_like(tensor) for name, tensor in own.items()}
    state["d"] = state["c"]
    assert_same(rig.move(state, own), state)


@pytest.mark.parametrize("other", [torch.zeros(3, 2), torch.zeros(2, 3, dtype=torch.int32)])
def test_one_mismatch_leaves_all_of_the_joiners_tensors_alone(rig, other):
    state = {"a": torch.ones(4), "layers": [{"w": torch.ones(2, 3)}]}
    own = {"a": torch.zeros(4), "layers": [{"w": other}]}
    got = rig.move(state, own)
    assert_same(got, state)
    assert not own["a"].any() and not other.any()
    here = "float32 [3, 2]" if other.is_floating_point() else "int32 [2, 3]"
    line = f"state['layers'][0]['w'] is float32 [2, 3] there, but {here} here"
    assert tree.mismatches(got, own) == [line]


def test_progress_starts_before_the_first_write_and_is_for_one_receive(rig):
    donor, joiner = rig.connect()
    own, seen = large(0, 20), []
    joiner.prepare_receive(own, lambda size: seen.append((size, size or bool(own["w"].any()))))
    for step in (1, 2):
        rig.send(donor, large(step, 20), step)
        assert_same(rig.recv(joiner, donor, step).result(), large(step, 20))
    expected = (16, 20) if rig.kind == "pg" else (4, 8, 12, 16, 20)
    assert seen == [(0, False)] + [(n * MIB, n * MIB) for n in expected]
    assert_same(own, large(1, 20))


def test_several_joiners_that_ask_first(rig):
    donor, *joiners = rig.connect(4)
    received = [rig.recv(joiner, donor) for joiner in joiners]
    state = awkward_tensors(0)
    rig.send(donor, state, joiners=(1, 2, 3)).result()
    for future in received:
        assert_same(future.result(), state)


def test_a_wrong_step_is_refused_and_other_joiners_go_on(rig):
    donor, wrong, right = rig.connect(3)
    sent = rig.send(donor, {"x": 1}, step=5, joiners=(1, 2))
    refused, received = rig.recv(wrong, donor, step=4), rig.recv(right, donor, step=5)
    with pytest.raises(ConnectionError, match=r"step 4.*the donor is at step 5"):
        refused.result()
    assert received.result() == {"x": 1}
    sent.result()


def test_a_donor_that_never_sends_is_a_timeout(rig):
    donor, joiner = rig.connect()
    with pytest.raises(TimeoutError, match="timed out"):
        rig.recv(joiner, donor, timeout=SHORT).result(20)


def test_a_transfer_may_outlast_the_timeout(rig):
    timeout = timedelta(seconds=1)
    donor, joiner = rig.connect(timeout=timeout)
    state = large(1, 64)
    joiner.prepare_receive(None, lambda _: time.sleep(0.24 if rig.kind == "pg" else 0.07))
    sent = rig.pool.submit(donor.send_checkpoint, [1], 1, state, timeout)
    assert_same(rig.recv(joiner, donor, timeout=timeout).result(), state)
    sent.result()


@pytest.mark.parametrize("rig", ["pg"], indirect=True)
def test_a_fast_transfer_that_turns_slow_is_not_a_timeout(rig):
    timeout, frames = timedelta(seconds=1), itertools.count()
    donor, joiner = rig.connect(timeout=timeout)
    state = [torch.full((MIB,), n, dtype=torch.uint8) for n in range(64)]
    joiner.prepare_receive(None, lambda _: time.sleep(0.2 if 24 <= next(frames) < 40 else 0))
    sent = rig.pool.submit(donor.send_checkpoint, [1], 1, state, timeout)
    assert_same(rig.recv(joiner, donor, timeout=timeout).result(), state)
    sent.result()


def test_abort_ends_a_waiting_receive(rig):
    donor, joiner = rig.connect()
    received = rig.recv(joiner, donor)
    wait_until(lambda: joiner.abort() or received.done(), 20)
    with pytest.raises(ConnectionAbortedError):
        received.result()


def test_abort_has_no_effect_on_later_transfers(rig):
    donor, joiner = rig.connect()
    for transport in (donor, joiner):
        transport.abort()
        transport.disallow_checkpoint()
    rig.send(donor, [1])
    assert rig.recv(joiner, donor).result() == [1]


def test_disallow_cuts_off_a_frozen_joiner(rig):
    donor, joiner = rig.connect()
    state, gate = large(1), Gate()
    joiner.prepare_receive(None, gate)
    rig.send(donor, state)
    received = rig.recv(joiner, donor)
    assert gate.reached.wait(60)
    rig.pool.submit(donor.disallow_checkpoint).result(20)
    state["w"].fill_(2)
    gate.opened.set()
    with pytest.raises(ConnectionError):
        received.result(20)


def test_unsupported_state_names_its_key_on_both_sides(rig):
    donor, joiner = rig.connect()
    received = rig.recv(joiner, donor)
    for future in (rig.send(donor, {"data": [Custom(1)]}), received):
        with pytest.raises(UnsupportedState, match=r"\['data'\]\[0\].*Custom.*allow_pickle=True"):
            future.result()


def test_pickle_needs_both_sides(rig):
    donor, willing, unwilling = rig.connect(3, allow_pickle=[True, True, False])
    rig.send(donor, {"x": Custom(7)}, joiners=(1, 2))
    received, refused = rig.recv(willing, donor), rig.recv(unwilling, donor)
    assert received.result()["x"].value == 7
    with pytest.raises(BadStream, match=r"\['x'\] is a pickle.*allow_pickle=True"):
        refused.result()


def test_pg_transport_fills_state_dict_unless_told_to_stage():
    _store, address = serve_store("127.0.0.1")
    rig, own = Rig("pg", address), large(0, 1)
    donor, joiner = rig.connect(state_dict=[None, lambda: own])
    joiner.prepare_receive(None, lambda _: None)
    for in_place in (False, True):
        rig.send(donor, large(1, 1))
        assert_same(got := rig.recv(joiner, donor).result(), large(1, 1))
        assert (got["w"] is own["w"]) == in_place == bool(own["w"].any())
    rig.pool.shutdown()


def donate(kind, address):
    donor = make(kind, address, 0, 2)
    tell(donor.metadata())
    threading.Thread(target=donor.send_checkpoint, args=([1], 1, large(1), LONG)).start()
    listen()
    if os.fork() == 0:  # like a DataLoader's worker
        tell("forked")
    time.sleep(120)


@pytest.mark.parametrize("fault", ["killed", "frozen", "killed with a worker"])
def test_a_donor_that_fails_halfway(rig, processes, fault):
    address, gate, own = rig.address(), Gate(), large(0)
    donor = processes.start(donate, rig.kind, address)
    joiner = make(rig.kind, address, 1, 2)
    joiner.prepare_receive(own, gate)
    received = rig.pool.submit(joiner.recv_checkpoint, 0, donor.hear(), 1, LONG)
    assert gate.reached.wait(60)
    if fault == "killed with a worker":
        donor.say()
        donor.hear()
    donor.signal(signal.SIGSTOP if fault == "frozen" else signal.SIGKILL)
    gate.opened.set()
    if fault == "frozen" or (fault != "killed" and rig.kind == "pg"):
        joiner.abort()
    with pytest.raises(ConnectionError):
        received.result(20)
    own["w"].fill_(5)
    if fault == "frozen":
        donor.signal(signal.SIGCONT)
        time.sleep(0.1)  # room for a late write
    assert (own["w"] == 5).all()


def sharded_state(meshes, seed):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    torch.manual_seed(seed)
    line, grid = meshes
    strided = [_StridedShard(0, split_factor=1), Shard(0)]
    return {
        "uneven": distribute_tensor(torch.randn(5, 3), line, [Shard(0)]),
        "empty_shard": distribute_tensor(torch.randn(1, 3), line, [Shard(0)]),
        "submesh": distribute_tensor(torch.randn(4, 3), grid["dp"], [Shard(1)]),
        "parameter": torch.nn.Parameter(distribute_tensor(torch.randn(2), line, [Replicate()])),
        "partial": DTensor.from_local(torch.randn(2), line, [Partial()]),
        "strided": DTensor.from_local(torch.randn(2, 2), grid, strided),
    }


def sharded_rank(rank, address):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    host, port = address.split(":")
    dist.init_process_group("gloo", store=dist.TCPStore(host, int(port)), rank=rank, world_size=2)
    line = init_device_mesh("cpu", (2,))
    meshes = line, init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "tp"))
    state = sharded_state(meshes, 0)
    for kind in ("http", "pg"):
        rig, own = Rig(kind, address), sharded_state(meshes, 1)
        staged, filled = rig.move(state), rig.move(state, own)
        for got in (staged, filled):
            assert_same(got, state)
            for name in ("uneven", "submesh"):
                assert torch.equal(got[name].full_tensor(), state[name].full_tensor())
        assert filled["uneven"] is own["uneven"] and filled["parameter"] is own["parameter"]
        rows, columns = (
            {"w": distribute_tensor(torch.full((4, 4), float(dim)), line, [Shard(dim)])}
            for dim in (0, 1)
        )
        lines = tree.mismatches(rig.move(rows, columns), columns)
        rig.pool.shutdown()
    dist.barrier()
    return lines


def test_dtensors_move_rank_to_rank(processes):
    _store, address = serve_store("127.0.0.1")
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    for child in [processes.start(sharded_rank, rank, address, env=env) for rank in range(2)]:
        assert child.result() == [
            "state['w'] is float32 [2, 4] of a DTensor [4, 4] placed [Shard(0)] on a mesh of shape"
            " [2] there, but float32 [4, 2] of a DTensor [4, 4] placed [Shard(1)] on a mesh of"
            " shape [2] here"
        ]


def test_many_small_tensors_of_mixed_dtypes(rig):
    dtypes = (torch.uint8, torch.float64, torch.bfloat16)
    state = [torch.full((15_001 + i,), i % 100, dtype=dtypes[i % 3]) for i in range(400)]
    assert_same(rig.move(state), state)


def test_a_timeout_is_a_runtime_error_too(rig):
    donor, joiner = rig.connect()
    with pytest.raises(TimeoutError, match="timed out") as raised:
        rig.recv(joiner, donor, timeout=timedelta(milliseconds=10)).result()
    assert isinstance(raised.value, RuntimeError)


@pytest.mark.parametrize("rig", ["pg"], indirect=True)
def test_a_group_uses_the_transports_timeout_and_its_later_errors_keep_the_cause(rig):
    donor, joiner = rig.connect()
    sent = rig.pool.submit(donor.send_checkpoint, [1], 1, {"a": 1})
    assert joiner.recv_checkpoint(0, donor.metadata(), 1) == {"a": 1}
    sent.result()
    donor, joiner = rig.connect(timeout=timedelta(milliseconds=10))
    with pytest.raises(TimeoutError):
        joiner.recv_checkpoint(0, donor.metadata(), 1)
    with pytest.raises(
        ConnectionError, match=r"aborted.*timed out, as another joiner or the donor was silent"
    ):
        joiner.send_checkpoint([0], 2, {})


@pytest.mark.parametrize("rig", ["http"], indirect=True)
def test_the_last_state_can_be_allowed_again(rig):
    donor, joiner = rig.connect()
    with pytest.raises(RuntimeError, match="send_checkpoint"):
        donor.allow_checkpoint(1)
    rig.send(donor, state := {"w": torch.zeros(3)}).result()
    donor.disallow_checkpoint()
    state["w"] += 1
    received = rig.recv(joiner, donor, step=2)
    donor.allow_checkpoint(2)
    assert_same(received.result(), {"w": torch.ones(3)})


def test_many_frames_of_which_each_side_must_copy_others(rig):
    def state(seed, strided_every):
        generator = torch.Generator().manual_seed(seed)
        tensors = [torch.randn(400, 400, generator=generator) for _ in range(60)]
        return [t if n % strided_every else t.t() for n, t in enumerate(tensors)]

    own = state(1, 11)
    rig.move(state(0, 7), own)
    assert all(map(torch.equal, own, state(0, 7)))
