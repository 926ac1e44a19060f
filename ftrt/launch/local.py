"""Replicas as processes on this machine."""

import functools
import os
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ftrt import _hang, _imports, _marks, _net
from ftrt.launch import console, devices
from ftrt.launch.options import Care
from ftrt.launch.process import RankProcess
from ftrt.launch.supervisor import Attempt, Exit
from ftrt.launch.warm.spare import Spare

OnOutput = Callable[[int, int, int, bytes], None]
"""Takes the replica, the rank, `console.STDOUT` or `console.STDERR`, and one line."""


@dataclass
class _Running:
    attempt: Attempt
    ranks: list[RankProcess]
    store_port: socket.socket


class LocalReplicas:
    poll_interval_s = 0.25

    def __init__(
        self,
        command: list[str],
        indices: list[int],
        ranks: int,
        scratch: Path,
        care: Care,
        wake: Callable[[], None],
        on_output: OnOutput | None = None,
    ) -> None:
        self._command = command
        self._ranks = ranks
        self.folder = scratch
        self.care = care
        self._wake = wake
        self._on_output = on_output or self._label
        self._shares = devices.share_out(indices, ranks)
        self._running: dict[int, _Running] = {}
        self._spares: dict[int, dict[int, Spare]] = {}

    def start(self, attempt: Attempt, variables: dict[str, str]) -> str:
        holder, port = _reserve_port()
        running = self._running[attempt.replica] = _Running(attempt, [], holder)
        own = variables | {
            _marks.VARIABLE: str(attempt.stem(self.folder)),
            **self.care.variables(),
            "MASTER_ADDR": _net.LOOPBACK,
            "MASTER_PORT": str(port),
            "GROUP_RANK": "0",
            "GROUP_WORLD_SIZE": "1",
        }
        for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"):
            own[name] = str(self._ranks)
        for rank, share in enumerate(self._shares[attempt.replica]):
            place = dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))
            running.ranks.append(self._start_rank(attempt.replica, rank, own | share | place))
        pids = ", ".join(str(process.pid) for process in running.ranks)
        return f"pid {pids}" + (", warm" if self._is_warm(attempt.replica) else "")

    def _start_rank(self, replica: int, rank: int, variables: dict[str, str]) -> RankProcess:
        output = functools.partial(self._on_output, replica, rank)
        start = functools.partial(
            RankProcess,
            self._command,
            on_stdout=functools.partial(output, console.STDOUT),
            on_stderr=functools.partial(output, console.STDERR),
            on_exit=self._wake,
        )
        environment = {"PYTHONUNBUFFERED": "1"} | os.environ | variables
        # Under an outer torchrun this would send the ranks to a store that nobody hosts.
        environment.pop("TORCHELASTIC_USE_AGENT_STORE", None)
        environment.pop(_imports.VARIABLE, None)
        if not self.care.warm:
            return start(environment)
        spares = self._spares.setdefault(replica, {})
        if rank not in spares:
            listing = self.folder / f"imports_{replica}.{rank}"
            spares[rank] = Spare(self._name(replica, rank), self._command, environment, listing)
        if (spare := spares[rank]).is_ready:
            try:
                return start(variables, fork=spare.fork)
            except OSError:
                spare.close()
        return start(environment | {_imports.VARIABLE: str(spare.listing)})

    def _is_warm(self, replica: int) -> bool:
        return self.care.warm and all(spare.is_ready for spare in self._spares[replica].values())

    def _tend_spares(self) -> None:
        for replica, spares in self._spares.items():
            was_warm = self._is_warm(replica)
            for spare in spares.values():
                spare.tend()
            if self._is_warm(replica) and not was_warm:
                console.say(f"replica {replica} is ready for warm restarts")

    def poll(self, attempts: list[Attempt]) -> list[Exit]:
        self._tend_spares()
        exits = []
        for attempt in attempts:
            ranks = self._running[attempt.replica].ranks
            codes = [process.code for process in ranks]
            failed = [(ranks[rank].ended_at, rank, code) for rank, code in enumerate(codes) if code]
            if not failed and None in codes:
                continue
            _, rank, code = min(failed, default=(0.0, 0, 0))
            how = console.describe_exit(code) + (f" in rank {rank}" if len(ranks) > 1 else "")
            self.cancel(attempt)
            marks = _marks.read(attempt.stem(self.folder))
            exits.append(Exit(attempt.replica, code, how).with_marks(marks))
        return exits

    def is_idle(self, attempt: Attempt) -> bool:
        frozen = any(process.is_frozen() for process in self._running[attempt.replica].ranks)
        return frozen and "left" not in _marks.read(attempt.stem(self.folder))

    def abort(self, attempt: Attempt) -> None:
        for process in self._running[attempt.replica].ranks:
            process.signal(_hang.SIGNAL)
            process.signal(signal.SIGCONT)

    def cancel(self, attempt: Attempt) -> None:
        running = self._running.pop(attempt.replica)
        for process in running.ranks:
            process.signal(signal.SIGKILL)
        for process in running.ranks:
            process.close()
        running.store_port.close()

    def stop(self, number: int, hurry: Callable[[], bool]) -> list[Exit]:
        """Pass a signal on to every rank, and kill those that outlast the grace."""
        while self._spares:
            for spare in self._spares.popitem()[1].values():
                spare.close()
        processes = [process for running in self._running.values() for process in running.ranks]
        for running in self._running.values():
            stem = running.attempt.stem(self.folder)
            needs_signal = number != signal.SIGTERM or _marks.prepare_sigterm(stem)
            for process in running.ranks:
                if needs_signal:
                    process.signal(number)
                process.signal(signal.SIGCONT)
        deadline = time.monotonic() + self.care.grace_s
        while any(p.code is None for p in processes) and time.monotonic() < deadline:
            if hurry():
                break
            time.sleep(0.01)
        exits = self.poll([running.attempt for running in self._running.values()])
        for running in list(self._running.values()):
            self.cancel(running.attempt)
            exits.append(Exit.killed(running.attempt.replica))
        return exits

    def _label(self, replica: int, rank: int, descriptor: int, line: bytes) -> None:
        console.write(descriptor, f"[{self._name(replica, rank)}] ".encode() + line)

    def _name(self, replica: int, rank: int) -> str:
        return f"replica {replica} rank {rank}" if self._ranks > 1 else f"replica {replica}"


def _reserve_port() -> tuple[socket.socket, int]:
    """A free port. The socket keeps others off it, yet lets the replica listen there."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((_net.LOOPBACK, 0))
    port = holder.getsockname()[1]
    return holder, port
