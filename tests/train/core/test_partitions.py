"""Jobs whose hosts are cut off from each other."""

import pytest

from ftrt.coord.net.admin import fetch_status
from tests.support import jobs
from tests.support.jobs import seconds
from tests.support.network import Network, Unavailable, on_host
from tests.support.waiting import wait_until

LIGHTHOUSE = 3


class Hosts:
    """Stands in for `processes`: hosts 0 to 2 are for replicas, and one is for the lighthouse."""

    def __init__(self, processes, network):
        self._processes, self._hosts = processes, network.hosts

    def start(self, function, *args, **options):
        host = self._hosts[LIGHTHOUSE if function is jobs.lighthouse else args[0]]
        return self._processes.start(on_host, host, function, *args, **options)


@pytest.fixture
def network():
    try:
        made = Network(4)
    except Unavailable as error:
        pytest.skip(str(error))
    with made:
        yield made


@pytest.fixture
def job(network, processes, tmp_path, monkeypatch):
    monkeypatch.setenv("FTRT_SECRET", "partitions")
    hosts, bind = Hosts(processes, network), f"{network.address(LIGHTHOUSE)}:29510"
    return jobs.Job(hosts, tmp_path, bind, min_replicas=2, heartbeat_timeout_ms=1500)


@pytest.mark.parametrize("cut_from", [[1, 2, LIGHTHOUSE], [LIGHTHOUSE]])
def test_a_cut_off_replica_commits_nothing_and_heals(network, job, cut_from):
    children = job.start_all(3, max_retries=0)
    network.set_links([0], cut_from, up=False)
    job.await_commit(children[1], [1, 2], times=10)
    network.set_links([0], cut_from, up=True)
    job.await_commit(children[0], range(3))
    job.finish(children)
    assert set(children[0].told) <= {(0, 1, 2), None}


def test_a_quorum_that_is_cut_off_from_the_lighthouse_trains_on(network, job):
    children = job.start_all(3, max_retries=0)
    network.set_links(range(3), [LIGHTHOUSE], up=False)
    job.await_commit(children[0], range(3), times=30)
    network.set_links(range(3), [LIGHTHOUSE], up=True)
    children[2].kill()
    job.await_commit(children[0], [0, 1])
    job.finish(children[:2])


def test_the_first_replica_is_left_out_while_it_reaches_only_the_lighthouse(
    network, job, processes
):
    children = job.start_all(3, timeout=seconds(0.7), max_retries=3)
    network.set_links([0], [1, 2], up=False)
    job.await_commit(children[1], [1, 2], times=3)
    since = len(children[1].told)
    job.await_commit(children[1], [1, 2], times=60)
    assert None not in children[1].told[since:]
    status = processes.start(on_host, network.hosts[LIGHTHOUSE], fetch_status, job.address, 10)
    (event,) = (event for event in status.result().events if event.kind == "partition")
    assert event.text == "r0 on 10.78.0.1 is cut off from r1, r2, so it is left out"
    network.set_links([0], [1, 2], up=True)
    since = len(children[0].told)
    wait_until(lambda: (0, 1, 2) in children[0].told[since:])
    job.finish(children)
