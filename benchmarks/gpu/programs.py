"""The examples, the demo and other scripts as a user starts them, with all ranks on one GPU."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.gpu.machine import OVER_LOOPBACK, Machine
from benchmarks.gpu.ranks import HOST, require
from benchmarks.gpu.reference import distance
from benchmarks.gpu.victim import OUTPUT, REJOINED

_ROOT = Path(__file__).parents[2]
_REPLICAS = 2
_PATIENCE = ["--heartbeat-timeout-ms", 30_000]  # ranks that take turns can be silent for long
_MOST_ERROR = 0.02
"""Of the weights' change. A batch lost in the first half of the job makes about 0.1."""


@dataclass(frozen=True)
class Example:
    command: str
    ranks: int = 1

    def __call__(self, machine: Machine) -> str:
        script, *arguments = self.command.split()
        shape = ["--replicas", _REPLICAS, "--nproc-per-replica", self.ranks, "--max-restarts", 0]
        count, path = _REPLICAS * self.ranks, _ROOT / "examples" / script
        for line in _on_device(machine, count, "run", *shape, *_PATIENCE, path, *arguments):
            # If the replicas cannot reach each other, one of them finishes the job alone.
            require("dropped step" not in line, line)
        return f"{count} ranks trained on one device"


def demo(machine: Machine) -> str:
    return _on_device(machine, 3, "demo", "--steps", 40)[-1]


@dataclass(frozen=True)
class Script:
    """One of scripts.py, through the end and return of a replica, against its run without ftrt.

    The simulated device knows no autocast and no trainer, so a rehearsal runs these on the CPU.
    """

    name: str
    ranks: int = 1
    signal: str = "SIGKILL"
    warm: bool = False

    def __call__(self, machine: Machine) -> str:
        environment = _environment(machine) | (
            {"CUDA_VISIBLE_DEVICES": ""} if machine.simulated else {}
        )
        script = ["-m", "benchmarks.gpu.scripts", self.name]
        shape = ["--replicas", _REPLICAS, "--nproc-per-replica", self.ranks, "--max-restarts", 1]
        options = [*shape, *_PATIENCE, *["--warm"] * self.warm]
        cue = "replica 0 is ready for warm restarts" * self.warm
        job, stock = machine.directory / "job", machine.directory / "stock"
        with ThreadPoolExecutor() as pool:
            reference = pool.submit(_python, stock, environment, *script)
            lines = _ftrt(job, environment, "run", *options, *script, self.signal, cue)
            reference.result()
        require((job / REJOINED).exists(), "the job ended before the replica was back")
        require(not self.warm or any(", warm" in line for line in lines), "the restart was cold")
        first, second, right = map(torch.load, (job / "0.pt", job / "1.pt", stock / "0.pt"))
        require(machine.simulated or second["device"] == "cuda", "it did not train on the GPU")
        require(first["final"].equal(second["final"]), "the replicas' parameters differ")
        error = distance(first["final"], right["final"], right["initial"])
        found = f"off the run without faults by {error:.0e} of the parameters' change"
        require(error < _MOST_ERROR, found)
        return f"on the CPU: {found}" if machine.simulated else found


def _on_device(machine: Machine, ranks: int, command: str, *arguments: object) -> list[str]:
    startup = [_ROOT / "tests/accelerator/startup"] * machine.simulated
    lines = _ftrt(machine.directory, _environment(machine, *startup), command, *arguments)
    device = "sim" if machine.simulated else "cuda"
    on_device = sum(f"training on {device}" in line for line in lines)
    require(on_device >= ranks, f"only {on_device} of {ranks} ranks trained on the device")
    return lines


def _environment(machine: Machine, *paths: Path) -> dict[str, str]:
    environment = OVER_LOOPBACK | dict(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join(
        filter(None, [*map(str, (_ROOT, *paths)), os.environ.get("PYTHONPATH")])
    )
    first_gpu = "0" if machine.simulated else os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    environment["CUDA_VISIBLE_DEVICES"] = first_gpu.split(",")[0]
    environment.pop("NCCL_HOSTID", None)  # the launcher would leave it the same for all ranks
    return environment


def _ftrt(folder: Path, environment: dict[str, str], command: str, *arguments: object) -> list[str]:
    words = ["-m", "ftrt", command, "--dashboard", f"{HOST}:0", *arguments]
    return _python(folder, environment, *words)


def _python(folder: Path, environment: dict[str, str], *words: object) -> list[str]:
    """The lines of its output."""
    folder.mkdir(exist_ok=True)
    command, log = [sys.executable, *map(str, words)], folder / OUTPUT
    with log.open("w") as output:
        code = subprocess.call(command, env=environment, cwd=folder, stdout=output, stderr=output)
    lines = log.read_text(errors="replace").splitlines()
    races = [line for line in lines if "] race: " in line]
    require(not races, "; ".join(races))
    require(not code, f"{' '.join(command[2:4])} exited with {code}: {' '.join(lines[-1:])}")
    return lines
