"""What device back ends share: launching kernels, polling them, and aborting."""

import functools
import operator
import time
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from ftrt._torch import backends, c10d
from ftrt.comm import streams
from ftrt.comm.device.gate import Gate
from ftrt.comm.device.staging import Staging
from ftrt.comm.flight_recorder import FlightRecorder
from ftrt.comm.generation import Configuration, Engine, Operation
from ftrt.comm.group import split_sizes, tensors_in
from ftrt.comm.store import Rendezvous, connect_store


class _Kernels(Operation):
    def __init__(
        self,
        works: list[Any],
        after: list[Callable[[], object]],
        has_ended: Callable[[Any], bool],
        block_stream: Callable[[Any], object],
    ) -> None:
        self._works = works
        self._after = after
        self._has_ended = has_ended
        self._block_stream = block_stream
        self.orders_streams = not after

    def ended(self, seconds: float) -> bool:
        # Polled, because `wait(timeout)` would abort the communicator when the time is up.
        start = time.monotonic()
        while not all(map(self._has_ended, self._works)):
            if (waited := time.monotonic() - start) >= seconds:
                return False
            time.sleep(min(waited / 16, 0.001))
        return True

    def deliver(self) -> None:
        with torch.inference_mode():
            for step in self._after:
                step()

    def order_stream(self) -> None:
        for work in self._works:
            self._block_stream(work)


class DeviceEngine(Engine):
    """A back end whose work can be polled."""

    # Destroying a communicator synchronizes the device, which must not overlap the next one's work.
    closes_at_leisure = False
    needs_confirming = True
    can_abort = True
    """If not, collectives work on copies, and an abort abandons those."""
    library = ""
    """Whose flight recorder to dump."""
    block_stream: Callable[[Any], object] = operator.methodcaller("synchronize")
    """Makes the current stream, and not the host, wait for a work."""

    def __init__(self, configuration: Configuration, device: torch.device) -> None:
        self.configuration = configuration
        self.device = device
        self.recorder: FlightRecorder = FlightRecorder(configuration, self.library)
        self._rendezvous = Rendezvous(configuration.store_addr, configuration.timeout_seconds)
        self._gate = Gate()
        self._group: Any = None
        self._backend: Any = None
        self._is_initialised = False

    @abstractmethod
    def _create_backend(self, store: c10d.Store) -> Any: ...

    def _create_group(self, store: c10d.Store) -> Any:
        """What has the collectives of `_backend`."""
        return backends.group_around(self._backend, store, self.device)

    def _start(self) -> None:
        """Begin to connect `_backend`, where that is not left to the first collective."""

    def _has_ended(self, work: Any) -> bool:
        """Whether `work` has ended well. Raises if it has failed."""
        if ended := bool(work.is_completed()):
            work.wait()
        return ended

    def waiting_for(self) -> str:
        return self._rendezvous.waiting_for

    def connect(self) -> None:
        self._open()
        rank, size = self.configuration.rank, self.configuration.world_size
        store: c10d.Store = c10d.HashStore()
        if size > 1:
            # The back end's own wait for its peers cannot be cancelled, so meet them first.
            with self._rendezvous:
                self._rendezvous.connect()
                self._rendezvous.exchange(rank, size, b"")
            store = connect_store(self.configuration.store_addr, self.configuration.timeout_seconds)
        self._backend = self._create_backend(store)
        self._group = self._create_group(store)
        self._gate.launch(self._start)
        first = self.launch("barrier", (c10d.BarrierOptions(),), self.configuration.timeout_seconds)
        self._is_initialised = True
        while not first.ended(0.01):
            self._gate.check()

    def _open(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device.index)
        self._gate.open(self._abort)

    def launch(self, name: str, args: tuple[Any, ...], timeout_seconds: float) -> Operation:
        if name == "barrier":  # the back end's own guesses a device, and blocks its stream
            name = "allreduce"
            args = ([torch.zeros(1, device=self.device)], c10d.AllreduceOptions())
        elif name == "alltoall_base":
            # With no sizes, PyTorch takes a non-blocking communicator's "in progress" for an error.
            size, buffers = self.configuration.world_size, args[:2]
            rows = (split_sizes(b, r, size) for b, r in zip(buffers, args[2:4], strict=True))
            args = (*buffers, *rows, args[4])
        staging = Staging(name, args, self.device, on_copies=not self.can_abort)
        stream, collective = streams.current_stream(self.device), getattr(self._group, name)

        def start() -> list[Any]:
            with streams.on_stream(stream), torch.inference_mode():
                return [collective(*arguments) for arguments in staging.calls]

        kernels = _Kernels(self._gate.launch(start), staging.after, self._poll, self.block_stream)
        kernels.device = self.device
        if staging.after:
            devices = [self.device, *(tensor.device for tensor in tensors_in(args[0]))]
            kernels.callers_streams = streams.current_streams(devices)
        return kernels

    def _poll(self, work: Any) -> bool:
        return self._gate.poll(functools.partial(self._has_ended, work))

    def sever(self, cause: Exception) -> None:
        self._rendezvous.cancel()
        self._gate.shut()

    def _abort(self) -> None:
        if self.can_abort and (backend := self._backend) is not None:
            backend.abort()

    def drain(self, operations: list[Operation]) -> None:
        # An abort has to wait for the initialisation, but then no caller's tensor is at stake.
        if not self.can_abort or not self._is_initialised:
            return
        self._gate.wait_for_abort(self.configuration.timeout_seconds)
        if operations:
            with streams.on_stream(stream := torch.Stream(self.device)):
                for operation in operations:
                    operation.order_stream()
            stream.synchronize()

    def close(self) -> None:
        self._gate.wait_until_empty()
        if not self._is_initialised:  # the abort may have found no communicator yet
            self._abort()
        self._group = self._backend = None
