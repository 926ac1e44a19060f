"""Export through OpenTelemetry. Imported only when `FTRT_USE_OTEL` is on: the SDK loads slowly."""

import atexit
import functools
import importlib
import json
import logging
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource

from ftrt import _env
from ftrt.errors import ConfigError

logger = logging.getLogger("ftrt.telemetry")

ANSWER_S = 1.0
"""A collector that takes longer than this over one request is not waited for at the end."""
FLUSH_S = 3.0

_SECONDS = [10 ** (power / 2) for power in range(-8, 7)]
_BYTES = [float(4**power) for power in range(5, 21)]
_HISTOGRAMS = {
    "round_seconds": ("ftrt.round.duration", "s", _SECONDS),
    "reduction_seconds": ("ftrt.reduction.duration", "s", _SECONDS),
    "reduction_bytes": ("ftrt.reduction.size", "By", _BYTES),
    "heal_seconds": ("ftrt.heal.duration", "s", _SECONDS),
    "heal_bytes": ("ftrt.heal.size", "By", _BYTES),
}
_RECORD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def _module(name: str) -> Any:
    """The logs modules have a leading underscore before OpenTelemetry 1.46."""
    try:
        return importlib.import_module(f"opentelemetry.{name.replace('~', '')}")
    except ImportError:
        return importlib.import_module(f"opentelemetry.{name.replace('~', '_')}")


_Severity = _module("~logs").SeverityNumber
_SEVERITIES = [getattr(_Severity, n) for n in ("TRACE", "DEBUG", "INFO", "WARN", "ERROR", "FATAL")]


def _choices(variable: str, supported: tuple[str, ...]) -> list[str]:
    """These are often set for a whole machine, so the specification says to warn and go on."""
    names = [name.strip() for name in (_env.text(variable) or "").lower().split(",")]
    if ignored := [name for name in names if name and name not in supported]:
        _warn_once(f"{variable}: ignoring {ignored}: ftrt supports {', '.join(supported)}")
    return [name for name in names if name in supported]


@functools.cache
def _warn_once(text: str) -> None:
    logger.warning("%s", text)


def _exporter_names(signal: str) -> list[str]:
    if _choices("OTEL_SDK_DISABLED", ("true", "false")) == ["true"]:
        return []
    return _choices(f"OTEL_{signal}_EXPORTER", ("otlp", "console", "none")) or ["otlp"]


def _otlp_exporter(signal: str, module: str, name: str) -> Any:
    """None if there can be none."""
    for variable in (f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"):
        if chosen := _choices(variable, ("http/protobuf", "grpc")):
            break
    protocol = "grpc" if chosen == ["grpc"] else "http"
    try:
        exporter_type = getattr(_module(f"exporter.otlp.proto.{protocol}.{module}"), name)
    except ImportError:
        _warn_once(
            f"{variable}: nothing is sent until you `pip install "
            f"opentelemetry-exporter-otlp-proto-{protocol}`"
        )
        return None
    return exporter_type()


def _resource_attributes() -> dict[str, dict[str, Any]]:
    """Extra attributes for each logger's name."""
    variable = "FTRT_OTEL_RESOURCE_ATTRIBUTES_JSON"
    if (path := _env.text(variable)) is None:
        return {}
    try:
        found = json.loads(Path(path).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"{variable}: cannot read {path!r} as JSON: {error}") from None
    if not isinstance(found, dict) or not all(isinstance(v, dict) for v in found.values()):
        raise ConfigError(f"{variable}: {path!r} must map logger names to objects of attributes")
    return found


class _Collector(logging.Filter):
    """Whether the collector answers. It turns the SDK's warning for every retry into one."""

    def __init__(self) -> None:
        super().__init__()
        self.failing = False
        self._filtered: list[logging.Logger] = []
        self._exporting: dict[int, float] = {}
        """When each thread began its export."""

    def watch(self, exporter: Any) -> Any:
        export = exporter.export

        def watched(*args: Any, **kwargs: Any) -> Any:
            self._exporting[threading.get_ident()] = time.monotonic()
            try:
                result = export(*args, **kwargs)
            except Exception as error:  # older exporters raise; the SDK reads no result
                return self._complain(str(error))
            finally:
                del self._exporting[threading.get_ident()]
            if self.failing and result.name == "SUCCESS":
                self.failing = False
                logger.info("the telemetry collector answers again")
            return result

        exporter.export = watched
        for name in (type(exporter).__module__, "opentelemetry.sdk._shared_internal"):
            self._filtered.append(logging.getLogger(name))
            self._filtered[-1].filters.insert(0, self)  # before the SDK's, which drops repeats
        return exporter

    def stop_filtering(self) -> None:
        for filtered in self._filtered:
            filtered.removeFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING or not (self._exporting or self.failing):
            return True
        self._complain(record.getMessage())
        return False

    def _complain(self, cause: str) -> None:
        if not self.failing:
            self.failing = True
            logger.warning("cannot export telemetry; training goes on: %s", cause)

    @property
    def stalled(self) -> bool:
        now = time.monotonic()
        return self.failing or now - min([now, *self._exporting.values()]) > ANSWER_S

    def wait_for(self, work: Callable[[], None]) -> None:
        """Do `work` in the background, and wait only while the collector keeps answering."""
        thread = threading.Thread(target=work, name="ftrt-otel-flush", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # some versions of Python start no thread at exit
            if not self.stalled:
                work()
            return
        deadline = time.monotonic() + FLUSH_S
        while thread.is_alive() and not self.stalled and time.monotonic() < deadline:
            thread.join(0.01)
        if thread.is_alive():
            self._complain("the collector is too slow to wait for")


class Pipeline:
    """One process's providers. They are our own: the application's global ones are left alone."""

    def __init__(self) -> None:
        self.users = 0
        self.pid = os.getpid()
        self._collector = _Collector()
        self._attributes = _resource_attributes()
        self._instance = str(uuid.uuid4())
        self._emitters: dict[str, Any] = {}
        logs, metrics = _exporter_names("LOGS"), _exporter_names("METRICS")
        export = _module("sdk.~logs.export")
        log_exporters, metric_exporters = [], []
        if "otlp" in metrics and (
            exporter := _otlp_exporter("METRICS", "metric_exporter", "OTLPMetricExporter")
        ):
            metric_exporters.append(self._collector.watch(exporter))
        if "console" in metrics:
            metric_exporters.append(ConsoleMetricExporter(out=sys.stdout))
        if "otlp" in logs and (
            exporter := _otlp_exporter("LOGS", "~log_exporter", "OTLPLogExporter")
        ):
            log_exporters.append(self._collector.watch(exporter))
            # An empty request: by the end we know whether anyone is there to wait for.
            threading.Thread(target=exporter.export, args=([],), daemon=True).start()
        if "console" in logs:
            log_exporters.append(export.ConsoleLogRecordExporter(out=sys.stdout))
        self._processors = [export.BatchLogRecordProcessor(e) for e in log_exporters]
        self._meters = MeterProvider(
            [PeriodicExportingMetricReader(exporter) for exporter in metric_exporters],
            self._resource("ftrt"),
            shutdown_on_exit=False,
        )
        meter = self._meters.get_meter("ftrt")
        self.histograms = {
            key: meter.create_histogram(name, unit, explicit_bucket_boundaries_advisory=bounds)
            for key, (name, unit, bounds) in _HISTOGRAMS.items()
        }
        atexit.register(self._close)

    def _resource(self, name: str) -> Resource:
        defaults = Resource({"service.name": "ftrt", "service.instance.id": self._instance})
        configured = Resource.create(self._attributes.get(name, {}))
        named = not str(configured.attributes["service.name"]).startswith("unknown_service")
        merged = defaults.merge(configured)
        return merged if named else merged.merge(Resource({"service.name": "ftrt"}))

    def prepare(self, name: str) -> None:
        if name not in self._emitters:
            provider = _module("sdk.~logs").LoggerProvider(
                self._resource(name), shutdown_on_exit=False
            )
            for processor in self._processors:
                provider.add_log_record_processor(processor)
            self._emitters[name] = provider.get_logger(name)

    def emit(
        self, name: str, level: int, body: str, fields: Mapping[str, object], event: str | None
    ) -> None:
        self._emitters[name].emit(
            timestamp=time.time_ns(),
            severity_number=_SEVERITIES[min(level // 10, 5)],
            severity_text=logging.getLevelName(level),
            body=body,
            attributes={key: _plain(value) for key, value in fields.items() if value is not None},
            event_name=event,
        )

    def release(self) -> None:
        global _pipeline
        with _lock:
            self.users -= 1
            if self.users:
                return
            if _pipeline is self:
                _pipeline = None
        self._close()

    def _close(self) -> None:
        atexit.unregister(self._close)
        if self.pid == os.getpid():  # a forked child would send its parent's numbers again
            self._collector.wait_for(self._shut_down)

    def _shut_down(self) -> None:
        for processor in self._processors:
            processor.shutdown()
        self._meters.shutdown()
        if not self._collector.stalled:  # or an export that is still out there would complain
            self._collector.stop_filtering()


def _plain(value: object) -> object:
    """A lone surrogate, as in a file's name, would cost the whole batch."""
    if isinstance(value, bool | int | float):
        return value
    return str(value).encode(errors="replace").decode()


_lock = threading.Lock()
_pipeline: Pipeline | None = None


def acquire(names: Iterable[str]) -> Pipeline | None:
    """The process's pipeline, ready for the loggers of those names. `release` it when done."""
    global _pipeline
    with _lock:
        try:
            if _pipeline is None or _pipeline.pid != os.getpid():
                _pipeline = Pipeline()
            for name in names:
                _pipeline.prepare(name)
        except ConfigError:
            raise
        except Exception as error:  # the SDK raises for some values that it does not know
            named = ", ".join(sorted(name for name in os.environ if name.startswith("OTEL_")))
            _warn_once(f"no telemetry is sent, and training goes on: {error}. Check {named}")
            return None
        _pipeline.users += 1
        return _pipeline


class Handler(logging.Handler):
    """Exports a logger's records until the process ends."""

    def __init__(self, logger_name: str) -> None:
        super().__init__()
        self._logger_name = logger_name
        self._pipeline = acquire([logger_name])

    def emit(self, record: logging.LogRecord) -> None:
        # Exporting OpenTelemetry's own records would log more of them.
        if self._pipeline is None or record.name.startswith("opentelemetry"):
            return
        try:
            fields = {k: v for k, v in vars(record).items() if k not in _RECORD_FIELDS}
            body = str(_plain(self.format(record)))
            self._pipeline.emit(self._logger_name, record.levelno, body, fields, None)
        except Exception:
            self.handleError(record)
