"""Replicas of two ranks that stand still for a while, and those that wait for them."""

import ctypes
import logging
from logging.handlers import BufferingHandler

import torch
import torch.distributed as dist

import ftrt
from ftrt._torch import backends, world
from ftrt.coord.net.admin import fetch_status
from tests.support.jobs import seconds
from tests.support.processes import listen
from tests.support.waiting import wait_until
from tests.train.sharded_training import run_replicas, start_replica


def new_manager(replica, **options):
    """With the events that its telemetry gives."""
    logging.getLogger("ftrt_errors").addHandler(handler := BufferingHandler(1000))
    state = {"model": torch.nn.Linear(1, 1)}
    return ftrt.Manager(state=state, replica_id=f"r{replica}", **options), handler.buffer


def remarks(address, kind):
    return [event.text for event in fetch_status(address, 10).events if event.kind == kind]


def holds_the_gil(replica):
    manager, events = new_manager(replica)
    with manager:
        verdicts = []
        for step in range(5):
            manager.start_quorum()
            if step == 1 + 2 * dist.get_rank():
                ctypes.PyDLL(None).sleep(2)
            manager.allreduce(torch.ones(1))
            verdicts.append(manager.should_commit())
        wait_until(lambda: events)
    return verdicts, {record.event for record in events}


def test_a_rank_that_holds_the_gil_costs_no_step(processes, new_lighthouse):
    address = new_lighthouse(heartbeat_timeout_ms=1000)
    assert run_replicas(processes, address, 1, holds_the_gil) == [([True] * 5, {"stall"})] * 2
    assert {text.partition(" ran no Python")[0] for text in remarks(address, "stall")} == {
        "r0: rank 0",
        "r0: rank 1",
    }


def stalls_in_one_rank(replica):
    manager, events = new_manager(replica, timeout=seconds(2))
    with manager:
        while (step := manager.current_step()) < 4:
            if step == 2:
                backends.set_timeout(world.own_backends()[0], seconds(0.5))
            manager.start_quorum()
            if (replica, dist.get_rank(), step) == (1, 1, 3):
                listen()
            manager.allreduce(torch.ones(1)).wait()
            dist.barrier()  # rank 0 gets here at once, and rank 1 after the Manager's timeout
            manager.should_commit()
    return [record.event for record in events].count("timeout")


def test_a_short_timeout_inside_a_replica_does_not_let_a_stalled_one_end_it(
    processes, new_lighthouse, monkeypatch
):
    monkeypatch.setenv("FTRT_REPLICAS", "2")
    address = new_lighthouse(join_timeout_ms=2000)
    healthy, _ = (start_replica(processes, address, n, stalls_in_one_rank) for n in range(2))
    assert [rank.result() for rank in healthy] == [1, 0]
    wanted = "r0: the timeout of its own process group, 0.5 s, is shorter than the Manager's, 2 s"
    assert any(text.startswith(wanted) for text in remarks(address, "timeout"))
