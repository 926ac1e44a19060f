"""A job as chaos sees it: who is alive, and how to kill them."""

import os
import random
from pathlib import Path

from ftrt.coord.net.admin import fetch_status, kill_replica
from ftrt.coord.status import ReplicaStatus, launch_of
from ftrt.errors import ConfigError
from ftrt.launch import sightings
from ftrt.launch.slurm.commands import Slurm, SlurmError
from ftrt.launch.slurm.record import Record, RecordFile

_TIMEOUT_S = 5.0


class Target:
    """Kills through the lighthouse."""

    pause_s = 0.05
    """Between looks for a victim."""

    def __init__(self, address: str, job: str | None) -> None:
        self.address = address
        self.job = job and launch_of(job)
        """None until the lighthouse shows a job, which from then on is the only one touched."""
        self.has_finished = False

    def look(self) -> list[ReplicaStatus]:
        """The job's living replicas, in order of name."""
        status = fetch_status(self.address, _TIMEOUT_S)
        living = [replica for replica in sightings.alive(status) if replica.can_kill]
        if self.job is None and living:
            jobs = sorted({launch_of(replica.job) for replica in living})
            if len(jobs) > 1:
                raise ConfigError(f"the lighthouse has the jobs {jobs}: choose one with --job")
            self.job = jobs[0]
        living = [replica for replica in living if launch_of(replica.job) == self.job]
        finished = {launch_of(job) for job in status.finished_jobs}
        self.has_finished = not living and self.job in finished
        return sorted(living, key=lambda replica: replica.replica_id)

    def lasting(self, holders: list[ReplicaStatus]) -> list[ReplicaStatus]:
        """Those that are sure not to be on their way out."""
        return holders

    def kill_one(self, candidates: list[ReplicaStatus], chance: random.Random) -> str:
        name = chance.choice(candidates).replica_id
        kill_replica(self.address, name, _TIMEOUT_S)
        return name

    def kill_all(self, living: list[ReplicaStatus], spared: str | None) -> list[str]:
        names = [replica.replica_id for replica in living if replica.replica_id != spared]
        for name in names:
            kill_replica(self.address, name, _TIMEOUT_S)
        return names


class SlurmTarget(Target):
    """Kills the Slurm jobs that one `ftrt slurm` submitted."""

    pause_s = 1.0

    def __init__(self, workspace: Path, name: str | None) -> None:
        record, folder = _find_record(workspace, name)
        if (folder / "secret").exists():
            os.environ["FTRT_SECRET"] = os.fsdecode((folder / "secret").read_bytes())
        super().__init__(record.lighthouse, record.ledger.name)
        self._slurm, self._tag = Slurm(record.cluster), record.tag

    def lasting(self, holders: list[ReplicaStatus]) -> list[ReplicaStatus]:
        # A cancelled replica that handles SIGTERM trains on until Slurm kills it.
        jobs = self._slurm.jobs_of(self._tag)
        states = {f"replica_{attempt.replica}": jobs[attempt].state for attempt in sorted(jobs)}
        if all(holder.replica_id in states for holder in holders):
            return [holder for holder in holders if states[holder.replica_id] == "RUNNING"]
        # With names of the script's own, any of them may be the one that is ending.
        found = list(states.values())
        return [] if "COMPLETING" in found or found.count("RUNNING") < len(holders) else holders

    def kill_one(self, candidates: list[ReplicaStatus], chance: random.Random) -> str:
        jobs = self._running()
        # A script may name its replicas otherwise. Any one can go: two or more are up to date.
        names = [c.replica_id for c in candidates if c.replica_id in jobs] or sorted(jobs)
        if not names:
            raise SlurmError(f"{self._tag} has no running Slurm job")
        name = chance.choice(names)
        self._slurm.kill(jobs[name])
        return f"{name} (Slurm job {jobs[name]})"

    def kill_all(self, living: list[ReplicaStatus], spared: str | None) -> list[str]:
        jobs = self._running()
        if spared is not None and jobs.pop(spared, None) is None:
            raise ConfigError(
                f"cannot tell which Slurm job runs {spared!r}, to spare it: leave out --slurm"
            )
        if jobs:
            self._slurm.kill(*jobs.values())
        return [f"{name} (Slurm job {jobs[name]})" for name in sorted(jobs)]

    def _running(self) -> dict[str, str]:
        return {
            f"replica_{attempt.replica}": job.id
            for attempt, job in self._slurm.jobs_of(self._tag).items()
            if job.state == "RUNNING"
        }


def _find_record(workspace: Path, name: str | None) -> tuple[Record, Path]:
    names = [name] if name else RecordFile.names(workspace)
    if len(names) > 1:
        raise ConfigError(f"{workspace} holds the jobs {names}: choose one with --name")
    for found in names:
        file = RecordFile(workspace, found)
        if record := file.load():
            return record, file.root / record.tag
    raise ConfigError(
        f"--slurm: {workspace} holds no unfinished job{f' named {name!r}' if name else ''}; "
        "give the --workspace-dir of `ftrt slurm`"
    )
