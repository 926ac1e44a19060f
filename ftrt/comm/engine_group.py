"""The group that all real back ends share: a new generation for every membership."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from ftrt import _args
from ftrt.comm.generation import Aborted, Configuration, Engine, Generation
from ftrt.comm.group import ProcessGroup
from ftrt.comm.sequence import Sequence
from ftrt.comm.store import split_store_address
from ftrt.comm.work import Work
from ftrt.errors import ConfigError


class EngineGroup(ProcessGroup):
    """A group that makes a new engine for every membership."""

    _generation: Generation | None = None

    def __init__(self, timeout: timedelta | float = timedelta(seconds=60)) -> None:
        super().__init__()
        self._timeout_seconds = _args.seconds("timeout", timeout)
        self._host: str | None = None
        self._sequence = Sequence()
        self._newest: Generation | None = None  # becomes `_generation` once the last is at rest
        self._shut_down = False

    def _new_engine(self, configuration: Configuration) -> Engine:
        raise NotImplementedError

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
        split_store_address(store_addr)
        if not 0 <= rank < world_size:
            raise ConfigError(f"rank {rank} is not in a group of world_size {world_size}")
        configuration = Configuration(
            *(store_addr, replica_id, rank, world_size, quorum_id),
            *(group_rank, group_world_size, global_ranks, self._host, self._timeout_seconds),
        )
        self._shut_down = False
        self._newest = generation = Generation(self._new_engine(configuration))
        self._retire(self._generation, "the group was reconfigured")
        self._generation, self._sequence = generation, Sequence()
        self._rank, self._size = rank, world_size
        self._connect(generation.connect)

    def _connect(self, connect: Callable[[float], None]) -> None:
        connect(self._timeout_seconds)

    def _retire(self, generation: Generation | None, reason: str) -> None:
        sequence = self._sequence
        if generation is not None:
            generation.retire(reason)
            sequence.close(generation.error or Aborted(reason))

    def _run(self, name: str, *args: Any) -> Work:
        if (generation := self._generation) is None:
            return self._run_unconfigured(name, args)
        own = 0.0 if name in ("send", "recv") else args[-1].timeout.total_seconds()
        seconds = _args.seconds("timeout", own) if own > 0 else self._timeout_seconds
        return self._sequence.issue(lambda: generation.launch(name, args, seconds), args)

    def _run_unconfigured(self, name: str, args: tuple[Any, ...]) -> Work:
        raise RuntimeError(f"call configure() on {self!r} before {name}")

    def _run_in_order(self, job: Callable[[], Any], device: torch.device | None = None) -> Work:
        future = self._sequence.run(job)

        def finish() -> Any:
            try:
                future.exception()
            except BaseException:  # Ctrl-C: the job must not go on writing
                self.abort()
                raise
            return future.result()

        return Work(finish, device=device)

    def _needs_confirming(self) -> bool:
        return (generation := self._generation) is not None and generation.needs_confirming

    def _confirm(self) -> None:
        if (generation := self._generation) is not None and generation.needs_confirming:
            self._sequence.wait_for_jobs()
            generation.confirm(self._rank, self._size, self._timeout_seconds)

    def _explain_abort(self, cause: str) -> None:
        if (generation := self._newest) is not None:
            generation.abort_cause = generation.abort_cause or cause

    def abort(self, errored: bool = True) -> None:
        sequence, current, newest = self._sequence, self._generation, self._newest
        # A job that fails because `configure` ended its generation must spare the next.
        for generation in (current, None if sequence.is_caller() else newest):
            if generation is not None:
                generation.poll()
                why = f": {generation.abort_cause}" if generation.abort_cause else ""
                generation.abort(Aborted(f"the process group was aborted{why}"))
        if current is not None and current.error is not None:
            sequence.close(current.error)

    def errored(self) -> Exception | None:
        if (generation := self._generation) is None:
            return None
        generation.poll()
        return generation.error

    def shutdown(self) -> None:
        self._shut_down = True
        for generation in (self._generation, self._newest):
            self._retire(generation, "the process group was shut down")

    def set_timeout(self, timeout: timedelta | float) -> None:
        self._timeout_seconds = _args.seconds("timeout", timeout)

    def set_host(self, host: str) -> None:
        self._host = host

    def __del__(self) -> None:
        if self._generation is not None:
            self._generation.orphaned = True
