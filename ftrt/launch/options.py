"""Argument types, and the flags that more than one command takes."""

import argparse
import functools
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ftrt import _grace, _hang, _limits
from ftrt.coord.messages import MAX_REPLICAS
from ftrt.errors import ConfigError

_FOR_TORCHRUNS = {
    "--nnodes": "--nodes, the machines of one replica",
    "--nproc-per-node": "--nproc-per-replica, the ranks of one replica on all its machines",
}


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, takes `--a_flag` for `--a-flag`, and refuses `--flag ""`."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.allow_abbrev = False

    def add_argument(self, *names: Any, **options: Any) -> argparse.Action:
        if not options.keys() & {"action", "nargs"}:
            options["type"] = _not_empty(options.get("type", str))
        action = super().add_argument(*names, **options)
        for name in action.option_strings:  # in the parser's table alone, so not in the help
            self._option_string_actions.setdefault(name[:2] + name[2:].replace("-", "_"), action)
        return action

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments"):
            given = {word.partition("=")[0].replace("_", "-") for word in message.split()}
            for theirs, ours in _FOR_TORCHRUNS.items():
                message += f"; for torchrun's {theirs}, see {ours}" if theirs in given else ""
        self.exit(2, f"{self.prog}: error: {message}\n")


def _not_empty(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """`--flag "$UNSET"` must not pass for the default."""
    return functools.wraps(parse, updated=())(lambda text: parse(_limits.text().flag(text)))


def whole_number(lowest: int | None, highest: int = _limits.LARGEST) -> Callable[[str], int]:
    return _limits.whole(lowest, highest).flag


seconds = _limits.SECONDS.flag
EmptyIsDefault = _limits.EmptyIsDefault


class Care(NamedTuple):
    """How a launcher treats its ranks."""

    grace_s: float = _grace.DEFAULT_S
    hang_after_s: float = _hang.DEFAULT_S
    warm: bool = False

    @classmethod
    def of(cls, args: argparse.Namespace) -> "Care":
        return cls(
            args.grace_secs or _grace.read() or _grace.DEFAULT_S,
            args.hang_after_secs or _hang.read() or _hang.DEFAULT_S,
            args.warm,
        )

    def variables(self) -> dict[str, str]:
        return {_grace.VARIABLE: str(self.grace_s), _hang.VARIABLE: str(self.hang_after_s)}


def add_lighthouse(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--lighthouse",
        action=EmptyIsDefault,
        metavar="HOST:PORT",
        help=f"{purpose} (default: FTRT_LIGHTHOUSE)",
    )


def add_job(parser: argparse.ArgumentParser) -> None:
    """What `run` and `slurm` share."""
    from ftrt.coord.monitor import dashboard
    from ftrt.coord.server import RULES

    add = parser.add_argument
    add(
        "--replicas",
        type=whole_number(1, MAX_REPLICAS),
        default=2,
        metavar="N",
        help="default: 2, or under `run --nodes` 1",
    )
    add(
        "--max-restarts",
        type=whole_number(0),
        metavar="N",
        help="for each replica (default: no limit while restarts lead to progress)",
    )
    add(
        "--min-replicas",
        type=RULES["min_replicas"].flag,
        metavar="N",
        help="train only with at least this many (default: 1)",
    )
    add(
        "--join-timeout-ms",
        type=RULES["join_timeout_ms"].flag,
        metavar="MS",
        help="how long a round waits for a late replica (default: 60000)",
    )
    add(
        "--heartbeat-timeout-ms",
        type=RULES["heartbeat_timeout_ms"].flag,
        metavar="MS",
        help="how long a silent replica counts as alive (default: 5000)",
    )
    add(
        "--grace-secs",
        type=_grace.RULE.flag,
        metavar="S",
        help=f"from SIGTERM to SIGKILL (default: {_grace.VARIABLE}, or {_grace.DEFAULT_S:g})",
    )
    add(
        "--hang-after-secs",
        type=seconds,
        metavar="S",
        help="replace a replica that is stuck in one step for this long while the job goes on "
        f"(default: {_hang.VARIABLE}, or {_hang.DEFAULT_S:g})",
    )
    add(
        "--bind",
        action=EmptyIsDefault,
        metavar="HOST:PORT",
        help="where the embedded lighthouse listens",
    )
    add_lighthouse(parser, "use this lighthouse and embed none")
    dashboard.add_argument(parser)
    add("--warm", action="store_true", help="restart from an interpreter that has done the imports")
    add("--as-torchft", action="store_true", help="make the script's `import torchft` load ftrt")
    add("-m", "--module", action="store_true", help="SCRIPT is a module, as in `python -m`")
    add("--no-python", action="store_true", help="SCRIPT is a program of its own")
    add("script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS ...]")


def script_words(args: argparse.Namespace) -> list[str]:
    words: list[str] = args.script
    return words[1:] if words[:1] == ["--"] else words


def script_command(args: argparse.Namespace, also_in: Path | None = None) -> list[str]:
    """What each rank runs. With `also_in`, a second folder to look in, its path is absolute."""
    if not (words := script_words(args)):
        raise ConfigError("name the training script after the flags")
    script, *arguments = words
    if args.no_python and (args.module or args.as_torchft or args.warm):
        raise ConfigError("--no-python excludes --module, --as-torchft and --warm")
    python = [sys.executable, *(["-m", "ftrt.compat"] if args.as_torchft else [])]
    if args.module:
        return [*python, "-m", script, *arguments]
    if args.no_python:
        if (program := shutil.which(script)) is None:
            raise ConfigError(f"no such program: {script!r}")
        return [os.path.abspath(program), *arguments]
    if also_in is not None and not os.path.exists(script) and os.path.exists(also_in / script):
        script = str(also_in / script)
    if not os.path.exists(script):
        raise ConfigError(f"no such script: {script!r}")
    if os.path.isdir(script) and not os.path.exists(os.path.join(script, "__main__.py")):
        raise ConfigError(f"{script!r} is a folder, not a script")
    if not os.access(script, os.R_OK):
        raise ConfigError(f"cannot read the script {script!r}")
    if also_in is not None or script.startswith("-"):
        script = os.path.abspath(script)
    return [*python, script, *arguments]
