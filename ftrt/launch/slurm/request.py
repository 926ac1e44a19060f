"""What the user asks of Slurm: flags, `--sbatch` and `SBATCH_*` variables, read as sbatch would."""

import argparse
import os
import shlex
from pathlib import Path
from typing import NamedTuple, NoReturn

from ftrt import _env
from ftrt.errors import ConfigError
from ftrt.launch import console
from ftrt.launch.slurm import commands
from ftrt.launch.slurm.commands import Slurm, SlurmError, names_gpus

FLAGS = ("partition", "account", "qos", "time", "constraint", "cpus-per-task", "mem")

_GPU_COUNTS = ("gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task")
_SHORT = {
    "array": "a",
    "clusters": "M",
    "distribution": "m",
    "exclude": "x",
    "gpus": "G",
    "partition": "p",
    "wait": "W",
}
_REFUSED = ("array", "test-only", "wait", "wrap")


class Request(NamedTuple):
    words: list[str]
    """For sbatch."""
    cluster: str
    excluded: str
    has_distribution: bool


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def read(args: argparse.Namespace) -> Request:
    values = {flag: getattr(args, flag.replace("-", "_")) for flag in FLAGS}
    words = [f"--{flag}={value}" for flag, value in values.items() if value]
    try:
        words += [word for text in args.sbatch for word in shlex.split(text)]
        given = _parse(words)
    except ValueError as error:
        raise ConfigError(f"--sbatch: {str(error)[0].lower()}{str(error)[1:]}") from None
    if refused := [name for name in _REFUSED if given[name]]:
        raise ConfigError(f"--sbatch: --{refused[0]} cannot work, as each replica is one plain job")
    slurm = Slurm(given["clusters"] or "")
    if "," in slurm.cluster or slurm.cluster == "all":
        raise ConfigError(f"--clusters must name one cluster, not {slurm.cluster!r}")
    if gpus := _gpus_per_node(args, given, slurm):
        words.insert(0, f"--gpus-per-node={gpus}")
    excluded = given["exclude"] or ""
    if "/" in excluded:  # sbatch takes that for a file
        excluded = ",".join(Path(excluded).read_text().split())
    return Request(words, slurm.cluster, excluded, bool(given["distribution"]))


def report_variables() -> None:
    """A user's profile may ask for things too, but not in silence."""
    kept = commands.environment()
    if used := [f"{k}={v}" for k, v in sorted(kept.items()) if k.startswith("SBATCH_")]:
        console.say(f"sbatch also reads {console.printable(shlex.join(used))}")
    ignored = sorted(
        name
        for name in os.environ.keys() - kept.keys()
        if name.startswith(("SBATCH_", "SLURM_", "SRUN_")) and not name.endswith("_CLUSTERS")
    )
    if ignored and "SLURM_JOB_ID" not in os.environ:
        console.say(f"warning: ignoring {', '.join(ignored)}; ask with --sbatch instead")


def _parse(words: list[str]) -> dict[str, str | None]:
    """The options that concern us. Like sbatch, it takes abbreviations, and the last one wins."""
    parser = _Parser(add_help=False)
    names = dict.fromkeys((*_SHORT, *_GPU_COUNTS, *_REFUSED, "gres", "tres-per-task"))
    for name in names:
        spellings = [f"--{name}", *([f"-{_SHORT[name]}"] if name in _SHORT else [])]
        action = "store_true" if name in ("test-only", "wait") else "store"
        parser.add_argument(*spellings, dest=name, action=action)
    return vars(parser.parse_known_args(words)[0])


def _gpus_per_node(args: argparse.Namespace, given: dict[str, str | None], slurm: Slurm) -> int:
    def asked(name: str) -> str:
        return given[name] or _env.text(f"SBATCH_{name.upper().replace('-', '_')}") or ""

    if args.gpus_per_node is not None:
        return int(args.gpus_per_node)
    if any(map(asked, _GPU_COUNTS)) or names_gpus(f"{asked('gres')},{asked('tres-per-task')}"):
        return 0
    try:
        return int(args.nproc_per_node) if slurm.has_gpus(asked("partition")) else 0
    except (ConfigError, SlurmError):
        if args.dry_run:
            return int(args.nproc_per_node)
        raise
