"""A group that fails on demand, for tests."""

from typing import Any

import torch.distributed as dist

from ftrt.comm.work import Work
from ftrt.comm.wrappers import ProcessGroupWrapper


class FakeProcessGroupWrapper(ProcessGroupWrapper):
    def __init__(self, pg: dist.ProcessGroup) -> None:
        super().__init__(pg=pg)
        self._future_error: Exception | None = None

    def configure(self, *args: Any, **kwargs: Any) -> None:
        self._future_error = None
        super().configure(*args, **kwargs)

    def report_future_error(self, e: Exception) -> None:
        """Make the next allreduce raise `e` on this rank, after it has run on all."""
        self._future_error = e

    def _run(self, name: str, *args: Any) -> Work:
        work = super()._run(name, *args)
        if name != "allreduce" or self._future_error is None:
            return work
        error, self._future_error = self._future_error, None

        def finish() -> None:
            work.wait()
            raise error

        return Work(finish)
