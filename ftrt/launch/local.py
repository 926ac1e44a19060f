"""Replicas as processes on this machine."""

import functools
import os
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ftrt import _hang, _imports, _marks, _net
from ftrt.launch import console, devices
from ftrt.launch.options import Care
from ftrt.launch.process import RankProcess
from ftrt.launch.supervisor import Attempt, Exit
from ftrt.launch.warm.spare import Spare

OnOutput = Callable[[int, int, int, bytes], None]
"""Takes the replica, the rank, `console.STDOUT` or `console.STDERR`, and one line."""


Places = dict[int, list[dict[str, str]]]
"""For each replica, the variables that tell each of its ranks on this machine where it stands."""


def places(replicas: list[int], ranks: int, node: int = 0, nodes: int = 1) -> Places:
    here = ranks // nodes
    shares = devices.share_out(replicas, here, node * here)
    for share in shares.values():
        for local_rank, place in enumerate(share):
            numbers = dict.fromkeys(("RANK", "ROLE_RANK"), node * here + local_rank)
            numbers |= dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), ranks)
            numbers |= {"LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": here}
            numbers |= {"GROUP_RANK": node, "GROUP_WORLD_SIZE": nodes}
            place |= {name: str(number) for name, number in numbers.items()}
    return shares


def reserve_port(host: str) -> tuple[socket.socket, dict[str, str]]:
    """For a replica's store. The socket keeps others off the port, yet lets rank 0 listen there."""
    holder = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    return holder, {"MASTER_ADDR": host, "MASTER_PORT": str(holder.getsockname()[1])}


@dataclass
class _Running:
    attempt: Attempt
    ranks: dict[int, RankProcess] = field(default_factory=dict)
    store_port: socket.socket | None = None


class LocalReplicas:
    poll_interval_s = 0.25

    def __init__(
        self,
        command: list[str],
        places: Places,
        folder: Path,
        care: Care,
        wake: Callable[[], None],
        on_output: OnOutput | None = None,
    ) -> None:
        self.folder, self.care = folder, care
        self._command, self._places, self._wake = command, places, wake
        self._on_output = on_output or self._label
        self._running: dict[int, _Running] = {}
        self._spares: dict[int, dict[int, Spare]] = {}

    def start(self, attempt: Attempt, variables: dict[str, str]) -> str:
        running = self._running[attempt.replica] = _Running(attempt)
        own = variables | self.care.variables() | {_marks.VARIABLE: str(attempt.stem(self.folder))}
        if "MASTER_PORT" not in variables:  # all its ranks are here
            running.store_port, store = reserve_port(_net.LOOPBACK)
            own |= store
        for place in self._places[attempt.replica]:
            rank = int(place["RANK"])
            running.ranks[rank] = self._start_rank(attempt.replica, rank, own | place)
        pids = ", ".join(str(process.pid) for process in running.ranks.values())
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
            codes = {rank: process.code for rank, process in ranks.items()}
            failed = [(ranks[rank].ended_at, rank, code) for rank, code in codes.items() if code]
            if not failed and None in codes.values():
                continue
            _, rank, code = min(failed, default=(0.0, min(ranks), 0))
            how = console.describe_exit(code) + self._in_rank(attempt.replica, rank, " in")
            self.cancel(attempt)
            marks = _marks.read(attempt.stem(self.folder))
            exits.append(Exit(attempt.replica, code, how).with_marks(marks))
        return exits

    def is_idle(self, attempt: Attempt) -> bool:
        frozen = any(p.is_frozen() for p in self._running[attempt.replica].ranks.values())
        return frozen and "left" not in _marks.read(attempt.stem(self.folder))

    def abort(self, attempt: Attempt) -> None:
        for process in self._running[attempt.replica].ranks.values():
            process.signal(_hang.SIGNAL)
            process.signal(signal.SIGCONT)

    def abort_all(self) -> None:
        for running in self._running.values():
            self.abort(running.attempt)

    def cancel(self, attempt: Attempt) -> None:
        running = self._running.pop(attempt.replica)
        for process in running.ranks.values():
            process.signal(signal.SIGKILL)
        for process in running.ranks.values():
            process.close()
        if running.store_port is not None:
            running.store_port.close()

    def pass_on(self, number: int) -> None:
        """The launcher is stopping: signal every rank, and keep no spare."""
        while self._spares:
            for spare in self._spares.popitem()[1].values():
                spare.close()
        for running in self._running.values():
            stem = running.attempt.stem(self.folder)
            needs_signal = number != signal.SIGTERM or _marks.prepare_sigterm(stem)
            for process in running.ranks.values():
                if needs_signal:
                    process.signal(number)
                process.signal(signal.SIGCONT)

    def stop(self, number: int, hurry: Callable[[], bool]) -> list[Exit]:
        """Pass a signal on to every rank, and kill those that outlast the grace."""
        self.pass_on(number)
        processes = [p for running in self._running.values() for p in running.ranks.values()]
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
        return f"replica {replica}{self._in_rank(replica, rank)}"

    def _in_rank(self, replica: int, rank: int, preposition: str = "") -> str:
        is_alone = self._places[replica][0]["WORLD_SIZE"] == "1"
        return "" if is_alone else f"{preposition} rank {rank}"
