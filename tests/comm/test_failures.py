"""Conformance: reconfiguration, aborts, dead peers and timeouts, on every group."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch

from tests.comm.groups import KINDS, Ranks, device_of, make
from tests.support.processes import listen, tell
from tests.support.waiting import wait_until


@pytest.fixture(params=KINDS)
def ranks(request):
    with Ranks(request.param) as ranks:
        yield ranks


def ones(ranks, rank, count=4):
    return torch.ones(count, device=device_of(ranks.kind, rank))


def test_reconfiguring_to_other_sizes(ranks):
    for size in (3, 2, 1, 3):
        ranks.configure(size).check_sum()
        assert [pg.size() for pg in ranks.groups[:size]] == [size] * size
        assert not any(pg.errored() for pg in ranks.groups[:size])


def test_an_aborted_collective_never_writes_and_the_next_group_works(ranks):
    first, second, _ = ranks.configure(2).groups
    work = first.allreduce([tensor := ones(ranks, 0)])
    threading.Timer(0.01, first.abort).start()
    with pytest.raises(RuntimeError, match="aborted"):
        work.wait()
    tensor.fill_(7)
    assert "aborted" in str(first.errored())
    first.abort()
    with pytest.raises(RuntimeError, match="aborted"):
        first.barrier().wait()
    late = second.allreduce([ones(ranks, 1)])
    if ranks.kind in ("device-logic", "xccl"):
        late.wait()  # the abandoned operation does run, on its copy
    else:
        second.set_timeout(timedelta(seconds=30))
        with pytest.raises((RuntimeError, TimeoutError)):
            late.wait()
    ranks.configure().check_sum()
    assert tensor.tolist() == [7] * 4


def test_reconfiguring_fails_what_is_in_flight_and_keeps_what_has_ended(ranks):
    ranks.configure(2)
    ended = [pg.allreduce([ones(ranks, rank)]) for rank, pg in enumerate(ranks.groups[:2])]
    wait_until(lambda: all(work.is_completed() for work in ended))
    stuck = ranks.groups[0].allreduce([ones(ranks, 0)])
    ranks.configure(2)
    with pytest.raises(RuntimeError, match="reconfigured"):
        stuck.wait()
    assert ended[0].result()[0].tolist() == [2] * 4
    ranks.check_sum()


def test_a_timeout_fails_the_group_even_if_nobody_waits(ranks):
    pg = ranks.configure(2).groups[0]
    pg.set_timeout(timedelta(seconds=0.1))
    work = pg.allreduce([ones(ranks, 0)])
    assert isinstance(wait_until(pg.errored), TimeoutError)
    with pytest.raises(TimeoutError, match="allreduce"):
        work.wait()


def test_a_rendezvous_times_out_or_is_cancelled_and_leaves_no_mark(ranks, capfd):
    pg = ranks.configure(1).groups[0]
    pg.set_timeout(timedelta(seconds=0.1))
    with pytest.raises(TimeoutError, match="all 2 ranks"):
        pg.configure(ranks.fresh_address(), "r0", 0, 2)
    pg.set_timeout(timedelta(seconds=600))
    keys = ranks.store.num_keys()
    with ThreadPoolExecutor() as pool:
        configuring = pool.submit(pg.configure, ranks.fresh_address(), "r0", 0, 2)
        wait_until(lambda: ranks.store.num_keys() > keys)
        pg.abort()
        with pytest.raises(RuntimeError, match="aborted"):
            configuring.result(30)
    ranks.configure().check_sum()
    assert capfd.readouterr().err == ""


def _peer(kind, store_address, address):
    # The subprocess groups speak as the plain ones do, which start faster.
    kind = {"baby-thread": "gloo"}.get(kind, kind.removeprefix("baby-"))
    pg = make(kind, 2, store_address)
    pg.configure(address, "r2", 2, 3)
    pg.barrier().wait()
    tell("joined")
    listen()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_a_lost_peer_fails_every_survivor(ranks, processes, how):
    address = ranks.fresh_address()
    peer = processes.start(_peer, ranks.kind, ranks.address, address)
    ranks.size = 2
    ranks.run(lambda pg, rank: (pg.configure(address, f"r{rank}", rank, 3), pg.barrier().wait()))
    peer.hear()
    peer.signal(how)
    must_time_out = how == signal.SIGSTOP or ranks.kind.endswith(("ccl", "logic"))

    def survive(pg, rank):
        pg.set_timeout(timedelta(seconds=0.1 if must_time_out else 600))
        start = time.monotonic()
        with pytest.raises((RuntimeError, TimeoutError)):
            pg.allreduce([torch.ones(4)]).wait()
        assert time.monotonic() - start < 30 and pg.errored()
        pg.set_timeout(timedelta(seconds=60))

    ranks.run(survive)
    ranks.configure(2).check_sum()
