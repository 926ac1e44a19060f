"""A real Slurm on loopback, run from a scratch folder. Its two working nodes are this machine."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from ftrt import _net
from tests.support.waiting import wait_until

NODES = ("first", "second")
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.socket
SlurmUser=root
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=10
WaitTime=1
Epilog={folder}/epilog
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
NodeName=first NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=8
NodeName=second NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=8
NodeName=off NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[3]} Gres=gpu:2 State=DOWN
PartitionName=main Nodes=first,second Default=YES State=UP MaxTime=600
PartitionName=urgent Nodes=first,second PriorityTier=9 State=UP
PartitionName=accelerated Nodes=off Hidden=YES State=UP
"""


class Cluster:
    def __init__(self, folder):
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}
        self.slow_epilog = folder / "slow"
        """While this file exists, a job that has ended stays COMPLETING."""

    def call(self, *command):
        done = subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True)
        return done.stdout

    def queue(self):
        """The id and state of each job that has not ended, by name."""
        lines = self.call("squeue", "--noheader", "--format=%j %i %T").splitlines()
        return {name: (job, state) for name, job, state in map(str.split, lines)}

    def empty(self):
        if jobs := [job for job, _ in self.queue().values()]:
            self.call("scancel", *jobs)
        wait_until(lambda: not self.queue(), 30, "an empty queue")


def _loopback_host():
    """Slurm binds what its host's name resolves to: that name, and a prefix that makes it so."""
    with contextlib.suppress(OSError):
        if socket.gethostbyname(socket.gethostname()) == _net.LOOPBACK:
            return socket.gethostname().split(".")[0], []
    prefix = ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("Slurm cannot be kept on loopback: the host's name resolves elsewhere")
    return "localhost", prefix


@contextlib.contextmanager
def running():
    search = os.environ["PATH"] + ":/usr/sbin"
    programs = {n: shutil.which(n, path=search) for n in ("munged", "slurmctld", "slurmd", "srun")}
    if missing := [name for name, found in programs.items() if found is None]:
        pytest.skip(f"Slurm is not installed: no {', '.join(missing)}")
    if os.geteuid() != 0:
        pytest.skip("a Slurm of the tests' own needs root")
    host, prefix = _loopback_host()
    with contextlib.ExitStack() as stack:
        # Not under pytest's folder: a socket's path is limited, and munged wants it open to all.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        folder.chmod(0o755)
        cluster = Cluster(folder)
        ports = []
        for _ in range(2 + len(NODES)):
            holder = stack.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind((_net.LOOPBACK, 0))
            ports.append(holder.getsockname()[1])
        (folder / "slurm.conf").write_text(
            CONFIGURATION.format(folder=folder, host=host, ports=ports)
        )
        (folder / "epilog").touch(0o755)
        (folder / "epilog").write_text(
            f"#!/bin/sh\nwhile [ -e {cluster.slow_epilog} ]; do /bin/sleep 0.1; done\n"
        )
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))

        def start(name, *arguments):
            daemon = subprocess.Popen(
                [*prefix, programs[name], *arguments], env=os.environ | cluster.env
            )
            stack.callback(daemon.wait)
            stack.callback(daemon.kill)

        files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
        start("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, 30, "munged")
        start("slurmctld", "-D")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        wait_until(
            lambda: (
                cluster.call("sinfo", "-hNpmain", "--format=%t").split() == ["idle"] * len(NODES)
            ),
            60,
            "Slurm's nodes",
        )
        yield cluster
