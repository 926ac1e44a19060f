"""Making and reaching c10d's back ends without `init_process_group`."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ftrt._torch import c10d


def options(backend_type: Any, timeout: timedelta) -> Any:
    """The options of `ProcessGroupNCCL` or `ProcessGroupXCCL`."""
    made = backend_type.Options()
    made._timeout = timeout
    return made


def gloo_options(devices: list[Any], timeout: timedelta) -> Any:
    made = c10d.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    made._devices = devices
    made._timeout = timeout
    return made


def gloo_device_count(backend: Any) -> int:
    return len(backend.options._devices)


def timeout_of(backend: Any) -> timedelta | None:
    """None for a back end that has no options, such as MPI's."""
    return getattr(getattr(backend, "options", None), "_timeout", None)


def set_timeout(backend: Any, timeout: timedelta) -> None:
    backend._set_default_timeout(timeout)


def group_around(backend: Any, store: c10d.Store, device: torch.device) -> dist.ProcessGroup:
    """A group that sends tensors on `device` to `backend`. It has more collectives than that."""
    group = dist.ProcessGroup(store, backend.rank(), backend.size())
    group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    group._register_backend(device, dist.ProcessGroup.BackendType.CUSTOM, backend)
    return group


def backends_of(group: dist.ProcessGroup) -> dict[str, Any]:
    """By type of device."""
    return {device.type: group._get_backend(device) for device in group._device_types}


def premul_sum(factor: float) -> Any:
    return c10d._make_nccl_premul_sum(factor)


def premul_factor(op: Any) -> float:
    return float(op.__getstate__()[1])


def flight_recorder_dump(library: str) -> Callable[..., bytes] | None:
    """The function that dumps the records of "nccl", "xccl" or all others, if this torch has it."""
    name = f"_dump_{library}_trace" if library in ("nccl", "xccl") else "_dump_fr_trace"
    return getattr(c10d, name, None)
