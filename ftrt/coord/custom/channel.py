"""Blocking requests from any number of threads over one connection."""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import msgspec

from ftrt.coord import wire
from ftrt.coord.custom import hub
from ftrt.coord.custom.messages import Cancel, Denied, Done, Goodbye, Granted, Members, Reply
from ftrt.coord.custom.results import MemberList, member_list
from ftrt.coord.messages import Message, Refusal
from ftrt.coord.net.dealer import Dealer
from ftrt.errors import ConfigError, RuntimeTimeoutError

CLOSE_LINGER_MS = 200


def seconds(name: str, duration: timedelta) -> float:
    if not isinstance(duration, timedelta):
        raise TypeError(f"{name} must be a datetime.timedelta, not {duration!r}")
    if duration < timedelta(0):
        raise ConfigError(f"{name} must not be negative")
    return min(duration.total_seconds(), threading.TIMEOUT_MAX)


def _unencodable(struct: msgspec.Struct) -> str:
    """The encoder does not say which field it failed on."""
    for name, value in msgspec.structs.asdict(struct).items():
        try:
            msgspec.msgpack.encode(value)
        except (OverflowError, UnicodeError):
            return _unencodable(value) if isinstance(value, msgspec.Struct) else name
    return "an argument"


def check(message: Message, accepted: wire.Decoder) -> None:
    """Raise here, with the argument's name, what the server would refuse."""
    try:
        accepted.decode(wire.encode(message))
    except (OverflowError, UnicodeError) as error:
        raise ConfigError(f"{_unencodable(message)} is not acceptable: {error}") from None
    except wire.Malformed as error:
        reason, _, path = str(error).removeprefix("malformed message: ").partition(" - at `$")
        part: Any = message
        name = "an argument"
        for position in path.strip("[]`").split("][") if path else ():
            name = part.__struct_fields__[int(position) - isinstance(part, Message)]
            part = getattr(part, name)
        raise ConfigError(f"{name} is not acceptable: {reason}") from None


@dataclass
class _Call:
    request: Message
    finished: threading.Lock
    outcome: Any = None


class Channel:
    def __init__(
        self, address: str, server: str, accepted: wire.Decoder, timeout: timedelta, repeat: bool
    ) -> None:
        """With `repeat`, requests outlive a connection and are sent again on the next."""
        timeout_s = seconds("connect_timeout", timeout)
        self._server, self._accepted, self._repeat = server, accepted, repeat
        self._lock = threading.Lock()
        self._serials = itertools.count(1)
        self._calls: dict[int, _Call] = {}
        self._members: MemberList | None = None
        self._dealer = Dealer(address, "addr", Reply, self._found, self._deliver, self._lost)
        try:
            hub.connect(self._dealer, timeout_s, server, "addr")
        except BaseException:
            self._dealer.close()
            raise
        self._driven = hub.Driven(self._poll)

    def call(self, request: Callable[[int], Message], timeout: timedelta, what: str) -> Any:
        """A `Done`'s value, or a `Granted` and its member list. `request` is given its serial."""
        timeout_s = seconds("timeout", timeout)
        if self._driven.inherited:
            raise RuntimeError("this client was made before a fork: make a new one in the child")
        serial = next(self._serials)
        call = _Call(request(serial), threading.Lock())
        check(call.request, self._accepted)
        call.finished.acquire()
        try:
            with self._lock:
                self._calls[serial] = call
                self._send(call.request)
            call.finished.acquire(timeout=timeout_s)
        finally:
            if call.outcome is None:
                with self._lock:
                    if self._calls.pop(serial, None) is not None:
                        self._send(Cancel(serial))
        if call.outcome is None:
            dealer = self._dealer
            why = "" if dealer.connected else f": {dealer.refusal or 'it is unreachable'}"
            raise RuntimeTimeoutError(
                f"no {what} from {self._server} at {dealer.address} in {timeout_s:g} s{why}"
            )
        if isinstance(call.outcome, Exception):
            raise call.outcome
        return call.outcome

    def close(self) -> None:
        self._driven.stop(self._close)

    def _close(self) -> None:
        with self._lock:
            self._send(Goodbye())
            self._dealer.close(CLOSE_LINGER_MS)

    def _send(self, message: Message) -> None:
        if self._dealer.connected:
            self._dealer.send(message)
            self._dealer.receive()

    def _poll(self, now: float) -> tuple[list[int], float]:
        with self._lock:
            self._dealer.poll(now)
            return self._dealer.descriptors, self._dealer.heartbeat_timeout_s / 2

    def _found(self) -> None:
        for call in self._calls.values():
            self._dealer.send(call.request)

    def _lost(self, silent: bool) -> None:
        if not self._repeat:
            self._fail_all(f"lost the connection to {self._server} at {self._dealer.address}")

    def _fail_all(self, reason: str) -> None:
        for serial in list(self._calls):
            self._finish(serial, hub.Rejected(reason))

    def _deliver(self, message: Reply | Refusal) -> None:
        match message:
            case Granted():
                self._finish(message.serial, (message, self._members))
            case Done():
                self._finish(message.serial, message.value)
            case Members():
                self._members = member_list(message)
            case Denied():
                self._finish(message.serial, hub.Rejected(message.reason))
            case Refusal():
                self._fail_all(f"is {self._dealer.address} {self._server}? {message.reason}")

    def _finish(self, serial: int, outcome: object) -> None:
        if (call := self._calls.pop(serial, None)) is not None:
            call.outcome = outcome
            call.finished.release()
