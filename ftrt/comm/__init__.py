"""Process groups whose members can change, and collectives over them."""

import importlib
from typing import TYPE_CHECKING, Any

from ftrt.comm.device import ProcessGroupNCCL, ProcessGroupXCCL
from ftrt.comm.gloo import ProcessGroupGloo
from ftrt.comm.group import ProcessGroup
from ftrt.comm.managed import ManagedProcessGroup
from ftrt.comm.wrappers import (
    ErrorSwallowingProcessGroupWrapper,
    ProcessGroupDummy,
    ProcessGroupWrapper,
)

if TYPE_CHECKING:
    from ftrt.comm.baby import ProcessGroupBabyGloo, ProcessGroupBabyNCCL, ProcessGroupBabyXCCL
    from ftrt.comm.parameter_server import ParameterServer
    from ftrt.comm.quantized import (
        allocate_reduce_scatter_output,
        allreduce_quantized,
        get_padded_sizes,
        reduce_scatter_quantized,
    )

_LAZY = {
    "ParameterServer": "parameter_server",
    "ProcessGroupBabyGloo": "baby",
    "ProcessGroupBabyNCCL": "baby",
    "ProcessGroupBabyXCCL": "baby",
    "allocate_reduce_scatter_output": "quantized",
    "allreduce_quantized": "quantized",
    "get_padded_sizes": "quantized",
    "reduce_scatter_quantized": "quantized",
}

__all__ = [
    "ErrorSwallowingProcessGroupWrapper",
    "ManagedProcessGroup",
    "ParameterServer",
    "ProcessGroup",
    "ProcessGroupBabyGloo",
    "ProcessGroupBabyNCCL",
    "ProcessGroupBabyXCCL",
    "ProcessGroupDummy",
    "ProcessGroupGloo",
    "ProcessGroupNCCL",
    "ProcessGroupWrapper",
    "ProcessGroupXCCL",
    "allocate_reduce_scatter_output",
    "allreduce_quantized",
    "get_padded_sizes",
    "reduce_scatter_quantized",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
