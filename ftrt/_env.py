"""Environment variables. An empty value is unset, and a bad one is an error that names it."""

import math
import os
from collections.abc import Callable
from typing import TypeVar

from ftrt.errors import ConfigError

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
    spellings = [name]
    if name in _ALSO_READ_AS_TORCHFT:
        spellings.append(name.replace("FTRT_", "TORCHFT_", 1))
    for spelling in spellings:
        if value := os.environ.get(spelling, "").strip():
            try:
                return parse(value)
            except (ValueError, KeyError, OverflowError):
                raise ConfigError(f"{spelling} must be {expected}, not {value!r}") from None
    return None


def text(name: str) -> str | None:
    return read(name, str, "text")


def flag(name: str) -> bool | None:
    return read(name, lambda value: _FLAGS[value.lower()], "true or false")


def parse_seconds(value: str) -> float:
    """Shared with flags, like `parse_whole`, so that both take the same spellings."""
    if not 0 < float(value) < math.inf:
        raise ValueError
    return float(value)


def parse_whole(value: str, lowest: float = -math.inf, highest: float = math.inf) -> int:
    number = float(value)
    if not (number.is_integer() and lowest <= number <= highest):
        raise ValueError
    return int(number)


def seconds(name: str) -> float | None:
    return read(name, parse_seconds, "a positive number of seconds")


def integer(name: str, lowest: int = 0, highest: int | None = None) -> int | None:
    def parse(value: str) -> int:
        return parse_whole(value, lowest, math.inf if highest is None else highest)

    bounds = f"of at least {lowest}" if highest is None else f"from {lowest} to {highest}"
    return read(name, parse, f"a whole number {bounds}")
