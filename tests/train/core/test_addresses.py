"""Ranks and replicas find each other through reused stores, and names that mean loopback."""

import contextlib
import ctypes
import logging
import os
import signal
import subprocess

import pytest
import torch

import ftrt
from ftrt.coord import LighthouseServer
from tests.support import jobs
from tests.support.jobs import seconds
from tests.support.network import Network, Unavailable, enter
from tests.support.processes import listen, tell


def rank_of_two(steps, managers=1):
    for _ in range(managers):
        tell("starting")
        with ftrt.Manager(state={"model": torch.nn.Linear(1, 1)}) as manager:
            tell("connected")
            if not steps:
                signal.pause()
            for _ in range(steps):
                manager.start_quorum()
                assert manager.should_commit()
    return manager.current_step()


@pytest.mark.parametrize("got_that_far", [[0, 1], [0], [1]])
def test_ranks_meet_again_whatever_their_last_life_left_in_the_store(processes, got_that_far):
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with contextlib.ExitStack() as stack:
        lighthouse = LighthouseServer("127.0.0.1:0", 1)
        stack.callback(lighthouse.shutdown)

        def start(rank, restarts, *args):
            env = {"RANK": rank, "WORLD_SIZE": 2, "TORCHELASTIC_RESTART_COUNT": restarts}
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port}
            env |= {"FTRT_LIGHTHOUSE": lighthouse.address(), "FTRT_CONNECT_TIMEOUT_SEC": 20}
            child = processes.start(rank_of_two, *args, env=env)
            child.hear()
            return child

        earlier = [start(rank, 0, 0) for rank in got_that_far]
        for child in earlier if 0 in got_that_far else ():
            child.hear()
        for child in earlier:
            child.kill()
        ranks = [start(1, 1, 2, 2), start(0, 0, 2, 2)]
        assert [child.result() for child in ranks] == [2, 2]


@pytest.fixture
def machines(processes, tmp_path, monkeypatch):
    """Starts a function on one of two. The first is "head", a name that is loopback there."""
    monkeypatch.setenv("FTRT_SECRET", "addresses")
    try:
        network = Network(2)
    except Unavailable as error:
        pytest.skip(str(error))

    def start(index, function, *args, **options):
        hosts = tmp_path / f"hosts{index}"
        if not hosts.exists():
            hosts.write_text(f"{network.address(0) if index else '127.0.1.1'} head\n")
        return processes.start(on_machine, network.hosts[index], hosts, function, *args, **options)

    with network:
        yield start


def on_machine(namespace, hosts, function, *args, **options):
    enter(namespace)
    assert ctypes.CDLL(None).unshare(0x20000) == 0  # CLONE_NEWNS
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "--bind", hosts, "/etc/hosts"], check=True)
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    return function(*args, **options)


def lighthouse_that_tells_warnings():
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: tell(record.getMessage())
    logging.getLogger("ftrt").addHandler(handler)
    tell(LighthouseServer("0.0.0.0:29510", 2).address())
    listen()


@pytest.mark.parametrize("hostname", [None, "head"])
def test_a_replica_beside_the_lighthouse_offers_an_address_that_others_reach(
    machines, tmp_path, hostname
):
    assert machines(0, lighthouse_that_tells_warnings).hear() == f"tcp://{Network.address(0)}:29510"
    arguments = "head:29510", tmp_path / "stop"
    replicas = [
        machines(index, jobs.replica, index, *arguments, hostname=name, max_retries=0)
        for index, name in enumerate((hostname, None))
    ]
    jobs.Job.await_commit(replicas[1], [0, 1], times=2)


def test_a_replica_that_is_told_to_use_loopback_is_named(machines, tmp_path):
    lighthouse = machines(0, lighthouse_that_tells_warnings)
    lighthouse.hear()
    for index, address in enumerate(("127.0.0.1:29510", "head:29510")):
        machines(index, jobs.replica, index, address, tmp_path / "stop", timeout=seconds(1))
    assert "'r0' listens on loopback, which 'r1' cannot reach" in lighthouse.hear()


def test_ranks_on_two_machines_meet_at_such_a_name(machines):
    machines(0, jobs.lighthouse, "0.0.0.0:29510", 1).hear()
    env = {"MASTER_ADDR": "head", "MASTER_PORT": 29500, "FTRT_LIGHTHOUSE": "head:29510"}
    env |= {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1}
    ranks = [machines(rank, rank_of_two, 2, env=env | {"RANK": rank}) for rank in range(2)]
    assert [child.result() for child in ranks] == [2, 2]
