"""The Manager: the one object that a training script talks to."""

import atexit
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
from torch.distributed import ReduceOp
from torch.futures import Future

from ftrt import _args, _dialect, _env, _limits, _marks
from ftrt.ckpt import CheckpointTransport, HTTPTransport
from ftrt.comm import ProcessGroup
from ftrt.comm.default import default_group
from ftrt.comm.native import adapt
from ftrt.comm.work import Work
from ftrt.coord.messages import MAX_REPLICAS
from ftrt.errors import ConfigError, RuntimeTimeoutError, describe
from ftrt.telemetry import Telemetry
from ftrt.train.core.audit import AUDIT_EVERY
from ftrt.train.core.client import Client
from ftrt.train.core.connect import connect, job_name
from ftrt.train.core.inner_timeouts import InnerTimeouts
from ftrt.train.core.machine import Event
from ftrt.train.core.ranks import Ranks
from ftrt.train.core.registry import Load, Registry, Save
from ftrt.train.core.runtime import NO_STEP, Request, StepRuntime
from ftrt.train.core.settings import (
    Settings,
    WorldSizeMode,
    place_in_replica,
    replica_name,
)
from ftrt.train.core.sigterm import sigterm
from ftrt.train.core.watchdog import Watchdog
from ftrt.train.step import StepError

T = TypeVar("T")

_MINUTE = timedelta(seconds=60)


class Manager:
    """Agrees each step with the other replicas on who trains, heals, and commits.

    Every rank makes one. `state` names the objects that heal, such as
    `{"model": model, "optim": optim}`. docs/api.md describes the other arguments.
    """

    def __init__(
        self,
        pg: ProcessGroup | None = None,
        load_state_dict: Load | None = None,
        state_dict: Save | None = None,
        min_replica_size: int = 1,
        use_async_quorum: bool = True,
        timeout: timedelta = _MINUTE,
        quorum_timeout: timedelta = _MINUTE,
        connect_timeout: timedelta = _MINUTE,
        rank: int | None = None,
        world_size: int | None = None,
        world_size_mode: WorldSizeMode = WorldSizeMode.DYNAMIC,
        store_addr: str | None = None,
        store_port: int | None = None,
        lighthouse_addr: str | None = None,
        replica_id: str | None = None,
        port: int | None = None,
        hostname: str | None = None,
        heartbeat_interval: timedelta = timedelta(milliseconds=100),
        checkpoint_transport: CheckpointTransport[Any] | None = None,
        init_sync: bool = True,
        max_retries: int | None = None,
        quorum_retries: int = 0,
        *,
        state: Mapping[str, Any] | None = None,
        audit_every: int = AUDIT_EVERY,
    ) -> None:
        if not isinstance(world_size_mode, WorldSizeMode):
            raise ConfigError(f"world_size_mode must be a WorldSizeMode, not {world_size_mode!r}")
        _env.check_all()
        rank, world_size = place_in_replica(rank, world_size)
        retries = _args.whole("quorum_retries", quorum_retries, 0)
        if (overriding := _env.integer("FTRT_QUORUM_RETRIES")) is not None:
            retries = overriding
        quorum_timeout_s = _args.seconds(
            "quorum_timeout", quorum_timeout, "FTRT_QUORUM_TIMEOUT_SEC"
        )
        settings = self._settings = Settings(
            name=replica_name(replica_id),
            rank=rank,
            world_size=world_size,
            min_replica_size=_args.whole("min_replica_size", min_replica_size, 1, MAX_REPLICAS),
            spares=world_size_mode is WorldSizeMode.FIXED_WITH_SPARES,
            overlap=use_async_quorum,
            init_sync=init_sync,
            max_retries=None if max_retries is None else _args.whole("max_retries", max_retries, 0),
            timeout_s=_args.seconds("timeout", timeout, "FTRT_TIMEOUT_SEC"),
            quorum_timeout_s=min(quorum_timeout_s * (1 + retries), _limits.LONGEST_S),
            connect_timeout_s=_args.seconds(
                "connect_timeout", connect_timeout, "FTRT_CONNECT_TIMEOUT_SEC"
            ),
            heartbeat_interval_s=_args.seconds("heartbeat_interval", heartbeat_interval),
            lighthouse_address=_args.text("lighthouse_addr", lighthouse_addr, "FTRT_LIGHTHOUSE"),
            hostname=_args.text("hostname", hostname, "FTRT_HOST"),
            port=_args.port("port", port, "FTRT_MANAGER_PORT"),
            store_host=_args.text("store_addr", store_addr, "MASTER_ADDR"),
            store_port=_args.port(
                "store_port", None if store_port == 0 else store_port, "MASTER_PORT"
            ),
            store_prefix=replica_id or "",
            as_torchft=_dialect.as_torchft,
        )
        self._registry = Registry()
        if load_state_dict is not None or state_dict is not None:
            self.set_state_dict_fns(load_state_dict, state_dict)  # type: ignore[arg-type]
        self._registry.add_objects({} if state is None else state)
        audit_every = _args.whole("audit_every", audit_every, 0)
        if (overriding := _env.integer("FTRT_AUDIT_EVERY")) is not None:
            audit_every = overriding
        self._pid = os.getpid()
        self._wait_at_shutdown = True

        with ExitStack() as resources:
            limit = timedelta(seconds=settings.timeout_s)
            group = self._default_group(limit) if pg is None else adapt(pg)
            resources.callback(group.shutdown)
            transport = checkpoint_transport or HTTPTransport(limit, num_chunks=0)
            resources.callback(lambda: transport.shutdown(wait=self._wait_at_shutdown))
            link, name, host, store = connect(settings, resources)
            group.set_host(host)
            transport.set_host(host)
            telemetry = Telemetry(job_name() or _env.text("JOB_ID") or "", name, rank)
            resources.callback(telemetry.close)
            client = self._client = Client(settings, name, link, group, transport, telemetry)
            ranks = Ranks(rank, world_size, store, client.has_ended, client.raise_if_ended)
            resources.callback(ranks.close)
            self.ftrt_runtime = StepRuntime(self._client, ranks, self._registry, audit_every)
            """Private to ftrt: its wrappers reach the step through this."""
            resources.callback(self.ftrt_runtime.close)
            if world_size > 1:
                self.ftrt_runtime.add(InnerTimeouts(settings, link))
            resources.callback(Watchdog(client, self.ftrt_runtime.is_in_step).close)
            self._resources: ExitStack | None = resources.pop_all()
        atexit.register(self._at_exit)
        # A multiprocessing child runs these, and not atexit.
        self._finalizer = multiprocessing.util.Finalize(None, self._at_exit, exitpriority=100)

    def _default_group(self, timeout: timedelta) -> ProcessGroup:
        parameter = next(self._registry.parameters(), None)
        return default_group(None if parameter is None else parameter.device, timeout)

    # State.

    def register_state_dict_fn(self, key: str, load_state_dict: Load, state_dict: Save) -> None:
        """Have more state heal. Every replica registers the same keys."""
        self._registry.add(key, load_state_dict, state_dict)

    def set_state_dict_fns(self, load_state_dict: Load, state_dict: Save) -> None:
        """Set or replace the pair of functions that the constructor takes."""
        self._registry.add("default", load_state_dict, state_dict, replace=True)

    def disallow_state_dict_read(self) -> None:
        """Wait for an export in progress, and hold off others until `allow_state_dict_read`."""
        self._registry.forbid_reads()

    def allow_state_dict_read(self) -> None:
        self._registry.allow_reads()

    def state_dict(self) -> dict[str, int]:
        """The manager's own part of a checkpoint."""
        version = self._client.rank.version
        return {
            "step": version.step,
            "batches_committed": self._client.batches_committed,
            "history": version.history,
        }

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        numbers = {key: int(state_dict[key]) for key in _OWN_STATE if key in state_dict}
        for key in _OWN_STATE:
            if not 0 <= numbers.get(key, 0 if key == "history" else -1) < 2**63:
                raise ConfigError(f"the manager's state needs {key!r}, a number of at least 0")
        with self._client.link as rank:
            rank.load(numbers["step"], numbers.get("history"))
        self._client.batches_committed = numbers["batches_committed"]
        self._registry.scalers.forget()

    # A step.

    def start_quorum(
        self, allow_heal: bool = True, shrink_only: bool = False, timeout: timedelta | None = None
    ) -> None:
        """Begin a step; with a wrapped model, have its next forward pass begin one.

        It blocks only if state may have to move. Repeats within a step are ignored.
        """
        timeout_s = None if timeout is None else _args.seconds("timeout", timeout)
        self.ftrt_runtime.request(Request(allow_heal, shrink_only, timeout_s))

    def wait_quorum(self) -> None:
        """Wait until the step's quorum is known and its process group is ready."""
        runtime = self.ftrt_runtime
        if (attempt := runtime.joined()) is None:
            raise RuntimeError(NO_STEP)
        if attempt.committed is not None and runtime.gradients is not None:
            runtime.warn_once(
                "wait_quorum() began no step, so num_participants() and the like still describe "
                "the last one: call start_quorum() or the optimizer's zero_grad() first"
            )

    def allreduce(
        self, tensor: torch.Tensor, should_quantize: bool = False, reduce_op: Any = ReduceOp.AVG
    ) -> Work:
        """Reduce `tensor` in place over the contributors. A failure drops the step, not raises."""
        return self.ftrt_runtime.allreduce(tensor, reduce_op, should_quantize)

    def should_commit(self, timeout: timedelta | None = None) -> bool:
        """Wait for the step's work, and vote. Step the optimizer if and only if this is True."""
        timeout_s = None if timeout is None else _args.seconds("timeout", timeout)
        return self.ftrt_runtime.vote(timeout_s)

    def report_error(self, e: Exception) -> None:
        """Drop the step."""
        self.ftrt_runtime.report(e)

    def errored(self) -> StepError | None:
        """What has gone wrong in this step, with the cause as `original_exception`."""
        return self.ftrt_runtime.error()

    def wrap_future(
        self, fut: Future[T], default: T, timeout: timedelta | None = None
    ) -> Future[T]:
        """A future that gives `default`, and drops the step, if `fut` fails or times out."""
        timeout_s = (
            self._settings.timeout_s if timeout is None else _args.seconds("timeout", timeout)
        )
        attempt, deadline = self.ftrt_runtime.for_work(Event.FUTURE), time.monotonic() + timeout_s
        done = threading.Event()
        fut.add_done_callback(lambda _: done.set())

        def finish() -> T:
            try:
                while not done.wait(min(0.05, deadline - time.monotonic())):
                    if attempt.failed:
                        return default
                    if time.monotonic() >= deadline:
                        raise RuntimeTimeoutError(f"a future took over {timeout_s:g} s")
                return fut.wait()
            except Exception as error:
                attempt.report(error)
                return default

        return attempt.track(Work(finish, report=attempt.report)).get_future()

    def once(self, fn: Callable[[], object]) -> None:
        """Between steps, in every rank: one replica runs `fn`, and if it fails the next does."""
        if not callable(fn):
            raise ConfigError(f"once needs a function to call, not {type(fn).__name__}")

        def work(parts: list[int]) -> list[None]:
            fn()
            return [None]

        self.ftrt_runtime.interlude("once()", fn, 1, work, lambda results: "", exclusive=True)

    # Questions.

    def current_step(self) -> int:
        """How many steps have been committed."""
        return self.ftrt_runtime.current_step()

    def batches_committed(self) -> int:
        """The committed steps' contributors, added up."""
        return self._client.batches_committed

    def num_participants(self) -> int:
        """How many replicas contribute to this step; 0 before the first."""
        attempt = self.ftrt_runtime.joined()
        return attempt.contributors if attempt else 0

    def participating_rank(self) -> int | None:
        """This replica's index among the contributors, or None if it is not one."""
        return self.ftrt_runtime.participating_rank()

    def is_participating(self) -> bool:
        attempt = self.ftrt_runtime.joined()
        return attempt is not None and attempt.contributor is not None

    # The end.

    def drain(self) -> None:
        """Leave without ending the job: the next step's beginning raises `SystemExit(143)`."""
        self.ftrt_runtime.drainer.request()

    def shutdown(self, wait: bool = True) -> None:
        """Leave the job. While an exception is being handled, that counts as a failure."""
        if sigterm.in_handler:  # the step may be half applied
            self.drain()
        else:
            self._shutdown(sys.exception(), wait)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        bare = self.ftrt_runtime.gradients is None
        if bare and isinstance(error, RuntimeError) and "by an inplace operation" in str(error):
            error.add_note(_HEALED_UNDER_A_PASS)
        self._shutdown(error, wait=True)

    def _at_exit(self) -> None:
        with suppress(SystemExit):  # too late to change the exit status
            self._shutdown(sys.exception() or getattr(sys, "last_value", None), wait=True)

    def _shutdown(self, error: BaseException | None, wait: bool) -> None:
        resources, self._resources = self._resources, None
        if resources is None or os.getpid() != self._pid:
            return
        atexit.unregister(self._at_exit)
        self._finalizer.cancel()
        self._wait_at_shutdown = wait
        clean = error is None or (isinstance(error, SystemExit) and not error.code)
        runtime, client = self.ftrt_runtime, self._client
        if error is not None and error is runtime.halted_by:
            _marks.put("bad_batch")
        with resources:
            try:
                if error is None or isinstance(error, SystemExit):
                    runtime.finish(clean)
            finally:
                cause = None if clean or error is None else describe(error)
                client.leave(cause, runtime.past_end_of_data)
            if runtime.drained and error is None and sigterm.raised:
                raise sigterm.raised
            if isinstance(error, RuntimeError) and not client.rank.roster:
                client.raise_if_finished()  # this rank came too late, and its rank 0 has exited


_HEALED_UNDER_A_PASS = (
    "ftrt: with no wrapped model, a heal or a resume loads weights in zero_grad() or "
    "start_quorum(). If the forward pass comes before that call, move the call ahead of it, or "
    "wrap the model in ftrt.DistributedDataParallel"
)
_OWN_STATE = ("step", "batches_committed", "history")
