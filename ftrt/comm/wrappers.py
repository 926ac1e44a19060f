"""Groups that stand in front of another, or in for one."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ftrt import _args
from ftrt.comm.group import ProcessGroup, tensors_in, value_of
from ftrt.comm.work import Work


class ProcessGroupWrapper(ProcessGroup):
    """Passes everything on to `pg`, which may also be a plain `torch.distributed` group.

    `timeout` exists for subclasses: the wrapped group keeps its own.
    """

    def __init__(
        self,
        timeout: timedelta | float = timedelta(seconds=60),
        pg: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__()
        self._timeout = timedelta(seconds=_args.seconds("timeout", timeout))
        self._pg = pg

    @property
    def parent(self) -> Any:
        """The wrapped group."""
        if self._pg is None:
            raise RuntimeError(f"{type(self).__name__} wraps no group: pass it pg=")
        return self._pg

    def _run(self, name: str, *args: Any) -> Work:
        work = getattr(self.parent, name)(*args)
        if isinstance(work, Work):
            return work

        def finish() -> Any:
            if work is not None:  # PyTorch returns none for a synchronous call on a device
                work.wait()
            return value_of(name, args)

        return Work(finish)

    def _run_in_order(self, job: Callable[[], Any], device: torch.device | None = None) -> Work:
        if isinstance(self._pg, ProcessGroup):
            return self._pg._run_in_order(job, device)
        return super()._run_in_order(job, device)

    def _needs_confirming(self) -> bool:
        return isinstance(self._pg, ProcessGroup) and self._pg._needs_confirming()

    def _confirm(self) -> None:
        if isinstance(self._pg, ProcessGroup):
            self._pg._confirm()

    def configure(
        self,
        store_addr: str,
        replica_id: str,
        rank: int,
        world_size: int,
        quorum_id: int | None = None,
        group_rank: int | None = None,
        group_world_size: int | None = None,
        global_ranks: list[int] | None = None,
    ) -> None:
        if not hasattr(self.parent, "configure"):
            raise RuntimeError(f"the wrapped {type(self.parent).__name__} cannot be configured")
        self.parent.configure(
            *(store_addr, replica_id, rank, world_size),
            *(quorum_id, group_rank, group_world_size, global_ranks),
        )

    def _explain_abort(self, cause: str) -> None:
        if isinstance(self._pg, ProcessGroup):
            self._pg._explain_abort(cause)

    def _widen(self, connections: int) -> None:
        if isinstance(self._pg, ProcessGroup):
            self._pg._widen(connections)

    def abort(self, errored: bool = True) -> None:
        if self._pg is not None:
            self._pg.abort()

    def errored(self) -> Exception | None:
        return self._pg.errored() if isinstance(self._pg, ProcessGroup) else None

    def shutdown(self) -> None:
        if self._pg is not None:
            self._pg.shutdown()

    def set_timeout(self, timeout: timedelta | float) -> None:
        self._timeout = timedelta(seconds=_args.seconds("timeout", timeout))
        if self._pg is not None:
            self._pg.set_timeout(self._timeout)

    def set_host(self, host: str) -> None:
        if isinstance(self._pg, ProcessGroup):
            self._pg.set_host(host)

    def rank(self) -> int:
        return int(self.parent.rank())

    def size(self) -> int:
        return int(self.parent.size())

    def __repr__(self) -> str:
        return f"{type(self).__name__}(pg={self._pg!r})"


class ErrorSwallowingProcessGroupWrapper(ProcessGroupWrapper):
    """Keeps the first error for `error()` instead of raising it.

    From then until the next `configure`, collectives do nothing: check before using their results.
    """

    def __init__(self, pg: dist.ProcessGroup) -> None:
        super().__init__(pg=pg)
        # One list per configuration, so that late news of an old one cannot spoil the next.
        self._errors: list[Exception] = []

    def configure(self, *args: Any, **kwargs: Any) -> None:
        self._errors = []
        super().configure(*args, **kwargs)

    def report_error(self, e: Exception) -> None:
        self._errors.append(e)

    def error(self) -> Exception | None:
        return self._errors[0] if self._errors else super().errored()

    def errored(self) -> Exception | None:
        return self.error()

    def _run(self, name: str, *args: Any) -> Work:
        run = super()._run
        return self._swallow(lambda: run(name, *args), value_of(name, args))

    def _run_in_order(self, job: Callable[[], Any], device: torch.device | None = None) -> Work:
        run = super()._run_in_order
        return self._swallow(lambda: run(job, device), None)

    def _confirm(self) -> None:
        confirm = super()._confirm
        self._swallow(lambda: Work(confirm), None).wait()

    def _swallow(self, start: Callable[[], Work], default: Any) -> Work:
        errors = self._errors
        if errors:
            return Work.done(default)
        try:
            work = start()
        except Exception as error:
            errors.append(error)
            return Work.done(default)

        def swallowing(wait: Callable[[], Any]) -> Any:
            try:
                return wait()
            except Exception as error:
                errors.append(error)
                return default

        return Work(lambda: swallowing(work.result), lambda: swallowing(work.block_current_stream))


class ProcessGroupDummy(ProcessGroup):
    """Sends nothing. Collectives end at once, with this rank's input in place of the others'."""

    def __init__(self, rank: int, world: int) -> None:
        world = _args.whole("world", world, 1, 2**31 - 1)
        super().__init__(_args.whole("rank", rank, 0, world - 1), world)
        self.configure_count = 0

    def configure(self, *args: Any, **kwargs: Any) -> None:
        self.configure_count += 1

    def _run(self, name: str, *args: Any) -> Work:
        rank, size = self.rank(), self.size()
        sources: list[torch.Tensor] = []
        match name:
            case "allgather" | "gather":
                sources = [own for outputs, own in zip(*args[:2], strict=False) for _ in outputs]
            case "allgather_into_tensor_coalesced":
                sources = [own.reshape(-1).repeat(size) for own in args[1]]
            case "reduce_scatter" | "scatter":
                sources = [shares[rank] for shares in args[1]]
            case "reduce_scatter_tensor_coalesced":
                sources = [whole.reshape(size, whole.numel() // size)[rank] for whole in args[1]]
            case "alltoall" | "alltoall_base":
                sources = tensors_in(args[1])
        with torch.no_grad():
            for output, source in zip(tensors_in(args[0]), sources, strict=False):
                output.copy_(source.reshape(output.shape))
        return Work.done(value_of(name, args))

    def getBackendName(self) -> str:
        return "ftrt-dummy"
