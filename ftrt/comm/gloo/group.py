"""Gloo, made abortable."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ftrt import _env, _net
from ftrt._torch import backends, c10d
from ftrt.comm import streams
from ftrt.comm._threads import spawn
from ftrt.comm.engine_group import EngineGroup
from ftrt.comm.flight_recorder import FlightRecorder
from ftrt.comm.generation import Configuration, Engine, Operation
from ftrt.comm.gloo.lowering import Lowering
from ftrt.comm.gloo.threads import (
    GlooThreads,
    Snapshot,
    naming_socket_loops,
    starting_patient_threads,
)
from ftrt.comm.store import Rendezvous
from ftrt.comm.work import Work
from ftrt.comm.wrappers import ProcessGroupWrapper
from ftrt.errors import ConfigError

_PROBE_TAG = 0x7FFFFEFF
_ABORT_TAG = 0x7FFFFF00
# Gloo's own timeout is only a backstop behind the generation's.
_BACKSTOP_SECONDS = 1.0
_STALL_SECONDS = 0.25


def dialling_timeout(configuration: Configuration) -> timedelta:
    """When Gloo dials, every rank has arrived. It waits five times this for one that has died."""
    seconds = min(configuration.timeout_seconds, 10 + configuration.world_size / 10)
    return timedelta(seconds=max(seconds / 5, 1))


class _Collective(Operation):
    def __init__(self, lowering: Lowering) -> None:
        self.works = lowering.works
        self.outputs = lowering.outputs
        self.peer = lowering.peer
        self._after = lowering.after
        if lowering.devices:
            self.device = next(iter(lowering.devices))
            self.callers_streams = streams.current_streams(lowering.devices)

    def ended(self, seconds: float) -> bool:
        for work in self.works:
            if seconds:
                with contextlib.suppress(RuntimeError):  # too early, or raised again below
                    work.wait(timedelta(seconds=seconds))
                    continue
            if not work.is_completed():
                return False
            work.wait()
        return True

    def deliver(self) -> None:
        if self.callers_streams:
            for work in self.works:
                work.wait()  # orders the current stream after Gloo's own copy to the device
        if self._after:
            with torch.inference_mode():
                for step in self._after:
                    step()


class _Transfer(_Collective):
    """A send or receive. Gloo closes every connection when a wait on one times out, and cannot
    say whether one has ended, so a thread waits for it."""

    def __init__(self, lowering: Lowering, timeout_seconds: float) -> None:
        super().__init__(lowering)
        self._transfers, self.works = self.works, []
        self._timeout = timedelta(seconds=timeout_seconds + _BACKSTOP_SECONDS)
        self._unclaimed = threading.Lock()
        self._ended = threading.Event()
        self._failure: str | None = None

    def ended(self, seconds: float) -> bool:
        if seconds and self._unclaimed.acquire(blocking=False):
            spawn("transfer", self._wait)
        ended = self._ended.wait(seconds)
        if self._failure is not None:
            raise RuntimeError(self._failure)
        return ended

    def _wait(self) -> None:
        try:
            while self._transfers:
                self._transfers.pop(0).wait(self._timeout)
        except RuntimeError as error:
            self._failure = str(error)
        self._transfers.clear()
        self._ended.set()


class _ExchangeStore(c10d.Store):
    """What Gloo's constructor sees: its one `set` trades addresses with all ranks."""

    def __init__(self, exchange: Callable[[bytes], list[bytes]], check: Callable[[], None]) -> None:
        super().__init__()
        self._exchange = exchange
        self._check = check
        self._addresses: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        folder = key.rpartition("/")[0]
        for rank, address in enumerate(self._exchange(bytes(value))):
            self._addresses[f"{folder}/{rank}"] = address

    def get(self, key: str) -> bytes:
        self._check()
        return self._addresses[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        pass


class _UnequalDevices(ConnectionError):
    def __init__(self, fewest: int) -> None:
        self.fewest = fewest


class GlooEngine(Engine):
    def __init__(self, configuration: Configuration, connections: int = 1) -> None:
        """Each of Gloo's devices has a thread, and a connection to each peer."""
        self._configuration, self._connections = configuration, connections
        self.recorder: FlightRecorder = FlightRecorder(configuration)
        self._rendezvous = Rendezvous(configuration.store_addr, configuration.timeout_seconds)
        self._backend: Any = None
        self._timeout_seconds = 0.0
        self._severed = False
        self._failure: Exception | None = None
        self._store: c10d.Store | None = None
        self._threads = GlooThreads()
        self._last_look = Snapshot()

    def waiting_for(self) -> str:
        return self._rendezvous.waiting_for

    def connect(self) -> None:
        try:
            route = self._rendezvous.connect() if self._configuration.world_size > 1 else None
            with starting_patient_threads(), naming_socket_loops():
                devices = self._devices(route)
            try:
                self._dial(devices)
            except _UnequalDevices as unequal:  # all ranks learn this at once
                self._dial(devices[: unequal.fewest])
        finally:
            self._rendezvous.close(failed=self._backend is None)

    def _dial(self, devices: list[Any]) -> None:
        rank, size = self._configuration.rank, self._configuration.world_size
        options = backends.gloo_options(devices, dialling_timeout(self._configuration))
        self.recorder.label(options)
        store = _ExchangeStore(functools.partial(self._exchange, len(devices)), self._check)
        try:
            self._backend = c10d.ProcessGroupGloo(store, rank, size, options)
            self._store = store  # C++ does not keep its Python half alive
        except RuntimeError:
            if self._failure is not None:
                raise self._failure from None
            raise
        finally:
            self._failure = None

    def _devices(self, route: str | None) -> list[Any]:
        create = c10d.ProcessGroupGloo.create_device
        names = (_env.text("GLOO_SOCKET_IFNAME") or "").replace(",", " ").split()
        host = self._configuration.host or _env.text("FTRT_HOST") or route or _net.LOOPBACK
        option = "GLOO_SOCKET_IFNAME" if names else "hostname or FTRT_HOST"
        try:
            if names:
                copies = math.ceil(self._connections / len(names))
                return [create(interface=name, lazy_init=False) for name in names * copies]
            ip = _net.resolve(host, option)
            if _net.is_wildcard(ip):
                ip = route or _net.LOOPBACK
            return [create(hostname=ip, lazy_init=False) for _ in range(self._connections)]
        except RuntimeError:
            where = ",".join(names) or host
            raise ConfigError(f"{option}: Gloo cannot listen on {where!r}") from None

    def _exchange(self, devices: int, address: bytes) -> list[bytes]:
        rank, size = self._configuration.rank, self._configuration.world_size
        if size == 1:
            return [address]
        try:
            values = self._rendezvous.exchange(rank, size, bytes([devices]) + address)
            if len(counts := {value[0] for value in values}) > 1:
                raise _UnequalDevices(min(counts))
            return [value[1:] for value in values]
        except OSError as error:
            self._failure = error
            raise

    def _check(self) -> None:
        if self._severed:
            raise ConnectionAbortedError("the rendezvous was cancelled")

    def launch(self, name: str, args: tuple[Any, ...], timeout_seconds: float) -> Operation:
        if timeout_seconds != self._timeout_seconds:
            self._timeout_seconds = timeout_seconds
            backstop = timedelta(seconds=timeout_seconds + _BACKSTOP_SECONDS)
            backends.set_timeout(self._backend, backstop)
        lowering = Lowering(self._backend)
        try:
            getattr(lowering, name)(*args)
        except Exception as error:
            if not lowering.works:
                raise
            return _HalfLaunched(lowering, str(error))
        if name in ("send", "recv"):
            return _Transfer(lowering, timeout_seconds)
        return _Collective(lowering)

    def sever(self, cause: Exception) -> None:
        self._severed = True
        self._rendezvous.cancel()
        if (backend := self._backend) is None:
            return
        # Gloo's abort() does nothing, but a receive that times out closes every connection.
        for context in range(backends.gloo_device_count(backend)):
            for peer in range(backend.size()):
                if peer != backend.rank():
                    with contextlib.suppress(RuntimeError):
                        never = backend.recv([torch.empty(1)], peer, _ABORT_TAG + context)
                        never.wait(timedelta(milliseconds=1))

    def drain(self, operations: list[Operation]) -> None:
        works = [w for o in operations if isinstance(o, _Collective) for w in o.works]
        now = Snapshot()
        while not all(work.is_completed() for work in works):
            time.sleep(0.002)
            earlier, now = now, self._threads.snapshot()
            if now.workers_slept_since(earlier):
                break
        if not all(work.is_completed() for work in works):
            # What queues behind a sleeping operation will start some day, and may copy its own
            # share before it meets a closed connection. Point Gloo's views elsewhere.
            for operation in operations:
                assert isinstance(operation, _Collective)
                for view in operation.outputs:
                    with torch.inference_mode(view.is_inference()):
                        view.set_(torch.empty_like(view))  # type: ignore[call-overload]

    def examine(self, operation: Operation) -> None:
        earlier = self._last_look
        if time.monotonic_ns() - earlier.taken_ns < _STALL_SECONDS * 1e9:
            return
        self._last_look = now = self._threads.snapshot()
        assert isinstance(operation, _Collective)
        if not (now.workers_slept_since(earlier) and now.sockets_idled_since(earlier)):
            return
        # Nothing moves. That is only a slow peer, unless a connection refuses a receive.
        backend = self._backend
        for peer in range(backend.size()) if operation.peer is None else [operation.peer]:
            if peer != backend.rank():
                try:
                    backend.recv([torch.empty(1)], peer, _PROBE_TAG)
                except RuntimeError:
                    if not operation.ended(_STALL_SECONDS / 5):
                        raise ConnectionError(f"rank {peer} closed its connection") from None

    def close(self) -> None:
        self._backend = None
        self._store = None


class _HalfLaunched(_Collective):
    """Its first parts are running, and a later one was refused."""

    def __init__(self, lowering: Lowering, failure: str) -> None:
        super().__init__(lowering)
        self._failure = failure

    def ended(self, seconds: float) -> bool:
        raise RuntimeError(self._failure)


class ProcessGroupGloo(EngineGroup):
    """A reconfigurable Gloo group, for CPU tensors. `pg`, if given, serves until `configure`."""

    def __init__(
        self,
        timeout: timedelta | float = timedelta(seconds=60),
        pg: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(timeout)
        self._connections = 1
        self._first = None if pg is None else ProcessGroupWrapper(pg=pg)
        if pg is not None:
            self._rank, self._size = pg.rank(), pg.size()

    def _run_unconfigured(self, name: str, args: tuple[Any, ...]) -> Work:
        if self._first is None:
            return super()._run_unconfigured(name, args)
        return self._first._run(name, *args)

    def _new_engine(self, configuration: Configuration) -> Engine:
        return GlooEngine(configuration, self._connections)

    def _widen(self, connections: int) -> None:
        self._connections = connections

    def getBackendName(self) -> str:
        return "ftrt-gloo"
