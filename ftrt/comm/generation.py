"""What all back ends share: one membership's life, from rendezvous to abort.

A back end supplies an `Engine`. A `Generation` gives it timeouts, cancellation, and the rule that
an operation is reported as failed only once it can no longer write.
"""

import functools
import itertools
import re
import threading
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from ftrt._on_error import OnError
from ftrt._torch import c10d
from ftrt.comm import streams
from ftrt.comm._threads import spawn
from ftrt.comm.flight_recorder import FlightRecorder
from ftrt.comm.group import value_of
from ftrt.comm.work import Work
from ftrt.errors import ConfigError, RuntimeTimeoutError

# How often a wait returns to Python, to see Ctrl-C, and how often timeouts are checked.
TICK_SECONDS = 0.05
# Nothing can interrupt Gloo while it waits for a peer that died in mid-rendezvous to dial.
_DIALLING_GRACE_SECONDS = 15.0
# Odd, so that its multiples modulo 2**32 do not repeat.
_TOKEN_STRIDE = 0x9E3779B1


class Aborted(RuntimeError):
    """The group was aborted, reconfigured or shut down."""


@dataclass(frozen=True)
class Configuration:
    """The arguments of one `configure`."""

    store_addr: str
    replica_id: str
    rank: int
    world_size: int
    quorum_id: int | None
    group_rank: int | None
    group_world_size: int | None
    global_ranks: list[int] | None
    host: str | None
    timeout_seconds: float


class Operation(ABC):
    """One collective in an engine."""

    orders_streams = False
    device: torch.device | None = None
    callers_streams: list[torch.Stream] | None = None
    """Those that were current at the launch, on the devices that `deliver` touches.

    `deliver` then runs on them, after whatever the caller had queued for its tensors. It may have
    to wait for a device, so it is left to whoever waits for the result, and holds no lock.
    """

    @abstractmethod
    def ended(self, seconds: float) -> bool:
        """Wait at most `seconds` for success; raise on failure. Called from several threads."""

    def deliver(self) -> None:  # noqa: B027
        """Put the result in place. Called at most once, and only after success."""

    def order_stream(self) -> None:  # noqa: B027
        """If `orders_streams`: make the current stream wait for the result."""


class Engine(ABC):
    """The connections of one membership."""

    closes_at_leisure = True
    """Whether, with nothing in flight, `close` alone will do, while the next engine connects."""
    needs_confirming = False
    """Whether a peer's abort can end an operation here with garbage and no error."""
    failure: Exception | None = None
    """Set by an engine that finds itself broken between operations."""
    recorder: FlightRecorder | None = None

    @abstractmethod
    def connect(self) -> None:
        """Meet the other ranks. Runs on a thread that can be abandoned."""

    @abstractmethod
    def waiting_for(self) -> str:
        """What `connect` is held up by."""

    @abstractmethod
    def launch(self, name: str, args: tuple[Any, ...], timeout_seconds: float) -> Operation: ...

    def examine(self, operation: Operation) -> None:  # noqa: B027
        """Raise if `operation`, which is taking its time, can be seen never to end."""

    @abstractmethod
    def sever(self, cause: Exception) -> None:
        """Make `connect`, `launch` and all operations fail. Called once, from any thread."""

    def drain(self, operations: list[Operation]) -> None:  # noqa: B027
        """After `sever`: return when these can no longer write."""

    @abstractmethod
    def close(self) -> None:
        """Release everything. May be slow; runs on the thread that ran `connect`."""


class _Flight:
    __slots__ = ("name", "operation", "succeeded", "timeout_seconds", "undelivered")

    def __init__(self, name: str, timeout_seconds: float) -> None:
        self.name = name
        self.timeout_seconds = timeout_seconds
        self.operation: Operation | None = None
        self.succeeded = False
        self.undelivered: Operation | None = None


def _plain(error: Exception, doing: str) -> Exception:
    """A copy of `error` without its traceback, whose frames would keep the engine alive."""
    text = str(error).split("\nException raised from")[0].strip()
    if isinstance(error, ConfigError):
        return ConfigError(text)
    late = isinstance(error, TimeoutError) or re.search("timed out|timeout", text, re.IGNORECASE)
    default = RuntimeTimeoutError if late else RuntimeError
    kind = next((kind for kind in (TypeError, ValueError) if isinstance(error, kind)), default)
    return kind(text if text.startswith(doing) else f"{doing} failed: {text}")


class Generation:
    """One engine and the thread that connects it, watches its operations and closes it."""

    def __init__(self, engine: Engine) -> None:
        self.error: Exception | None = None
        self.abort_cause: str | None = None
        """What the one who is about to abort the group has said of the reason."""
        self.orphaned = False
        """Set when the group is garbage: close once nothing is in flight."""
        self.needs_confirming = engine.needs_confirming
        self._engine = engine
        self._confirmations = itertools.count(1)
        self._connecting = True
        self._flights: dict[_Flight, None] = {}  # in order of launch
        self._lock = threading.RLock()  # guards `error` and `_flights`
        self._launching = threading.RLock()
        self._decided = threading.Event()  # connected, or never will be
        self._stopped = threading.Event()  # nothing can write any more

    def connect(self, timeout_seconds: float) -> None:
        with OnError(self._interrupted):
            spawn("group", self._keep, self._stop_at_exit)
            if not self._decided.wait(timeout_seconds):
                waiting_for = self._engine.waiting_for()
                self.abort(RuntimeTimeoutError(f"waited {timeout_seconds:g} s for {waiting_for}"))
        if self.error is not None:
            raise self.error

    def launch(self, name: str, args: tuple[Any, ...], timeout_seconds: float) -> Work:
        flight = _Flight(name, timeout_seconds)
        failure, operation = None, None
        if not self._decided.is_set():
            raise RuntimeError(f"{name} was called while the group is being configured")
        with OnError(self._interrupted), self._launching:
            with self._lock:
                if healthy := self.error is None:
                    self._flights[flight] = None
            if healthy:
                try:
                    flight.operation = operation = self._engine.launch(name, args, timeout_seconds)
                except Exception as error:
                    failure = _plain(error, name)
        if failure is not None:
            self.abort(failure)
        finish = functools.partial(self._finish, flight, value_of(name, args))
        if operation is None:
            return Work(finish)
        order_stream = operation.order_stream if operation.orders_streams else None
        return Work(finish, order_stream, device=operation.device)

    def confirm(self, rank: int, size: int, timeout_seconds: float) -> None:
        """Raise unless every rank has seen all its operations end before any abort of its own.

        A rank adds its token only once it has seen that, so the sum is right only if all have. What
        an aborted kernel leaves behind, an earlier sum included, is not this one.
        """
        with OnError(self._interrupted):
            for flight in self._flights.copy():
                self._await(flight)
        if size > 1:
            unit = next(self._confirmations) * _TOKEN_STRIDE % 2**32
            token = torch.tensor([unit * (rank + 1)], device="cpu")
            self.launch("allreduce", ([token], c10d.AllreduceOptions()), timeout_seconds).wait()
            if token.item() != unit * size * (size + 1) // 2:
                self.abort(RuntimeError("a peer aborted, so the last results may be garbage"))
                self._raise_error()
        elif self.error is not None:
            self._raise_error()

    def abort(self, cause: Exception) -> None:
        """Fail what is in flight, and return when it can no longer write."""
        with self._lock:
            if first := self.error is None:
                self.error = cause
        if not first:
            self._stopped.wait()
            return
        try:
            if self._flights and self._engine.recorder is not None:
                self._engine.recorder.dump()
            self._engine.sever(cause)
            with self._launching, self._lock:
                operations = [f.operation for f in self._flights if f.operation is not None]
                for flight in self._flights:
                    flight.operation = None
                self._flights.clear()
            self._engine.drain(operations)
        finally:
            self._decided.set()
            self._stopped.set()

    def retire(self, reason: str) -> None:
        """Like `abort`, but what has finished counts, and an idle engine closes at leisure."""
        self.poll()
        with self._lock:
            idle = self.error is None and self._decided.is_set() and not self._flights
            if idle and self._engine.closes_at_leisure:
                self.error = Aborted(reason)
                self._stopped.set()
        self.abort(Aborted(reason))

    def poll(self) -> None:
        """Take note of whatever has ended."""
        for flight in self._flights.copy():
            self._advance(flight, 0.0)
        if self._engine.failure is not None:
            self.abort(self._engine.failure)

    def in_flight(self) -> int:
        self.poll()
        return len(self._flights)

    def _stop_at_exit(self) -> float | None:
        self.retire("the interpreter is exiting")
        return _DIALLING_GRACE_SECONDS if self._connecting else None

    def _interrupted(self, interrupt: BaseException) -> None:
        self.abort(Aborted(f"interrupted by {type(interrupt).__name__}"))

    def _await(self, flight: _Flight) -> None:
        while not flight.succeeded and self.error is None:
            self._advance(flight, TICK_SECONDS)

    def _finish(self, flight: _Flight, value: Any) -> Any:
        with OnError(self._interrupted):
            self._await(flight)
            if (operation := flight.undelivered) is not None:
                with streams.back_on(operation.callers_streams or []):
                    operation.deliver()
        if not flight.succeeded:
            self._raise_error()
        return value

    def _raise_error(self) -> NoReturn:
        self._stopped.wait()
        assert self.error is not None
        raise self.error.with_traceback(None)

    def _advance(self, flight: _Flight, seconds: float) -> None:
        operation = flight.operation
        try:
            if operation is None:  # another thread is launching it
                time.sleep(min(seconds, 0.001))
            elif operation.ended(seconds):
                with self._lock:
                    # An aborted NCCL kernel also ends, and leaves garbage.
                    if self.error is None and not flight.succeeded:
                        if operation.callers_streams:
                            flight.undelivered = operation
                        else:
                            operation.deliver()
                        flight.succeeded = True
                        flight.operation = None
                        del self._flights[flight]
            return
        except Exception as error:
            failure = _plain(error, flight.name)
        self.abort(failure)

    def _examine(self, flight: _Flight) -> None:
        try:
            if (operation := flight.operation) is not None:
                self._engine.examine(operation)
            return
        except Exception as error:
            failure = _plain(error, flight.name)
        self.abort(failure)

    def _keep(self) -> None:
        failure = None
        try:
            if self.error is None:
                self._engine.connect()
        except Exception as error:
            failure = _plain(error, "the rendezvous")
        self._connecting = False
        if failure is not None:
            self.abort(failure)
        self._decided.set()
        self._watch()
        self._engine.close()

    def _watch(self) -> None:
        """Time the oldest operation: one that queues behind another is not yet late."""
        oldest, since = None, 0.0
        while not self._stopped.wait(TICK_SECONDS):
            self.poll()  # all of them: a later one may fail while the oldest sleeps
            for flight in self._flights.copy():
                self._advance(flight, 0.001)  # a send or receive is seen to end only by a wait
                if flight.succeeded:
                    continue
                if flight is not oldest:
                    oldest, since = flight, time.monotonic()
                elif time.monotonic() - since > flight.timeout_seconds:
                    seconds = flight.timeout_seconds
                    self.abort(RuntimeTimeoutError(f"{flight.name} timed out after {seconds:g} s"))
                else:
                    self._examine(flight)
                break
            if self.orphaned and not self._flights:
                self.retire("the group was dropped")
