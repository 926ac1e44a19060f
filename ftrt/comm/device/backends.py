"""What is particular to NCCL and to XCCL."""

import contextlib
import operator
import os
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from ftrt._torch import backends, c10d
from ftrt.comm.device.engine import DeviceEngine
from ftrt.comm.device.group import DeviceGroup

# The generation times collectives. The back end's own timer must never fire first.
_NEVER = timedelta(days=7)

# Read by a back end's constructor, so the script's own groups keep the script's values.
_NCCL_SETTINGS = {
    # Starts no watchdog. One that sees a network error sets a flag for the whole process, on which
    # the monitor of the script's default group ends that process eight minutes later.
    "TORCH_NCCL_BLOCKING_WAIT": "1",
    # With no watchdog the flight recorder keeps pointers to events. Cached ones are never freed.
    "TORCH_NCCL_CUDA_EVENT_CACHE": "1",
    # A heal's sends and receives are meant to go in order, and users could not follow the advice.
    "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING": "0",
}
_environment_lock = threading.Lock()


@contextlib.contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    with _environment_lock:
        before = {name: os.environ.get(name) for name in settings}
        os.environ.update(settings)
        try:
            yield
        finally:
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value


class NcclEngine(DeviceEngine):
    library = "nccl"
    block_stream = operator.methodcaller("block_current_stream")  # the same, with no warning

    def _create_backend(self, store: c10d.Store) -> Any:
        options = backends.options(c10d.ProcessGroupNCCL, _NEVER)
        options.config.blocking = 0  # so that another thread can abort a launch
        self.recorder.label(options)
        rank, size = self.configuration.rank, self.configuration.world_size
        with _environment(_NCCL_SETTINGS):
            return c10d.ProcessGroupNCCL(store, rank, size, options)

    def _start(self) -> None:
        self._backend.eager_connect_single_device(self.device)

    def _has_ended(self, work: Any) -> bool:
        # `wait()` would raise the error too, but abort on this thread first.
        ended = bool(work.is_completed())
        if ended and (result := work.get_future_result()).done() and result.value():
            raise RuntimeError("NCCL reports an error, which PyTorch has logged")
        return ended


class XcclEngine(DeviceEngine):
    library = "xccl"
    can_abort = False  # PyTorch's XCCL back end has no abort

    def _create_backend(self, store: c10d.Store) -> Any:
        options = backends.options(c10d.ProcessGroupXCCL, _NEVER)
        self.recorder.label(options)
        rank, size = self.configuration.rank, self.configuration.world_size
        return c10d.ProcessGroupXCCL(store, rank, size, options)


class ProcessGroupNCCL(DeviceGroup):
    """A reconfigurable NCCL group. A failure aborts the communicator, not the process."""

    _device_type = "cuda"
    _engine_type = NcclEngine


class ProcessGroupXCCL(DeviceGroup):
    """A reconfigurable XCCL group. An abort abandons its kernels, which XCCL cannot stop."""

    _device_type = "xpu"
    _engine_type = XcclEngine
