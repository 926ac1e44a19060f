"""Replicas as Slurm jobs. A job's name says which attempt it is, so no job id has to be stored."""

import contextlib
import os
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from ftrt import _hang, _marks
from ftrt.launch import console
from ftrt.launch.slurm import handover
from ftrt.launch.slurm.batch import Batch
from ftrt.launch.slurm.commands import Slurm, SlurmError, SlurmJob
from ftrt.launch.slurm.pace import Pace
from ftrt.launch.supervisor import Attempt, Exit, back_off_s

_WARM_POLL_S = 0.2
_COMPLETING_S = 3.0
"""How long Slurm gets to say how a job ended, once its script has."""
_ORDINARY_WAITS = ("None", "Priority", "Resources", "Prolog", "Cleaning")
_ORDINARY_WAIT_S = 30.0


class _Refusal(NamedTuple):
    script: str
    tries: int
    retry_at: float


class SlurmReplicas:
    def __init__(
        self,
        slurm: Slurm,
        batch: Batch,
        excluded: list[str],
        poll_s: float,
        count_alive: Callable[[], int],
    ) -> None:
        """It adds the nodes of retired replicas to `excluded`."""
        self.folder, self.care = batch.folder, batch.care
        self.poll_interval_s = min(poll_s, _WARM_POLL_S) if self.care.warm else poll_s
        self._slurm, self._batch, self._excluded = slurm, batch, excluded
        self._count_alive = count_alive
        self._pace = Pace(poll_s)
        self._jobs: dict[Attempt, SlurmJob] = {}
        self._since: dict[SlurmJob, float] = {}
        """When each job was first seen as it is now."""
        self._explained: set[SlurmJob] = set()
        self._hosts: dict[Attempt, Attempt] = {}
        self._refused: dict[Attempt, _Refusal] = {}
        self._asking = console.Trouble("replicas count as alive until Slurm answers")
        self._reading = console.Trouble("how a replica ended is unknown until that can be read")

    def start(self, attempt: Attempt, variables: dict[str, str]) -> str:
        # A record that could not be saved lags behind what an earlier launcher submitted.
        if any(a.replica == attempt.replica and a.number >= attempt.number for a in self._jobs):
            return "submitted before"
        if job := self._hand_over(attempt, variables):
            return f"in place, in Slurm job {job.id}"
        try:
            return self._submit(attempt, self._batch.script(attempt, variables), tries=1)
        except SlurmError as error:
            if attempt.number == 0:
                raise
            return f"not yet: {error}; trying again until Slurm takes it"

    def poll(self, attempts: list[Attempt]) -> list[Exit]:
        written: set[str] = set()
        with contextlib.suppress(OSError):
            written = {n for n in os.listdir(self.folder) if n.endswith((".status", ".ended"))}
        is_fresh = False
        if self._pace.is_due((attempts, written, self._count_alive())):
            with self._asking.survived():
                self._list()
                is_fresh = True
        exits = []
        with self._reading.survived():
            for attempt in attempts:
                if self._batch.file(attempt, "ended").name in written:
                    marks = _marks.read(attempt.stem(self.folder))
                    exits.append(handover.offered(self.folder, attempt).with_marks(marks))
                elif is_fresh and attempt not in self._refused and (exit := self._exit_of(attempt)):
                    exits.append(exit)
        if is_fresh:
            self._explain_waits()
            self._submit_again()
        return exits

    def is_idle(self, attempt: Attempt) -> bool:
        with contextlib.suppress(OSError):
            job = self._job(attempt)
            if job is not None and job.state in ("PENDING", "SUSPENDED", "STOPPED"):
                return "left" not in _marks.read(attempt.stem(self.folder))
        return attempt in self._refused

    def abort(self, attempt: Attempt) -> None:
        with contextlib.suppress(OSError):
            if job := self._job(attempt):
                self._slurm.call("scancel", f"--signal={_hang.SIGNAL}", job.id)

    def cancel(self, attempt: Attempt) -> None:
        try:
            if not self._refused.pop(attempt, None) and (job := self._job(attempt)):
                self._slurm.call("scancel", job.id)
        except OSError as error:
            console.say(f"warning: {error}")

    def stop(self, attempts: list[Attempt], hurry: Callable[[], bool]) -> list[Exit]:
        """Have the running replicas drain, and end all that outlast the grace."""
        deadline = time.monotonic() + self.care.grace_s
        self._refused.clear()
        self._list()
        if others := [job for job in self._ids() if job not in self._ids("RUNNING")]:
            self._slurm.call("scancel", *others)
        current = {self._host(attempt): attempt for attempt in attempts}
        running = [
            job.id
            for host, job in self._jobs.items()
            if job.state == "RUNNING"
            and _marks.prepare_sigterm(current.get(host, host).stem(self.folder))
        ]
        # It fails if one of them has just ended, and signals the rest all the same.
        with contextlib.suppress(SlurmError):
            if running:
                self._slurm.call("scancel", "--signal=TERM", *running)
        while self._ids() and time.monotonic() < deadline and not hurry():
            time.sleep(min(self._pace.shortest_s, 0.5))
            with self._asking.survived():
                self._list()
        if late := self._ids():
            self._slurm.kill(*late)
        return [self._exit_of(a) or Exit.killed(a.replica, "was cancelled") for a in attempts]

    def _list(self) -> None:
        self._jobs, now = self._slurm.jobs_of(self._batch.tag), time.monotonic()
        self._since = {job: self._since.get(job, now) for job in self._jobs.values()}
        for attempt in self._jobs:  # a submission that failed may have gone through
            self._refused.pop(attempt, None)

    def _ids(self, state: str | None = None) -> list[str]:
        """Of the jobs that have not ended."""
        jobs = self._jobs.values()
        return [job.id for job in jobs if not job.has_ended and state in (None, job.state)]

    def _host(self, attempt: Attempt) -> Attempt:
        """The attempt that was submitted for the job which runs this one."""
        host = attempt
        while host not in self._hosts and handover.ordered(self.folder, host) is not None:
            host = host._replace(number=host.number - 1)
        self._hosts[attempt] = self._hosts.get(host, host)
        return self._hosts[attempt]

    def _job(self, attempt: Attempt) -> SlurmJob | None:
        return self._jobs.get(self._host(attempt))

    def _hand_over(self, attempt: Attempt, variables: dict[str, str]) -> SlurmJob | None:
        """Give the attempt to the job of the last one, if that is waiting for it."""
        last = attempt._replace(number=attempt.number - 1)
        with contextlib.suppress(OSError):
            job = self._job(last) if self._batch.file(last, "ended").exists() else None
            if job and not job.has_ended:
                handover.settle(self.folder, attempt, variables)
            if job and handover.ordered(self.folder, attempt) is not None:
                return job
        return None

    def _explain_waits(self) -> None:
        for attempt, job in self._jobs.items():
            if job.state != "PENDING" or job in self._explained:
                continue
            news = f"replica {attempt.replica} waits in the queue (Slurm job {job.id}): "
            if job.reason not in _ORDINARY_WAITS:
                reason = console.printable(job.reason)
                console.say(f"warning: {news}{reason}. It cannot start until that changes")
            elif time.monotonic() - self._since[job] >= _ORDINARY_WAIT_S:
                console.say(news + job.reason)
            else:
                continue
            self._explained.add(job)

    def _submit(self, attempt: Attempt, script: str, tries: int) -> str:
        try:
            options = self._batch.options(attempt, self._excluded)
            answer = self._slurm.call("sbatch", *options, script=script) or ["?"]
        except SlurmError:
            self._refused[attempt] = _Refusal(script, tries, time.monotonic() + back_off_s(tries))
            raise
        self._refused.pop(attempt, None)
        return f"Slurm job {answer[-1].split(';')[0]}"  # a site's filter may print before it

    def _submit_again(self) -> None:
        for attempt, refusal in list(self._refused.items()):
            if time.monotonic() >= refusal.retry_at:
                with contextlib.suppress(SlurmError):
                    place = self._submit(attempt, refusal.script, refusal.tries + 1)
                    console.say(f"Slurm has taken replica {attempt.replica} ({place})")

    def _exit_of(self, attempt: Attempt) -> Exit | None:
        host = self._host(attempt)
        job = self._jobs.get(host)
        if job is not None and not (job.has_ended or self._is_stuck_completing(host, job)):
            return None
        marks = _marks.read(attempt.stem(self.folder))  # first, as it also refreshes NFS's view
        exit = Exit(attempt.replica, *self._ending(host, job)).with_marks(marks)
        if exit.retired:
            self._exclude(host)
        return exit

    def _is_stuck_completing(self, host: Attempt, job: SlurmJob) -> bool:
        """A slow epilog or a sick node keeps a job there. So do ranks that are draining."""
        if job.state != "COMPLETING":
            return False
        has_exited = self._batch.file(host, "status").exists()
        limit_s = _COMPLETING_S + (0 if has_exited else self.care.grace_s)
        return time.monotonic() - self._since[job] >= limit_s

    def _ending(self, host: Attempt, job: SlurmJob | None) -> tuple[int, str]:
        if job is not None and job.state not in ("COMPLETED", "FAILED", "COMPLETING"):
            return -signal.SIGTERM.value, f"ended as {job.state} (Slurm job {job.id})"
        is_known = job is not None and job.has_ended  # Slurm forgets a job minutes after its end
        if not is_known and self._batch.file(host, "terminated").exists():
            return -signal.SIGTERM.value, "was ended by Slurm"
        try:
            code = int(self._batch.file(host, "status").read_text())
        except (FileNotFoundError, ValueError):
            if job is None or job.state != "COMPLETED":
                return -signal.SIGKILL.value, "ended and left no exit status"
            code = 0
        if 128 < code < 128 + signal.NSIG:  # as srun reports a signal
            code = 128 - code
        return code, console.describe_exit(code)

    def _exclude(self, host: Attempt) -> None:
        with contextlib.suppress(FileNotFoundError):
            nodes = self._batch.file(host, "nodes").read_text().strip()
            if nodes and nodes not in self._excluded:
                self._excluded.append(nodes)
                console.say(f"excluding {console.printable(nodes)} from now on")
