"""`ftrt slurm`: each replica as a Slurm job of its own, resubmitted when it dies."""

import argparse
import os
import secrets
import shlex
import signal
from pathlib import Path

from ftrt import _env, _net
from ftrt.coord.messages import MAX_RANKS
from ftrt.errors import ConfigError
from ftrt.launch import access, console, job, options
from ftrt.launch.signals import Signals
from ftrt.launch.slurm import request
from ftrt.launch.slurm.batch import Batch
from ftrt.launch.slurm.cluster import SlurmReplicas
from ftrt.launch.slurm.commands import Slurm, SlurmError
from ftrt.launch.slurm.record import FORMAT, Record, RecordFile, job_name
from ftrt.launch.supervisor import Ledger, Slot, Supervisor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ftrt slurm [FLAGS] SCRIPT [ARGS ...]"
    options.add_job(parser)
    add = parser.add_argument
    count = options.whole_number(1, MAX_RANKS)
    add("--nodes", type=count, default=1, metavar="M", help="in each replica (default: 1)")
    add("--nproc-per-node", type=count, default=1, metavar="K", help="ranks (default: 1)")
    add(
        "--gpus-per-node",
        type=options.whole_number(0, MAX_RANKS),
        metavar="G",
        help="default: one for each rank, or none if the partition has no GPUs",
    )
    add(
        "--workspace-dir",
        action=options.EmptyIsDefault,
        default=".",
        metavar="DIR",
        help="the replicas' working folder, which holds the logs; every node must see it",
    )
    add("--name", type=job_name, help="tells jobs in one workspace apart (default: the script's)")
    for flag in request.FLAGS:
        add(f"--{flag}", action=options.EmptyIsDefault, help="passed on to sbatch")
    add(
        "--sbatch",
        action="append",
        default=[],
        metavar="OPTIONS",
        help="any other sbatch options, as in --sbatch='--exclusive --mail-type=FAIL'",
    )
    add(
        "--poll-secs",
        type=options.seconds,
        default=2.0,
        metavar="S",
        help="the shortest pause between questions to Slurm (default: 2)",
    )
    add("--dry-run", action="store_true", help="print the scripts and submit nothing")
    add("--cancel", action="store_true", help="cancel the job that SCRIPT or --name names")


def run(args: argparse.Namespace) -> int:
    workspace = Path(args.workspace_dir).expanduser().absolute()
    if workspace.exists() and not workspace.is_dir():
        raise ConfigError(f"--workspace-dir: {str(workspace)!r} is not a folder")
    script = next((word for word in args.script if word != "--"), "")
    name = args.name or job_name(Path(script).name.removesuffix(".py"))
    file = RecordFile(workspace, name)
    if args.cancel:
        return _cancel(file, name)
    command = options.script_command(args, also_in=workspace)
    job.check_variables()
    outside = access.named_lighthouse(args.lighthouse)
    if outside and args.bind:
        raise ConfigError(f"--bind is for an embedded lighthouse, but this job uses {outside}")
    if (args.min_replicas or 1) > args.replicas:
        raise ConfigError(
            f"--min-replicas is {args.min_replicas}, more than the job's {args.replicas}"
        )
    if args.nodes * args.nproc_per_node > MAX_RANKS:
        raise ConfigError(f"--nodes times --nproc-per-node is over the limit of {MAX_RANKS} ranks")
    tag = f"{name}-{secrets.token_hex(4)}"
    shape = f"{args.replicas} x {args.nodes} x {args.nproc_per_node}"
    slots = {index: Slot() for index in range(args.replicas)}
    words = [ascii(word) for word in (shape, outside, *command[not args.no_python :])]
    record = Record(FORMAT, tag, words, Ledger(_env.text("FTRT_JOB") or tag, slots))
    asked = request.read(args)
    record.cluster = asked.cluster
    request.report_variables()

    def batch_of(record: Record) -> Batch:
        return Batch(
            tag=record.tag,
            command=command,
            workspace=workspace,
            folder=file.root / record.tag,
            nodes=args.nodes,
            ranks_per_node=args.nproc_per_node,
            request=asked,
            has_secret=not outside or bool(_env.text("FTRT_SECRET")),
            care=options.Care.of(args),
        )

    if args.dry_run:
        _print_scripts(record, batch_of(record), outside or args.bind or "EMBEDDED-LIGHTHOUSE:PORT")
        return 0
    with file.locked():
        record = _take_up(file, record, name)
        return _watch(args, file, record, batch_of(record), outside)


def _print_scripts(record: Record, batch: Batch, address: str) -> None:
    supervisor = Supervisor(record.ledger, console.say)
    for attempt in supervisor.due(0):
        variables = job.variables(supervisor, attempt, address, len(record.ledger.slots))
        first, _, rest = batch.script(attempt, variables).partition("\n")
        words = Slurm(record.cluster).words("sbatch", *batch.options(attempt, []))
        submission = console.printable(shlex.join(words))
        console.write(console.STDOUT, os.fsencode(f"{first}\n# {submission}\n{rest}\n"))


def _take_up(file: RecordFile, fresh: Record, name: str) -> Record:
    """The unfinished job of this name if there is one, and otherwise `fresh`."""
    if (earlier := file.load()) is None:
        return fresh
    jobs = Slurm(earlier.cluster).jobs_of(earlier.tag)
    alive = sum(not found.has_ended for found in jobs.values())
    if earlier.request == fresh.request and earlier.cluster in ("", fresh.cluster):
        earlier.cluster = fresh.cluster
        console.say(f"taking up {earlier.tag}, which has {console.count(alive, 'Slurm job')}")
        return earlier
    if alive:
        raise ConfigError(
            f"{name!r} is still running with other arguments: repeat those, choose another "
            f"--name, or end it with `ftrt slurm --cancel --name {name}`"
        )
    file.delete(earlier)
    return fresh


def _watch(
    args: argparse.Namespace,
    file: RecordFile,
    record: Record,
    batch: Batch,
    outside: str | None,
) -> int:
    bind, slurm = "", Slurm(record.cluster)
    secret_file = batch.folder / "secret"
    if not outside:
        # Replicas that outlived the last launcher know its lighthouse's address and secret.
        if record.lighthouse:
            os.environ["FTRT_SECRET"] = os.fsdecode(secret_file.read_bytes())
        bind = record.lighthouse or args.bind or _default_bind(slurm)
    supervisor = Supervisor(
        record.ledger,
        console.say,
        max_restarts=args.max_restarts,
        min_replicas=args.min_replicas or 1,
        can_change_machines=True,
    )
    replicas = SlurmReplicas(slurm, batch, record.excluded, args.poll_secs, supervisor.alive)
    timeouts = (args.join_timeout_ms, args.heartbeat_timeout_ms)
    with (
        job.lighthouse(outside, bind, args.dashboard, args.min_replicas, *timeouts) as address,
        Signals() as signals,
    ):
        is_new, record.lighthouse = not record.lighthouse, address
        replicas.folder.mkdir(exist_ok=True)
        if (secret := _env.text("FTRT_SECRET")) and (is_new or outside):
            access.write_private(secret_file, os.fsencode(secret))
        if is_new:  # nothing runs yet, so a workspace that takes no record is an error
            file.save(record)
        console.say(f"logs in {replicas.folder}")
        try:
            verdict = job.supervise(
                supervisor, replicas, address, args.replicas, signals, lambda: file.save(record)
            )
        except SlurmError:  # a first submission was refused
            _clear_away(file, record)
            raise
        if verdict is None and signals.received[0] == signal.SIGTERM:
            job.announce_stop(signal.SIGTERM, replicas.care.grace_s)
            exits = replicas.stop(supervisor.running(), signals.is_urgent)
            if (verdict := job.stopped(supervisor, exits, address)) is None:
                file.save(record)
                console.say("stopped by SIGTERM: repeat the command to go on, or add --cancel")
                return 128 + signal.SIGTERM
        if verdict:
            job.tell_of_failure(supervisor, address, args.replicas)
    if verdict is None:
        console.say("the Slurm jobs go on: repeat the command to watch them, or add --cancel")
        return 128 + signals.received[0]
    _clear_away(file, record)
    console.say(verdict[1])
    return verdict[0]


def _clear_away(file: RecordFile, record: Record) -> None:
    with console.Trouble("repeat the command with --cancel to clear the job away").survived():
        Slurm(record.cluster).cancel_all(record.tag)
        file.delete(record)


def _default_bind(slurm: Slurm) -> str:
    return _net.join_address(_env.text("FTRT_HOST") or slurm.host_that_nodes_reach(), 0)


def _cancel(file: RecordFile, name: str) -> int:
    if file.load() is None:
        raise ConfigError(f"--cancel: {file.root.parent} holds no unfinished job named {name!r}")
    with file.locked():
        if record := file.load():
            cancelled = Slurm(record.cluster).cancel_all(record.tag)
            file.delete(record)
            console.say(f"cancelled {console.count(cancelled, 'Slurm job')} of {record.tag}")
    return 0
