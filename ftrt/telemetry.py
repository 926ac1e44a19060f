"""A Manager's events, measurements and profiler ranges. Each is nearly free if nobody listens."""

import functools
import logging
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, get_args

from ftrt import _env

if TYPE_CHECKING:
    from ftrt._otel import Pipeline

__all__ = ["mirror_loggers", "setup_logger"]

_Change = Literal["quorum", "heal", "mend", "overlap", "quota"]
_Trouble = Literal[
    "error",
    "partition",
    "stall",
    "timeout",
    "blame",
    "sick",
    "retired",
    "bad_batch",
    "outlier",
    "cold",
]
EventKind = Literal[_Change, "commit", _Trouble]
Measurement = Literal[
    "round_seconds", "reduction_seconds", "reduction_bytes", "heal_seconds", "heal_bytes"
]

_TOPICS = dict.fromkeys(get_args(_Change), "quorums") | {"commit": "commits"}
_TOPICS |= dict.fromkeys(get_args(_Trouble), "errors")
_loggers = {kind: [logging.getLogger(f"ftrt_{topic}")] for kind, topic in _TOPICS.items()}
_RECORD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def mirror_loggers(prefix: str) -> None:
    """Give the events to `PREFIX_quorums`, `PREFIX_commits` and `PREFIX_errors` as well."""
    for kind, topic in _TOPICS.items():
        if (logger := logging.getLogger(f"{prefix}_{topic}")) not in _loggers[kind]:
            _loggers[kind].append(logger)


def setup_logger(name: str) -> None:
    """If `FTRT_USE_OTEL` is on, export the records of that logger, from INFO up."""
    logger = logging.getLogger(name)
    exported_anyway = any(logger in loggers for loggers in _loggers.values())
    if exported_anyway or not _env.flag("FTRT_USE_OTEL"):
        return
    from ftrt import _otel

    if not any(isinstance(handler, _otel.Handler) for handler in logger.handlers):
        logger.addHandler(_otel.Handler(name))
        if not logger.level:
            logger.setLevel(min(logging.INFO, logger.getEffectiveLevel()))


@functools.cache
def _profiler() -> ModuleType:
    from ftrt._torch import profiler  # here, as this module must not import torch

    return profiler


class Telemetry:
    def __init__(self, job: str, replica: str, rank: int) -> None:
        self._identity: dict[str, Any] = {"job_id": job, "replica_id": replica, "rank": rank}
        self._pipeline: Pipeline | None = None
        if _env.flag("FTRT_USE_OTEL"):
            from ftrt import _otel

            self._pipeline = _otel.acquire(_loggers[kind][0].name for kind in _TOPICS)

    def event(self, kind: EventKind, quorum: int, step: int, **attributes: object) -> None:
        for logger in _loggers[kind]:
            # The root's level alone does not count: at INFO it would print every step.
            if logger.level or logger.handlers:
                _log(logger, kind, self._fields(quorum, step, attributes))
        if (pipeline := self._pipeline) is not None:
            fields = self._fields(quorum, step, attributes)
            pipeline.emit(_loggers[kind][0].name, _level(kind), kind, fields, f"ftrt.{kind}")

    def _fields(self, quorum: int, step: int, attributes: dict[str, object]) -> dict[str, object]:
        return {**self._identity, "quorum_id": quorum, "step": step, **attributes}

    def record(self, name: Measurement, value: float) -> None:
        if (pipeline := self._pipeline) is not None:
            pipeline.histograms[name].record(value, self._identity)

    def begin_range(self, name: str) -> Any:
        """Open a range in `torch.profiler`, if it is running. Ranges need not nest."""
        if (public := sys.modules.get("torch.autograd.profiler")) is None:
            return None
        return public.record_function(name).__enter__() if _profiler().is_recording() else None

    def end_range(self, opened: Any) -> None:
        if opened is not None:
            opened.__exit__(None, None, None)

    def close(self) -> None:
        pipeline, self._pipeline = self._pipeline, None
        if pipeline is not None:
            pipeline.release()


def _level(kind: str) -> int:
    if kind == "error":
        return logging.ERROR
    return logging.WARNING if _TOPICS[kind] == "errors" else logging.INFO


def _log(logger: logging.Logger, kind: str, fields: dict[str, object]) -> None:
    level = _level(kind)
    if level < logger.level or level <= logger.manager.disable or logger.disabled:
        return
    extra = {f"{k}_" if k in _RECORD_FIELDS else k: value for k, value in fields.items()}
    text = " ".join(f"{key}={value!r}" for key, value in fields.items())
    record = logger.makeRecord(
        logger.name, level, __file__, 0, "%s %s", (kind, text), None, extra=extra | {"event": kind}
    )
    if logger.level:
        logger.handle(record)
    elif logger.filter(record):  # only its own handlers asked for it
        for handler in logger.handlers:
            if level >= handler.level:
                handler.handle(record)
