"""`ftrt run`: a script as replicas on this machine."""

import argparse
import contextlib
import signal
import tempfile
from pathlib import Path
from typing import NamedTuple

from ftrt import _env, _net
from ftrt.coord.messages import MAX_REPLICAS
from ftrt.errors import ConfigError
from ftrt.launch import access, chaos, console, job, options
from ftrt.launch.local import LocalReplicas, OnOutput, places
from ftrt.launch.nodes.follower import Follower
from ftrt.launch.nodes.head import Head, host_of
from ftrt.launch.signals import Signals
from ftrt.launch.supervisor import Ledger, Slot, Supervisor


class Span(NamedTuple):
    """This machine's part in replicas that span several."""

    node: int
    nodes: int
    ranks: int
    address: str
    shape: str
    script: tuple[str, ...]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ftrt run [FLAGS] SCRIPT [ARGS ...]"
    options.add_job(parser)
    add = parser.add_argument
    add(
        "--nproc-per-replica",
        type=options.whole_number(1, 4096),
        metavar="K",
        help="ranks in each replica, on all its nodes together (default: one on each)",
    )
    add(
        "--nodes",
        type=options.whole_number(1, 4096),
        default=1,
        metavar="M",
        help="machines that each replica spans, each with a launcher (default: 1)",
    )
    add(
        "--node-rank",
        type=options.whole_number(0, 4095),
        metavar="I",
        help="with --nodes: the number of this machine, from 0",
    )
    add("--master-addr", metavar="HOST:PORT", help="with --nodes: where node 0's launcher listens")
    parser.set_defaults(replicas=None)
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
    args.replicas = args.replicas or (2 if args.nodes == 1 else 1)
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
    span = _span(args, outside)
    if span and span.node:
        return _follow(command, list(indices), care, span)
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
                args.bind or _net.join_address(_lighthouse_host(span), 0),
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
            supervisor,
            command,
            address,
            total,
            args.nproc_per_replica or args.nodes,
            care,
            span=span,
        )
    console.say(last_line)
    return code


def _span(args: argparse.Namespace, outside: str | None) -> Span | None:
    if args.nodes == 1:
        if args.node_rank:
            raise ConfigError("--node-rank must be less than --nodes, which is 1")
        return None
    if args.node_rank is None or args.master_addr is None:
        raise ConfigError("--nodes needs --node-rank I and --master-addr HOST:PORT")
    if args.node_rank >= args.nodes:
        raise ConfigError(f"--node-rank must be less than --nodes, which is {args.nodes}")
    if (ranks := args.nproc_per_replica or args.nodes) % args.nodes:
        raise ConfigError(
            f"--nproc-per-replica counts all nodes' ranks: {args.nodes} must divide it"
        )
    if _net.split_address(args.master_addr, "--master-addr")[1] == 0:
        raise ConfigError("--master-addr needs a port that the other nodes know, not 0")
    if not (outside or _env.text("FTRT_SECRET")):
        raise ConfigError("--nodes needs the same FTRT_SECRET on every node")
    if outside and _is_loopback(outside) and not _is_loopback(args.master_addr):
        raise ConfigError(f"the other nodes cannot reach a lighthouse at {outside}: it is loopback")
    shape = (
        f"--nodes {args.nodes} --nproc-per-replica {ranks} --replicas {args.replicas} "
        f"--first-replica {args.first_replica}"
    )
    script = tuple(map(console.printable, options.script_words(args)))
    return Span(args.node_rank, args.nodes, ranks, args.master_addr, shape, script)


def _is_loopback(address: str) -> bool:
    option = "--lighthouse or --master-addr"
    host, _ = _net.split_address(address, option)
    return _net.is_loopback(_net.resolve(host, option)) and not _net.is_own_name(host, option)


def _lighthouse_host(span: Span | None) -> str:
    return host_of(span.address) if span and not _env.text("FTRT_HOST") else _net.default_host()


def _follow(command: list[str], indices: list[int], care: options.Care, span: Span) -> int:
    with tempfile.TemporaryDirectory(prefix="ftrt-run-") as scratch, Signals() as signals:
        here = places(indices, span.ranks, span.node, span.nodes)
        local = LocalReplicas(command, here, Path(scratch), care, signals.wake)
        follower = Follower(local, span.address, span.node, span.shape, signals, span.script)
        code, last_line = follower.run()
    console.say(console.printable(last_line))
    return code


def run_here(
    supervisor: Supervisor,
    command: list[str],
    address: str,
    total: int,
    ranks: int,
    care: options.Care,
    on_output: OnOutput | None = None,
    span: Span | None = None,
) -> tuple[int, str]:
    """Run the job's replicas to the end, and leave no process. Gives the status and the reason."""
    with tempfile.TemporaryDirectory(prefix="ftrt-run-") as scratch, Signals() as signals:
        here = places(list(supervisor.ledger.slots), ranks, nodes=span.nodes if span else 1)
        local = LocalReplicas(command, here, Path(scratch), care, signals.wake, on_output)
        if span is None:
            return _see_through(supervisor, local, address, total, signals)
        head = Head(local, span.address, span.nodes, span.shape, signals, span.script)
        verdict = 1, "node 0's launcher failed"
        try:
            verdict = _see_through(supervisor, head, address, total, signals)
        finally:
            head.close(*verdict)
        return verdict


def _see_through(
    supervisor: Supervisor,
    replicas: LocalReplicas | Head,
    address: str,
    total: int,
    signals: Signals,
) -> tuple[int, str]:
    try:
        verdict = job.supervise(supervisor, replicas, address, total, signals)
    finally:
        number = signals.received[0] if signals.received else signal.SIGTERM
        if signals.received:
            job.announce_stop(number, replicas.care.grace_s)
        exits = replicas.stop(number, signals.is_urgent)
    verdict = verdict or job.stopped(supervisor, exits, address)
    if verdict:
        job.tell_of_failure(supervisor, address, total)
    return verdict or (128 + number, f"stopped by {signal.Signals(number).name}")
