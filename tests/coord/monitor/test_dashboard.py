"""The dashboard over HTTP. test_dashboard_page.py has the browser."""

import gzip
import http.client
import json
import signal
import socket
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ftrt.coord.messages import Die, Hello, Profile, ToReplica
from ftrt.coord.monitor import dashboard
from ftrt.coord.monitor.dashboard import Dashboard
from ftrt.coord.net.admin import fetch_status, kill_replica
from ftrt.coord.net.dealer import Dealer, await_greeting
from tests.coord.custom.test_manager_server import serve
from tests.coord.serving import LONG, Tap, host_and_port
from tests.support.jobs import Job, seconds
from tests.support.waiting import in_threads, wait_until

ODD_NAME = 'a"b\\c\n} 1\n<é>'


def fetch(board, path, order=None, headers=()):
    connection = http.client.HTTPConnection(*host_and_port(board.url), timeout=30)
    body = order if order is None or isinstance(order, bytes) else json.dumps(order)
    headers = {"Content-Type": "application/json"} | dict(headers)
    connection.request("GET" if order is None else "POST", path, body, headers)
    response = connection.getresponse()
    response.body = response.read()
    connection.close()
    return response


def status_of(board):
    return json.loads(fetch(board, "/status.json").body)


def scrape(board):
    families = text_string_to_metric_families(fetch(board, "/metrics").body.decode())
    samples = [sample for family in families for sample in family.samples]
    return {(s.name, *(s.labels[key] for key in sorted(s.labels))): s.value for s in samples}


def test_a_death_and_a_heal_show_in_the_status_and_the_metrics(bench, processes, tmp_path):
    job = Job(processes, tmp_path)
    board = bench.keep(Dashboard(job.address, "127.0.0.1:0"))
    children = job.start_all(2)
    job.await_commit(children[0], [0, 1], times=5)
    children[1].kill()
    (gone,) = wait_until(lambda: status_of(board)["gone"])
    assert (gone["replica_id"], gone["state"], gone["up_to_date"]) == ("r1", "down", False)
    assert gone["step"] >= 4
    children[1] = job.start(1)
    job.await_commit(children[1], [0, 1], times=3)

    def healed():
        status = status_of(board)
        return [r["state"] for r in status["replicas"]] == ["training"] * 2 and status

    status = wait_until(healed)
    states = [state for _, state in status["replicas"][1]["timeline"] if state != "waiting"]
    assert states[states.index("down") - 1 :][:2] == ["training", "down"] and not status["gone"]
    assert "healing" in states[states.index("down") :]
    assert 0 < status["steps_per_second"] <= 100  # each step sleeps for 10 ms
    assert 0 < status["committed_share"] < 1 and status["lost_s"] > 0
    assert {"join", "quorum", "death", "heal"} <= {event["kind"] for event in status["events"]}
    metrics = scrape(board)
    assert metrics["ftrt_step",] >= status["step"] > 5
    assert metrics["ftrt_events_total", "death"] == 1
    down_s = status["replicas"][1]["seconds"]["down"]
    assert metrics["ftrt_replica_seconds_total", "r1", "down"] == down_s > 0
    job.finish(children)
    wait_until(lambda: [r["state"] for r in status_of(board)["gone"]] == ["left"] * 2)


def test_a_frozen_replica_is_named_while_the_others_wait_in_a_collective(processes, tmp_path):
    job = Job(processes, tmp_path, heartbeat_timeout_ms=3000)
    job.start_all(2)[1].signal(signal.SIGSTOP)
    wait_until(lambda: fetch_status(job.address).waiting_for.startswith("r1, silent for"), 30)


def hang_in_company(manager, model):
    return signal.pause if model.contributors[-2:] == [(0, 1)] * 2 else None


def test_a_replica_that_the_job_has_left_behind_is_lagging_and_missed(processes, tmp_path):
    job = Job(processes, tmp_path, join_timeout_ms=100)
    job.start(0, timeout=seconds(2))
    wait_until(lambda: fetch_status(job.address).step)
    job.start(1, script=hang_in_company)
    status = wait_until(lambda: (s := fetch_status(job.address)).health == "short-handed" and s)
    assert "1 of 2 replicas train, without r1" in status.summary
    assert status.replicas[1].state == "lagging" and status.replicas[1].lagging_s > 2
    assert status.cost_by_cause["late"] > 1.9 and status.dropped_steps == 1


def test_a_kill_is_repeated_to_a_replica_that_missed_it(bench):
    address = bench.lighthouse()

    def connect(key, serial):
        heard = []
        dealer = Dealer(address, "", ToReplica, lambda: None, heard.append, lambda silent: None)
        bench.callback(dealer.close)
        await_greeting(dealer, 30, "the lighthouse", "")
        dealer.send(Hello(Profile(key, "r"), serial=serial))
        return lambda: dealer.poll(time.monotonic()) or heard

    connect("first", 1)
    wait_until(bench.states)
    assert not kill_replica(address, "r").ended
    successor, again = connect("second", 1), connect("first", 2)
    assert wait_until(again) == [Die()]
    wait_until(lambda: len(bench.states()) == 2)
    assert successor() == [] and bench.status().event_counts["kill"] == 1


def test_a_name_stays_one_label(bench):
    board = bench.keep(Dashboard(bench.lighthouse(), "127.0.0.1:0"))
    client = bench.client()
    client.quorum(ODD_NAME, LONG, step=7, data={"x": "y" * 10_000})
    assert scrape(board)["ftrt_replica_step", ODD_NAME] == 7
    zipped = fetch(board, "/status.json", headers={"Accept-Encoding": "gzip"}).body
    (replica,) = json.loads(gzip.decompress(zipped))["replicas"]
    assert replica["replica_id"] == ODD_NAME and replica["data"] == '{"x":"' + "y" * 194 + "…"


def test_many_viewers_cost_the_lighthouse_few_requests(bench):
    tap = bench.keep(Tap(bench.lighthouse()))
    board = bench.keep(Dashboard(tap.address, "127.0.0.1:0"))
    times = in_threads(20, lambda _: [status_of(board)["time"] for _ in range(5)])
    distinct = sorted({time for seen in times for time in seen})
    assert tap.passed.count(b"GetStatus") == len(distinct) <= 2 + (distinct[-1] - distinct[0]) * 4


def test_it_takes_a_free_port_if_its_usual_one_is_taken(bench, monkeypatch):
    address = bench.lighthouse()
    monkeypatch.setattr(dashboard, "USUAL_PORT", host_and_port(address)[1])
    board = bench.keep(Dashboard(address, None))
    assert board.url.startswith("http://127.0.0.1:") and status_of(board)["step"] == 0
    board.shutdown()
    socket.create_server(host_and_port(board.url)).close()


@pytest.mark.parametrize("path", ["/", "/status.json", "/metrics"])
def test_it_answers_only_to_its_own_names(bench, path):
    board = bench.keep(Dashboard(bench.lighthouse(), "127.0.0.1:0"))
    for host, code in [
        ("localhost:1", 200),
        ("[::1]:1", 200),
        ("LOCALHOST.", 200),
        ("rebound.example:80", 403),
        ("127.0.0.1.example", 403),
        ("[", 403),
    ]:
        response = fetch(board, path, headers={"Host": host})
        assert response.status == code, host
        assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]


@pytest.mark.parametrize("secret", ["", "sécret"])
def test_only_a_proper_order_kills(bench, processes, monkeypatch, caplog, secret):
    monkeypatch.setenv("FTRT_SECRET", secret)
    board = bench.keep(Dashboard(bench.lighthouse(), "127.0.0.1:0"))
    victim = processes.start(serve, bench.address, "victim")
    wait_until(bench.states)
    order = {"replica_id": "victim", "secret": secret}
    refused = [
        (order, {"Origin": "http://other.example"}, 403),
        (order, {"Origin": "http://127.0.0.1:1"}, 403),
        (order, {"Origin": "null"}, 403),
        (order, {"Sec-Fetch-Site": "same-site"}, 403),
        (order, {"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        (order, {"Content-Type": "text/plain"}, 415),
        (b"{", {}, 400),
        (b'{"replica_id": "\xff"}', {}, 400),
        (b" " * 70_000, {}, 413),
        (order | {"replica_id": "nobody"}, {}, 409),
        (order | {"process": "an earlier one"}, {}, 409),
    ]
    if secret:
        refused += [({"replica_id": "victim"}, {}, 403), (order | {"secret": "guess"}, {}, 403)]
    for path in ("/kill", "/drain"):
        assert [fetch(board, path, *case[:2]).status for case in refused] == [c[2] for c in refused]
    assert fetch(board, "/farewell", headers={"Origin": "http://other.example"}).status == 403
    with socket.create_connection(host_and_port(board.url)) as tcp:
        tcp.sendall(b"\x16\x03\x01 not HTTP\r\n\r\n")
        assert b"400" in tcp.recv(100)
    assert not caplog.records and bench.states() == {"victim": "waiting"}
    response = fetch(board, "/kill", order, {"Origin": board.url[:-1]})
    assert (response.status, json.loads(response.body)["killed"]) == (200, "victim")
    victim.process.join(30)
    assert victim.process.exitcode == -signal.SIGKILL
