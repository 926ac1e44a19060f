import http.server
import json
import logging
import logging.handlers
import subprocess
import sys
import threading

import pytest
import torch
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
)

import ftrt
from ftrt import telemetry
from ftrt.coord import LighthouseServer
from ftrt.errors import ConfigError
from ftrt.telemetry import Telemetry
from tests.support.jobs import Model
from tests.support.waiting import wait_until


def plain(attributes):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in attributes}


class Collector(http.server.ThreadingHTTPServer):
    """An OTLP/HTTP receiver. While `answering` is clear, it holds every request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Receiver)
        self.records, self.points, self.headers = [], [], []
        self.answering, self.code = threading.Event(), 200
        self.answering.set()
        self.env = {
            "FTRT_USE_OTEL": "true",
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "NO_PROXY": "*",
            "no_proxy": "*",
        }
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def take(self, path, body):
        if path == "/v1/logs":
            for group in ExportLogsServiceRequest.FromString(body).resource_logs:
                resource = plain(group.resource.attributes)
                for scope in group.scope_logs:
                    self.records += [(record, resource) for record in scope.log_records]
        else:
            for group in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                for metric in (m for scope in group.scope_metrics for m in scope.metrics):
                    self.points += [(metric.name, point) for point in metric.histogram.data_points]

    def events(self, name):
        return [plain(record.attributes) for record, _ in self.records if record.event_name == name]


class Receiver(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.headers.append(self.headers)
        self.server.take(self.path, self.rfile.read(int(self.headers["Content-Length"] or 0)))
        self.server.answering.wait()
        self.send_response(self.server.code)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def collector():
    with Collector() as running:
        running.handle_error = lambda *_: None  # a sender may not wait for its answer
        yield running
        running.answering.set()
        running.shutdown()


@pytest.fixture
def lighthouse():
    server = LighthouseServer("127.0.0.1:0", 2)
    yield server.address()
    server.shutdown()


def train(index, address, steps=3):
    """One of two replicas. One heals at the start, and replica 1 fails its second step once."""
    model = Model(seed=index)
    with (
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
        ftrt.Manager(
            state={"m": model}, lighthouse_addr=address, replica_id=f"r{index}"
        ) as manager,
    ):
        model.train(manager, index, 1)
        if index:
            model.step(manager, index, meanwhile=lambda: manager.report_error(OSError("on fire")))
        model.train(manager, index, steps)
    return [event.name for event in profile.events() if event.name.startswith("ftrt::")]


def test_a_job_arrives_at_a_collector_and_in_the_profiler(
    collector, lighthouse, processes, tmp_path
):
    attributes = tmp_path / "attributes.json"
    attributes.write_text("\ufeff" + json.dumps({"ftrt_errors": {"team": "on call"}}))
    env = collector.env | {
        "FTRT_JOB": "nightly",
        "TORCHFT_OTEL_RESOURCE_ATTRIBUTES_JSON": attributes,
        "OTEL_RESOURCE_ATTRIBUTES": "site=east",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-token=abc",
    }
    children = [processes.start(train, index, lighthouse, env=env) for index in range(2)]
    ranges = [child.result() for child in children]
    for names in ranges:
        assert names.count("ftrt::step") >= 4 and "ftrt::round" in names
    assert [names.count("ftrt::heal") for names in ranges] == [0, 1]

    commits = [e for e in collector.events("ftrt.commit") if e["replica_id"] == "r1"]
    assert [(e["step"], e["committed"]) for e in commits if e["committed"]] == [
        (step, True) for step in range(3)
    ]
    assert not all(event["committed"] for event in commits)
    assert commits[0]["quorum_id"] < commits[-1]["quorum_id"]
    assert any("on fire" in event["error"] for event in collector.events("ftrt.error"))
    assert len(collector.events("ftrt.quorum")) >= 4
    (heal,) = collector.events("ftrt.heal")
    assert (heal["job_id"], heal["rank"], heal["step"]) == ("nightly", 0, 0)
    for record, resource in collector.records:
        assert (resource["service.name"], resource["site"]) == ("ftrt", "east")
        assert ("team" in resource) == (record.event_name == "ftrt.error")
    assert {headers["x-token"] for headers in collector.headers} == {"abc"}

    healed = {n: p for n, p in collector.points if plain(p.attributes).items() <= heal.items()}
    assert healed.keys() == {
        "ftrt.round.duration",
        "ftrt.reduction.duration",
        "ftrt.reduction.size",
        "ftrt.heal.duration",
        "ftrt.heal.size",
    }
    sizes = healed["ftrt.reduction.size"]
    assert (sizes.min, sizes.max) == (2 * 8, 9 * 8)  # the bias, and the flags
    assert healed["ftrt.heal.size"].sum >= 10 * 8


def _train_alone(steps):
    records = logging.handlers.BufferingHandler(10**6)
    logging.basicConfig(level=logging.WARNING, handlers=[records], force=True)
    model = Model(seed=0)
    with ftrt.Manager(state={"m": model}) as manager:
        model.train(manager, 0, steps)
    return [record.getMessage() for record in records.buffer if "embed" not in record.getMessage()]


@pytest.mark.parametrize("fault", ["never answers", "refuses", "is not there"])
def test_a_collector_that_fails_holds_up_neither_steps_nor_the_exit(collector, processes, fault):
    if fault == "never answers":
        collector.answering.clear()
    elif fault == "refuses":
        collector.code = 503
    else:
        collector.shutdown()
        collector.socket.shutdown(2)
    # An export may take an hour, so whatever waited for one would fail this test.
    env = collector.env | {"OTEL_EXPORTER_OTLP_TIMEOUT": 3600, "OTEL_BLRP_MAX_QUEUE_SIZE": 8}
    child = processes.start(_train_alone, 50, env=env | {"OTEL_BLRP_MAX_EXPORT_BATCH_SIZE": 8})
    warnings = child.result()
    assert len(warnings) == 1 and warnings[0].startswith("cannot export telemetry"), warnings
    child.process.join(30)
    assert child.process.exitcode == 0


SCRIPT = """
import logging, sys
from ftrt import telemetry
telemetry.setup_logger("mine"), telemetry.setup_logger("mine")
logging.getLogger("mine").info("loss %s", 0.5, extra={"epoch": 3})
telemetry.Telemetry("job", "replica", 0).event("commit", 1, 2, file="\\udcff")
print(sorted({"torch", "opentelemetry"} & sys.modules.keys()))
"""


def test_nothing_loads_while_it_is_off_and_nothing_is_lost_at_exit(collector, monkeypatch):
    def run():
        return subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)

    assert run().stdout == "[]\n"
    for name, value in (collector.env | {"OTEL_LOGS_EXPORTER": "otlp, console"}).items():
        monkeypatch.setenv(name, value)
    done = run()
    assert '"body": "loss 0.5"' in done.stdout and not done.stderr
    found = {r.body.string_value: plain(r.attributes) for r, _ in collector.records}
    assert len(collector.records) == 2
    assert found["loss 0.5"] == {"epoch": 3} and found["commit"]["step"] == 2


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("FTRT_USE_OTEL", "maybe"),
        ("FTRT_OTEL_RESOURCE_ATTRIBUTES_JSON", "missing.json"),
        ("FTRT_OTEL_RESOURCE_ATTRIBUTES_JSON", __file__),
    ],
)
def test_a_bad_setting_is_named(collector, monkeypatch, variable, value):
    for name, setting in (collector.env | {variable: value}).items():
        monkeypatch.setenv(name, setting)
    with pytest.raises(ConfigError, match=variable):
        Telemetry("job", "replica", 0)


@pytest.mark.parametrize(
    ("settings", "warned", "sent"),
    [
        ("OTEL_METRICS_EXPORTER=prometheus", True, True),
        ("OTEL_LOGS_EXPORTER=OTLP,zipkin", True, True),
        ("OTEL_EXPORTER_OTLP_PROTOCOL=http/json", True, True),
        ("OTEL_SDK_DISABLED=maybe", True, True),
        ("OTEL_SDK_DISABLED=true OTEL_EXPORTER_OTLP_PROTOCOL=grpc", False, False),
        ("OTEL_METRICS_EXEMPLAR_FILTER=sometimes", True, None),  # the SDK's release decides
    ],
)
def test_a_standard_variable_never_stops_the_job(
    collector, monkeypatch, caplog, settings, warned, sent
):
    given = dict(setting.split("=") for setting in settings.split())
    for name, value in (collector.env | given).items():
        monkeypatch.setenv(name, value)
    telemetry = Telemetry("job", "replica", 0)
    telemetry.event("commit", 1, 2)
    telemetry.close()
    assert any(name in caplog.text for name in given) == warned
    assert sent in (None, bool(collector.records))


def _listen():
    def heard(name):
        logging.getLogger(name).addHandler(handler := logging.handlers.BufferingHandler(10**6))
        return handler.buffer

    logging.getLogger().setLevel(logging.INFO)
    telemetry.mirror_loggers("other")
    root, commits, mirrored = heard(""), heard("ftrt_commits"), heard("other_commits")
    model = Model(seed=0)
    with ftrt.Manager(state={"m": model}, replica_id="solo") as manager:
        model.train(manager, 0, 2)
        wait_until(lambda: any("quorum 1" in record.getMessage() for record in root))
        root.clear()
        model.train(manager, 0, 20)
        assert root == []
        logging.getLogger("ftrt_commits").setLevel(logging.INFO)
        model.train(manager, 0, 21)
        assert [record.name for record in root] == ["ftrt_commits"]
    expected = [("solo", 0, 1, step, True) for step in range(21)]
    for records in (commits, mirrored):
        assert [
            (r.replica_id, r.rank, r.quorum_id, r.step, r.committed) for r in records
        ] == expected


def test_events_reach_only_the_loggers_that_ask_for_them(processes):
    processes.start(_listen).result()
