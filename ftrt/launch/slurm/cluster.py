"""Replicas as Slurm jobs. A job's name says which attempt it is, so no job id has to be stored."""

import contextlib
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ftrt import _hang, _marks, _net
from ftrt.errors import ConfigError
from ftrt.launch import console
from ftrt.launch.options import Care
from ftrt.launch.supervisor import Attempt, Exit, back_off_s

_PASSED_ON = re.compile(r"(FTRT|TORCHFT|NCCL|GLOO)_\w*", re.ASCII)
_NOT_PASSED_ON = ("FTRT_SECRET", "FTRT_HOST")
_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
_FREE_PORT = "import socket; s = socket.socket(); s.bind(('', 0)); print(s.getsockname()[1])"
_AS_RANK = 'export RANK="$SLURM_PROCID" LOCAL_RANK="$SLURM_LOCALID" GROUP_RANK="$SLURM_NODEID"'


class SlurmError(OSError):
    """A Slurm command failed."""


class SlurmJob(NamedTuple):
    id: str
    state: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED


class _Refusal(NamedTuple):
    script: str
    tries: int
    retry_at: float


def call(*command: str, script: str = "") -> str:
    # Slurm stores a job's environment, so the secret travels by file.
    environment = {k: v for k, v in os.environ.items() if k not in _NOT_PASSED_ON}
    # These would hide jobs from the listing, and hidden jobs would be submitted again.
    environment = {k: v for k, v in environment.items() if not k.startswith("SQUEUE_")}
    try:
        done = subprocess.run(
            command,
            input=os.fsencode(script),
            capture_output=True,
            env=environment,
            start_new_session=True,
            timeout=120,
        )
    except FileNotFoundError:
        raise ConfigError(f"{command[0]} is not on the PATH: run this where Slurm is") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} gave no answer") from None
    except OSError as error:
        raise SlurmError(f"cannot run {command[0]}: {error}") from None
    if done.returncode:
        reason = "; ".join(os.fsdecode(done.stderr).strip().splitlines())
        raise SlurmError(f"{command[0]} failed: {reason}")
    return os.fsdecode(done.stdout)


def jobs_of(tag: str) -> dict[Attempt, SlurmJob]:
    """The jobs that Slurm still remembers, of the launch that `tag` names."""
    return dict(_listed(tag))


def _listed(tag: str) -> Iterator[tuple[Attempt, SlurmJob]]:
    listing = call("squeue", "--me", "--all", "--noheader", "--states=all", "--format=%i %T %j")
    for line in listing.splitlines():
        if found := re.fullmatch(rf"(\S+) (\S+) {re.escape(tag)}-(\d+)\.(\d+)", line.strip()):
            yield Attempt(int(found[3]), int(found[4])), SlurmJob(found[1], found[2])


def cancel_all(tag: str) -> int:
    ids = [job.id for _, job in _listed(tag) if not job.has_ended]
    if ids:
        call("scancel", *ids)
    return len(ids)


def kill(*ids: str) -> None:
    """At once. A plain scancel sends SIGTERM, and gives the ranks Slurm's KillWait to drain."""
    with contextlib.suppress(SlurmError):  # srun may not have started its step, or have ended
        call("scancel", "--signal=KILL", *(f"{job}.0" for job in ids))
    call("scancel", *ids)


def host_that_nodes_reach() -> str:
    listing = call("sinfo", "--noheader", "--Node", "--Format=NodeAddr:255")
    for node in dict.fromkeys(listing.split()):
        try:
            host = _net.route_to(node, "sinfo")
        except ConfigError:
            continue
        if not _net.is_loopback(host) or len(set(listing.split())) == 1:
            return host
    raise ConfigError("cannot tell how Slurm's nodes reach this machine: give --bind HOST:PORT")


@dataclass
class SlurmReplicas:
    tag: str
    command: list[str]
    workspace: Path
    folder: Path
    """Logs, exit statuses and the secret, on a file system that the nodes share."""
    nodes: int
    ranks_per_node: int
    gpus_per_node: int
    sbatch_options: list[str]
    has_secret: bool
    poll_interval_s: float
    care: Care

    def __post_init__(self) -> None:
        self._jobs: dict[Attempt, SlurmJob] = {}
        self._refused: dict[Attempt, _Refusal] = {}
        self._asking = console.Trouble("replicas count as alive until Slurm answers")
        self._reading = console.Trouble("how a replica ended is unknown until that can be read")

    def sbatch(self, attempt: Attempt) -> list[str]:
        log = str(self.folder).replace("%", "%%") + f"/replica_{attempt.replica}.{attempt.number}"
        return [
            "sbatch",
            "--parsable",
            "--no-requeue",
            f"--nodes={self.nodes}",
            f"--ntasks-per-node={self.ranks_per_node}",
            *([f"--gpus-per-node={self.gpus_per_node}"] if self.gpus_per_node else []),
            f"--signal=TERM@{math.ceil(self.care.grace_s)}",  # so long before the time limit
            f"--chdir={self.workspace}",
            f"--output={log}.%j.log",
            *self.sbatch_options,
            f"--job-name={self.tag}-{attempt.replica}.{attempt.number}",
        ]

    def script(self, attempt: Attempt, variables: dict[str, str]) -> str:
        exported = {
            name: value
            for name, value in sorted(os.environ.items())
            if _PASSED_ON.fullmatch(name) and name not in _NOT_PASSED_ON
        }
        exported |= variables | {
            _marks.VARIABLE: str(attempt.stem(self.folder)),
            **self.care.variables(),
            "PYTHONUNBUFFERED": "1",
            "WORLD_SIZE": str(self.nodes * self.ranks_per_node),
            "LOCAL_WORLD_SIZE": str(self.ranks_per_node),
            "GROUP_WORLD_SIZE": str(self.nodes),
        }
        lines = ["#!/bin/sh", *(f"export {k}={shlex.quote(v)}" for k, v in exported.items())]
        if self.has_secret:
            secret_file = shlex.quote(str(self.folder / "secret"))
            lines += [f'FTRT_SECRET="$(cat {secret_file})" || exit', "export FTRT_SECRET"]
        if self.nodes == 1:
            lines.append(f"MASTER_ADDR={_net.LOOPBACK}")
        else:  # this script and rank 0 both run on the job's first node
            lines.append(
                'MASTER_ADDR="$(sinfo --noheader --Node --nodes="$SLURMD_NODENAME" '
                "--Format=NodeAddr:255 | awk 'NR == 1 { print $1 }')\""
            )
        # With exec, because Slurm's cgroup tracking signals a task and not its children.
        rank = ["/bin/sh", "-c", f'{_AS_RANK}; exec "$@"', "rank", *self.command]
        lines += [
            f'MASTER_PORT="$({shlex.join([sys.executable, "-I", "-S", "-c", _FREE_PORT])})"',
            'export MASTER_ADDR MASTER_PORT JOB_ID="$SLURM_JOB_ID"',
            'if [ -n "$SLURM_CPUS_PER_TASK" ]; then',
            '    export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"',
            "fi",
            "trap : TERM",  # or the job would end before its ranks have drained
            f"srun --export=ALL --kill-on-bad-exit=1 --label {shlex.join(rank)}",
            "status=$?",
            f'echo "$status" > {shlex.quote(str(self._status_file(attempt)))}',
            'exit "$status"',
        ]
        return "\n".join(lines) + "\n"

    def start(self, attempt: Attempt, variables: dict[str, str]) -> str:
        # A record that could not be saved lags behind what an earlier launcher submitted.
        if any(a.replica == attempt.replica and a.number >= attempt.number for a in self._jobs):
            return "submitted before"
        try:
            return self._submit(attempt, self.script(attempt, variables), tries=1)
        except SlurmError as error:
            if attempt.number == 0:
                raise
            return f"not yet: {error}; trying again until Slurm takes it"

    def poll(self, attempts: list[Attempt]) -> list[Exit]:
        exits = []
        with self._asking.survived():
            self._jobs = jobs_of(self.tag)
            for attempt in self._jobs:  # a submission that failed may have gone through
                self._refused.pop(attempt, None)
            with self._reading.survived():
                submitted = [attempt for attempt in attempts if attempt not in self._refused]
                exits = [exit for attempt in submitted if (exit := self._exit_of(attempt))]
            self._submit_again()
        return exits

    def is_idle(self, attempt: Attempt) -> bool:
        job = self._jobs.get(attempt)
        if job is not None and job.state in ("PENDING", "SUSPENDED", "STOPPED"):
            with contextlib.suppress(OSError):
                return "left" not in _marks.read(attempt.stem(self.folder))
        return attempt in self._refused

    def abort(self, attempt: Attempt) -> None:
        if job := self._jobs.get(attempt):
            with contextlib.suppress(SlurmError):
                call("scancel", f"--signal={_hang.SIGNAL}", job.id)

    def cancel(self, attempt: Attempt) -> None:
        if self._refused.pop(attempt, None):
            return
        try:
            call("scancel", self._jobs[attempt].id)
        except SlurmError as error:
            console.say(f"warning: {error}")

    def stop(self, attempts: list[Attempt], hurry: Callable[[], bool]) -> list[Exit]:
        """Have the running replicas drain, and end all that outlast the grace."""
        deadline = time.monotonic() + self.care.grace_s
        self._refused.clear()
        self._jobs = jobs_of(self.tag)
        if others := [job for job in self._ids() if job not in self._ids("RUNNING")]:
            call("scancel", *others)
        running = [
            job.id
            for attempt, job in self._jobs.items()
            if job.state == "RUNNING" and _marks.prepare_sigterm(attempt.stem(self.folder))
        ]
        # It fails if one of them has just ended, and signals the rest all the same.
        with contextlib.suppress(SlurmError):
            if running:
                call("scancel", "--signal=TERM", *running)
        while self._ids() and time.monotonic() < deadline and not hurry():
            time.sleep(min(self.poll_interval_s, 0.5))
            with self._asking.survived():
                self._jobs = jobs_of(self.tag)
        if late := self._ids():
            kill(*late)
        killed = -signal.SIGKILL.value
        return [self._exit_of(a) or Exit(a.replica, killed, "was cancelled") for a in attempts]

    def _ids(self, state: str | None = None) -> list[str]:
        """Of the jobs that have not ended."""
        jobs = self._jobs.values()
        return [job.id for job in jobs if not job.has_ended and state in (None, job.state)]

    def _submit(self, attempt: Attempt, script: str, tries: int) -> str:
        try:
            answer = call(*self.sbatch(attempt), script=script)
        except SlurmError:
            self._refused[attempt] = _Refusal(script, tries, time.monotonic() + back_off_s(tries))
            raise
        self._refused.pop(attempt, None)
        return f"Slurm job {answer.strip().split(';')[0]}"

    def _submit_again(self) -> None:
        for attempt, refusal in list(self._refused.items()):
            if time.monotonic() >= refusal.retry_at:
                with contextlib.suppress(SlurmError):
                    place = self._submit(attempt, refusal.script, refusal.tries + 1)
                    console.say(f"Slurm has taken replica {attempt.replica} ({place})")

    def _status_file(self, attempt: Attempt) -> Path:
        return Path(f"{attempt.stem(self.folder)}.status")

    def _exit_of(self, attempt: Attempt) -> Exit | None:
        job = self._jobs.get(attempt)
        if job is not None and not job.has_ended:
            return None
        marks = _marks.read(attempt.stem(self.folder))  # first, as it also refreshes NFS's view
        return Exit(attempt.replica, *self._ending(attempt, job)).with_marks(marks)

    def _ending(self, attempt: Attempt, job: SlurmJob | None) -> tuple[int, str]:
        if job is not None and job.state not in ("COMPLETED", "FAILED"):
            return -signal.SIGTERM.value, f"ended as {job.state} (Slurm job {job.id})"
        try:  # Slurm forgets a job minutes after its end
            code = int(self._status_file(attempt).read_text())
        except (FileNotFoundError, ValueError):
            if job is None or job.state != "COMPLETED":
                return -signal.SIGKILL.value, "ended and left no exit status"
            code = 0
        if 128 < code < 128 + signal.NSIG:  # as srun reports a signal
            code = 128 - code
        return code, console.describe_exit(code)
