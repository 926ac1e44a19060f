"""`ftrt run`: a script as replicas on this machine."""

import argparse
import contextlib
import signal
import tempfile
from pathlib import Path

from ftrt import _env, _net
from ftrt.coord.messages import MAX_REPLICAS
from ftrt.errors import ConfigError
from ftrt.launch import access, chaos, console, job, options
from ftrt.launch.local import LocalReplicas, OnOutput
from ftrt.launch.signals import Signals
from ftrt.launch.supervisor import Ledger, Slot, Supervisor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ftrt run [FLAGS] SCRIPT [ARGS ...]"
    options.add_job(parser)
    add = parser.add_argument
    add(
        "--nproc-per-replica",
        type=options.whole_number(1, 4096),
        default=1,
        metavar="K",
        help="ranks in each replica (default: 1)",
    )
    add(
        "--first-replica",
        type=options.whole_number(0, MAX_REPLICAS - 1),
        default=0,
        metavar="I",
        help="with a launcher on each of several machines: the number of this one's first replica",
    )
    add(
        "--total-replicas",
        type=options.whole_number(1, MAX_REPLICAS),
        metavar="N",
        help="with a launcher on each of several machines: the replicas of them all",
    )
    add(
        "--chaos-mtbf-secs",
        type=options.seconds,
        metavar="S",
        help="kill a replica at random, every S seconds on average",
    )
    add(
        "--chaos-seed",
        type=options.whole_number(None),
        metavar="N",
        help="fixes the times and victims",
    )


def run(args: argparse.Namespace) -> int:
    command = options.script_command(args)
    job.check_variables()
    care = options.Care.of(args)
    outside = access.named_lighthouse(args.lighthouse)
    indices = range(args.first_replica, args.first_replica + args.replicas)
    total = args.total_replicas or args.replicas
    if indices.stop > total:
        raise ConfigError(f"--total-replicas must be at least {indices.stop}")
    if (args.min_replicas or 1) > total:
        raise ConfigError(f"--min-replicas is {args.min_replicas}, more than the job's {total}")
    if total > args.replicas and not (outside and _env.text("FTRT_JOB")):
        raise ConfigError("launchers that share a job need the same --lighthouse and FTRT_JOB")
    if outside and args.bind:
        raise ConfigError(f"--bind is for an embedded lighthouse, but this job uses {outside}")
    supervisor = Supervisor(
        Ledger(_env.text("FTRT_JOB") or job.new_name(), {index: Slot() for index in indices}),
        console.say,
        max_restarts=args.max_restarts,
        min_replicas=args.min_replicas or 1,
        elsewhere=total - args.replicas,
    )
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(
            job.lighthouse(
                outside,
                args.bind or _net.join_address(_net.default_host(), 0),
                args.dashboard,
                args.min_replicas,
                args.join_timeout_ms,
                args.heartbeat_timeout_ms,
            )
        )
        if args.chaos_mtbf_secs:
            stack.enter_context(
                chaos.in_background(address, supervisor, args.chaos_mtbf_secs, args.chaos_seed)
            )
        code, last_line = run_here(
            supervisor, command, address, total, args.nproc_per_replica, care
        )
    console.say(last_line)
    return code


def run_here(
    supervisor: Supervisor,
    command: list[str],
    address: str,
    total: int,
    ranks: int,
    care: options.Care,
    on_output: OnOutput | None = None,
) -> tuple[int, str]:
    """Run the job's replicas to the end, and leave no process. Gives the status and the reason."""
    with tempfile.TemporaryDirectory(prefix="ftrt-run-") as scratch, Signals() as signals:
        indices = list(supervisor.ledger.slots)
        replicas = LocalReplicas(
            command, indices, ranks, Path(scratch), care, signals.wake, on_output
        )
        try:
            verdict = job.supervise(supervisor, replicas, address, total, signals)
        finally:
            number = signals.received[0] if signals.received else signal.SIGTERM
            if signals.received:
                job.announce_stop(number, care.grace_s)
            exits = replicas.stop(number, signals.is_urgent)
    verdict = verdict or job.stopped(supervisor, exits, address)
    return verdict or (128 + number, f"stopped by {signal.Signals(number).name}")
