"""Slurm's commands, kept from whatever in the environment would change what they do or print."""

import contextlib
import os
import re
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

from ftrt import _env, _net
from ftrt.errors import ConfigError
from ftrt.launch.supervisor import Attempt

NOT_PASSED_ON = ("FTRT_SECRET", "FTRT_HOST")
"""Slurm stores a job's environment, so the secret travels by file. A host is one machine's."""

_OPTIONS = re.compile(r"(SLURMD?|SRUN|SQUEUE|SINFO|SCANCEL)_\w+")
_TO_REACH_SLURM = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_UMASK")
_AGAINST_ONE_JOB_A_REPLICA = re.compile(
    r"SBATCH_(ARRAY_INX|CLUSTERS|DEBUG|DISTRIBUTION|ERROR|JOB_NAME|NO_KILL|OUTPUT|REQUEUE|SIGNAL|WAIT)"
)
_OF_AN_OUTER_JOB = re.compile(
    r"PMIX?_\w+|SBATCH_(CPU|MEM)_BIND\w*|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
    r"|ZE_AFFINITY_MASK|TMPDIR"
)
_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "SPECIAL_EXIT",
    "TIMEOUT",
}


class SlurmError(OSError):
    """A Slurm command failed."""


class SlurmJob(NamedTuple):
    id: str
    state: str
    reason: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED


def environment() -> dict[str, str]:
    """For Slurm's commands, and so for the replicas, which inherit sbatch's."""
    nested = "SLURM_JOB_ID" in os.environ
    return {
        name: value
        for name, value in os.environ.items()
        if name in _TO_REACH_SLURM
        or not (
            name in NOT_PASSED_ON
            or _OPTIONS.fullmatch(name)
            or _AGAINST_ONE_JOB_A_REPLICA.fullmatch(name)
            or (nested and _OF_AN_OUTER_JOB.fullmatch(name))
        )
    }


class Slurm:
    def __init__(self, cluster: str = "") -> None:
        """With no `cluster`, that of the environment or else the local one."""
        self.cluster = cluster or _env.text("SBATCH_CLUSTERS") or _env.text("SLURM_CLUSTERS") or ""

    def words(self, program: str, *arguments: str) -> list[str]:
        return [program, *([f"--clusters={self.cluster}"] if self.cluster else []), *arguments]

    def call(self, program: str, *arguments: str, script: str = "") -> list[str]:
        """The lines that it printed."""
        try:
            done = subprocess.run(
                self.words(program, *arguments),
                input=os.fsencode(script),
                capture_output=True,
                env=environment(),
                start_new_session=True,
                timeout=120,
            )
        except FileNotFoundError:
            raise ConfigError(f"{program} is not on the PATH: run this where Slurm is") from None
        except subprocess.TimeoutExpired:
            raise SlurmError(f"{program} gave no answer") from None
        except OSError as error:
            raise SlurmError(f"cannot run {program}: {error}") from None
        if done.returncode:
            reason = "; ".join(os.fsdecode(done.stderr).strip().splitlines())
            raise SlurmError(f"{program} failed: {reason}")
        lines = map(str.strip, os.fsdecode(done.stdout).splitlines())
        return [line for line in lines if line and not line.startswith("CLUSTER: ")]

    def jobs_of(self, tag: str) -> dict[Attempt, SlurmJob]:
        """The jobs that Slurm still remembers, of the launch that `tag` names."""
        return dict(self._listed(tag))

    def _listed(self, tag: str) -> Iterator[tuple[Attempt, SlurmJob]]:
        flags = ("--me", "--all", "--noheader", "--states=all", "--format=%i %T %j %r")
        for line in self.call("squeue", *flags):
            if found := re.fullmatch(rf"(\S+) (\S+) {re.escape(tag)}-(\d+)\.(\d+) (.*)", line):
                yield Attempt(int(found[3]), int(found[4])), SlurmJob(found[1], found[2], found[5])

    def cancel_all(self, tag: str) -> int:
        ids = [job.id for _, job in self._listed(tag) if not job.has_ended]
        if ids:
            self.call("scancel", *ids)
        return len(ids)

    def kill(self, *ids: str) -> None:
        """At once. A plain scancel sends SIGTERM, and gives the ranks Slurm's KillWait to drain."""
        with contextlib.suppress(SlurmError):  # srun may not have started its step, or have ended
            self.call("scancel", "--signal=KILL", *(f"{job}.0" for job in ids))
        self.call("scancel", *ids)

    def has_gpus(self, partitions: str | None) -> bool:
        """In one of these, which commas separate, or else in the default one."""
        for line in self.call("sinfo", "--all", "--noheader", "--format=%P %G"):
            name, _, resources = line.partition(" ")
            chosen = name.rstrip("*") in partitions.split(",") if partitions else "*" in name
            if chosen and names_gpus(resources):
                return True
        return False

    def host_that_nodes_reach(self) -> str:
        listing = self.call("sinfo", "--all", "--noheader", "--Node", "--Format=NodeAddr:255")
        nodes = dict.fromkeys(listing)
        for node in nodes:
            try:
                host = _net.route_to(node, "sinfo")
            except ConfigError:
                continue
            if not _net.is_loopback(host) or len(nodes) == 1:
                return host
        raise ConfigError("cannot tell how Slurm's nodes reach this machine: give --bind HOST:PORT")


def names_gpus(resources: str) -> bool:
    """Of a list such as `tmp:10G,gpu:a100:8` or `gres/gpu=1`."""
    return bool(re.search(r"(^|,|gres[/:])gpu\b", resources))
