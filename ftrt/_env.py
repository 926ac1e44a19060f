"""Environment variables. An empty value is unset, and a bad one is an error that names it."""

import os
from collections.abc import Callable
from typing import TypeVar

from ftrt import _limits

T = TypeVar("T")

_ALSO_READ_AS_TORCHFT = {
    "FTRT_CONNECT_TIMEOUT_SEC",
    "FTRT_LIGHTHOUSE",
    "FTRT_MANAGER_PORT",
    "FTRT_OTEL_RESOURCE_ATTRIBUTES_JSON",
    "FTRT_QUORUM_RETRIES",
    "FTRT_QUORUM_TIMEOUT_SEC",
    "FTRT_TIMEOUT_SEC",
    "FTRT_TRIGGER_FR_ON_ABORT",
    "FTRT_USE_BUCKETIZATION",
    "FTRT_USE_OTEL",
}
_FLAGS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


def read(name: str, parse: Callable[[str], T], expected: str) -> T | None:
    """Parse the variable `name`; `expected` completes "must be ..." in the error."""
    return checked(name, _limits.Rule(expected, parse, str))


def checked(name: str, rule: _limits.Rule[T]) -> T | None:
    spellings = [name]
    if name in _ALSO_READ_AS_TORCHFT:
        spellings.append(name.replace("FTRT_", "TORCHFT_", 1))
    for spelling in spellings:
        if value := os.environ.get(spelling, "").strip():
            return rule.variable(spelling, value)
    return None


def text(name: str) -> str | None:
    return checked(name, _limits.text())


def flag(name: str) -> bool | None:
    return read(name, lambda value: _FLAGS[value.lower()], "true or false")


def seconds(name: str) -> float | None:
    return checked(name, _limits.SECONDS)


def integer(name: str, lowest: int = 0, highest: int = _limits.LARGEST) -> int | None:
    return checked(name, _limits.whole(lowest, highest))


def check_all() -> None:
    """At the start, since some are read only when a step needs them."""
    for name in ("FTRT_TIMEOUT_SEC", "FTRT_QUORUM_TIMEOUT_SEC", "FTRT_CONNECT_TIMEOUT_SEC"):
        seconds(name)
    seconds("FTRT_HANG_AFTER_SEC")
    for name in ("FTRT_USE_BUCKETIZATION", "FTRT_USE_OTEL", "FTRT_TRIGGER_FR_ON_ABORT"):
        flag(name)
    integer("FTRT_QUORUM_RETRIES")
    integer("FTRT_AUDIT_EVERY")
    checked("FTRT_MANAGER_PORT", _limits.PORT)
