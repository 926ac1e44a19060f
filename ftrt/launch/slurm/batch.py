"""The sbatch command and the script of one replica's Slurm job."""

import math
import os
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from ftrt import _marks, _net
from ftrt.launch.options import Care
from ftrt.launch.slurm.commands import NOT_PASSED_ON
from ftrt.launch.slurm.request import Request
from ftrt.launch.supervisor import Attempt

_PASSED_ON = re.compile(r"(FTRT|TORCHFT|NCCL|GLOO)_\w*", re.ASCII)
# Below the ports that the kernel hands out, since rank 0 binds it only seconds later.
_FREE_PORT = """
import random, socket
for port in random.sample(range(20000, 29000), 1000):
    try:
        socket.socket().bind(("", port))
        break
    except OSError:
        pass
print(port)
"""
_AS_RANK = 'export RANK="$SLURM_PROCID" LOCAL_RANK="$SLURM_LOCALID" GROUP_RANK="$SLURM_NODEID"'
# With --export=NONE, Slurm runs the user's profile again, which may set these.
_UNSET = (
    "unset SLURM_CLUSTERS SLURM_EXIT_ERROR SLURM_IMMEDIATE SLURM_NO_KILL SLURM_STDOUTMODE "
    "SLURM_STDERRMODE SLURM_REMOTE_CWD SLURM_WORKING_DIR SINFO_PARTITION SINFO_FORMAT"
)
_FIND_FIRST_NODE = [
    'first="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)"',
    'MASTER_ADDR="$(sinfo --all --noheader --Node --nodes="$first" --Format=NodeAddr:255 '
    "| awk 'NR == 1 { print $1 }')\"",
    ': "${MASTER_ADDR:=$first}"',  # PrivateData can hide nodes from sinfo
]


@dataclass
class Batch:
    tag: str
    command: list[str]
    workspace: Path
    folder: Path
    """Logs, exit statuses and the secret, on a file system that the nodes share."""
    nodes: int
    ranks_per_node: int
    request: Request
    has_secret: bool
    care: Care

    def file(self, attempt: Attempt, kind: str) -> Path:
        """The script writes its "nodes", its "status", and "terminated" if Slurm ended it."""
        return Path(f"{attempt.stem(self.folder)}.{kind}")

    def options(self, attempt: Attempt, excluded: list[str]) -> list[str]:
        log = str(self.folder).replace("%", "%%") + f"/replica_{attempt.replica}.{attempt.number}"
        avoided = ",".join(filter(None, [self.request.excluded, *excluded]))
        return [
            "--parsable",
            "--no-requeue",
            f"--nodes={self.nodes}",
            f"--ntasks-per-node={self.ranks_per_node}",
            f"--signal=TERM@{math.ceil(self.care.grace_s)}",  # so long before the time limit
            f"--chdir={self.workspace}",
            f"--output={log}.%j.log",
            *self.request.words,
            *([f"--exclude={avoided}"] if excluded else []),
            f"--job-name={self.tag}-{attempt.replica}.{attempt.number}",
        ]

    def script(self, attempt: Attempt, variables: dict[str, str]) -> str:
        def path(kind: str) -> str:
            return shlex.quote(str(self.file(attempt, kind)))

        exported = {
            name: value
            for name, value in sorted(os.environ.items())
            if _PASSED_ON.fullmatch(name) and name not in NOT_PASSED_ON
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
        lines += [
            _UNSET,
            f'echo "$SLURM_JOB_NODELIST" > {path("nodes")}',
            *([f"MASTER_ADDR={_net.LOOPBACK}"] if self.nodes == 1 else _FIND_FIRST_NODE),
            f'MASTER_PORT="$({shlex.join([sys.executable, "-I", "-S", "-c", _FREE_PORT])})"',
            'export MASTER_ADDR MASTER_PORT JOB_ID="$SLURM_JOB_ID"',
            'if [ -n "$SLURM_CPUS_PER_TASK" ]; then',
            '    export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"',
            "fi",
            # Without a trap the job would end before its ranks have drained.
            f"trap {shlex.quote('touch ' + path('terminated'))} TERM",
            shlex.join(self._srun()),
            "status=$?",
            f'echo "$status" > {path("status")}',
            'exit "$status"',
        ]
        return "\n".join(lines) + "\n"

    def _srun(self) -> list[str]:
        agent = [sys.executable, "-P", "-m", "ftrt.launch.slurm.agent"] if self.care.warm else []
        return [
            "srun",
            # All spelled out, since slurm.conf or the environment may set other defaults.
            f"--nodes={self.nodes}",
            f"--ntasks={self.nodes * self.ranks_per_node}",
            f"--ntasks-per-node={self.ranks_per_node}",
            *([] if self.request.has_distribution else ["--distribution=block"]),
            "--export=ALL",
            "--kill-on-bad-exit=1",
            "--wait=0",  # or WaitTime would kill a rank that saves after the others have exited
            "--label",
            # With exec, because Slurm's cgroup tracking signals a task and not its children.
            *("/bin/sh", "-c", f'{_AS_RANK}; exec "$@"', "rank", *agent, *self.command),
        ]
