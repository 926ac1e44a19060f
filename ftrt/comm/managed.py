"""The replicas of the present step, as a process group."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor
from torch.distributed import ReduceOp

from ftrt.comm.group import ProcessGroup, value_of
from ftrt.comm.work import Work


class _Runtime(Protocol):
    def collective(self, start: Callable[[ProcessGroup], Work], default: Any) -> Work: ...


class _Manager(Protocol):
    @property
    def ftrt_runtime(self) -> _Runtime: ...
    def allreduce(self, tensor: Tensor, *, reduce_op: Any) -> Work: ...
    def num_participants(self) -> int: ...
    def participating_rank(self) -> int | None: ...
    def report_error(self, e: Exception) -> None: ...
    def errored(self) -> Exception | None: ...


class ManagedProcessGroup(ProcessGroup):
    """Runs collectives in `manager`'s step. A failure drops the step instead of raising."""

    def __init__(self, manager: _Manager) -> None:
        super().__init__()
        self._manager = manager

    def _run(self, name: str, *args: Any) -> Work:
        value = value_of(name, args)
        if name not in ("allreduce", "allreduce_coalesced", "reduce"):
            return self._manager.ftrt_runtime.collective(lambda pg: getattr(pg, name)(*args), value)
        # Only the manager knows which replicas are spares, and must stay out of a reduction.
        tensors, opts = args
        if name == "reduce" and opts.rootRank != self._manager.participating_rank():
            tensors = [tensor.detach().clone() for tensor in tensors]
        op = opts.reduceOp if opts.reduceOp == ReduceOp.PREMUL_SUM else opts.reduceOp.op
        works = [self._manager.allreduce(tensor, reduce_op=op) for tensor in tensors]
        return Work.all(works, value)

    def size(self) -> int:
        return max(1, self._manager.num_participants())

    def rank(self) -> int:
        return self._manager.participating_rank() or 0

    def abort(self, errored: bool = True) -> None:
        self._manager.report_error(RuntimeError("the managed process group was aborted"))

    def errored(self) -> Exception | None:
        return self._manager.errored()

    def getBackendName(self) -> str:
        return "ftrt-managed"
