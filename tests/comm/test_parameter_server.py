import http.client
import logging
import threading
from urllib.parse import urlsplit

import pytest
import torch

from ftrt.comm import ParameterServer, ProcessGroupGloo
from ftrt.errors import ConfigError, Refused
from tests.support.processes import listen, tell
from tests.support.waiting import in_threads, wait_until


class Accumulator(ParameterServer):
    """Answers each number with the sum of its session's numbers."""

    @classmethod
    def new_process_group(cls):
        return ProcessGroupGloo(600)

    def forward(self, session_id, pg):
        total = torch.zeros(1)
        while True:
            total += pg.recv([torch.empty(1)], 1, 0).result()[0]
            assert total >= 0, "a negative total"
            pg.send([total], 1, 0).wait()


def add(pg, number):
    pg.send([torch.tensor([float(number)])], 0, 0).wait()
    return pg.recv([torch.empty(1)], 0, 0).result()[0].item()


def sessions():
    return sum(thread.name == "ftrt-session" for thread in threading.enumerate())


@pytest.fixture
def server():
    server = Accumulator(port=0)
    yield server
    server.shutdown()
    wait_until(lambda: sessions() == 0)


def test_sessions_are_separate(server):
    def client(index):
        pg = Accumulator.new_session(server.address())
        return pg.rank(), [add(pg, index) for _ in range(3)]

    assert in_threads(3, client) == [(1, [n, 2 * n, 3 * n]) for n in range(3)]
    assert server.address().startswith("http://127.0.0.1:")


def _client(address):
    pg = Accumulator.new_session(address)
    tell(add(pg, 1))
    listen()


def test_a_dead_client_frees_its_session_and_disturbs_no_other(server, processes, caplog):
    survivor = Accumulator.new_session(server.address())
    doomed = processes.start(_client, server.address())
    assert doomed.hear() == 1 and sessions() == 2
    doomed.kill()
    wait_until(lambda: sessions() == 1)
    assert add(survivor, 5) == 5
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_client_that_leaves_before_the_rendezvous_frees_its_session(server):
    connection = http.client.HTTPConnection(urlsplit(server.address()).netloc)
    connection.request("GET", "/new_session")
    assert b"session_id" in connection.getresponse().read()
    assert sessions() == 1
    connection.close()
    wait_until(lambda: sessions() == 0)


def test_a_fault_in_forward_is_logged_and_ends_that_session(server, caplog):
    with pytest.raises(RuntimeError):
        add(Accumulator.new_session(server.address()), -1)
    assert "a negative total" in caplog.text
    assert add(Accumulator.new_session(server.address()), 1) == 1


def test_only_holders_of_the_secret_get_a_session(monkeypatch):
    monkeypatch.setenv("FTRT_HOST", "127.0.0.2")
    monkeypatch.setenv("FTRT_SECRET", "right")
    server = Accumulator(0)
    try:
        assert server.address().startswith("http://127.0.0.2:")
        assert add(Accumulator.new_session(server.address()), 2) == 2
        for secret in ("wrong", ""):
            monkeypatch.setenv("FTRT_SECRET", secret)
            with pytest.raises(Refused, match="FTRT_SECRET"):
                Accumulator.new_session(server.address())
    finally:
        server.shutdown()


def test_bad_addresses_are_named(server):
    where = urlsplit(server.address())
    with pytest.raises(ConfigError, match=f"{where.netloc}.*port"):
        Accumulator(where.port)
    pg = Accumulator.new_session(server.address())
    server.shutdown()
    with pytest.raises(RuntimeError):
        add(pg, 1)
    with pytest.raises(ConnectionError, match=where.netloc):
        Accumulator.new_session(server.address())
