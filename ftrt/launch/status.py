"""`ftrt status`: who is training, and what the job is waiting for."""

import argparse
import time

import msgspec

from ftrt.coord.status import ReplicaStatus, Setback, Status
from ftrt.launch import access, console, options, sightings

_EVENTS_SHOWN = 10
_SETBACKS_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_lighthouse(parser, "the lighthouse to ask, unless you run just one job here")
    parser.add_argument("--json", action="store_true", help="print all that it knows, as JSON")


def run(args: argparse.Namespace) -> int:
    address = access.find_lighthouse(args.lighthouse, or_only_job=True)
    status = sightings.first_status(address, curves=args.json)
    if args.json:
        console.write(console.STDOUT, msgspec.json.format(msgspec.json.encode(status)) + b"\n")
    else:
        console.show("\n".join(map(console.printable, _lines(address, status))))
    return 0


def _lines(address: str, status: Status) -> list[str]:
    replicas = console.count(len(sightings.alive(status)), "replica")
    lines = [
        f"Lighthouse {address}: step {status.step}, {replicas} alive",
        f"{status.health.capitalize()}: {status.summary}",
        *_progress(status),
    ]
    is_steady = status.health == "training" and status.waited_s < 1
    if status.replicas and not is_steady and status.waiting_for not in status.summary:
        waited = f" ({status.waited_s:.0f} s so far)" if status.waited_s >= 1 else ""
        lines.append(f"Waiting for {status.waiting_for}{waited}")
    if status.finished_jobs:
        lines.append(f"Finished jobs: {', '.join(status.finished_jobs[-_EVENTS_SHOWN:])}")
    if known := status.replicas + status.gone:
        head = ("REPLICA", "STATE", "STEP", "HEARD", "BATCH", "QUOTA", "WAITS", "JOB", "NOTE")
        lines += _table([head, *map(_replica_row, known)])
    if status.setbacks:
        head_of_setbacks = ("WHEN", "CAUSE", "STEP", "COST", "WHAT")
        lines += _table([head_of_setbacks, *map(_setback_row, status.setbacks[-_SETBACKS_SHOWN:])])
    if status.events:
        lines.append("")
    for event in status.events[-_EVENTS_SHOWN:]:
        lines.append(f"{_clock(event.time)}  {'warning: ' if event.warning else ''}{event.text}")
    return lines


def _progress(status: Status) -> list[str]:
    lines = []
    if status.committed_share is not None:
        rate = status.samples_per_second
        samples = "" if rate is None else f" and {rate:,.1f} samples"
        lines.append(
            f"{status.steps_per_second:.3g} steps{samples} a second; {status.committed_share:.1%} "
            f"of the time went into committed steps, and {status.lost_s:.1f} s did not"
        )
    if status.means:
        means = ", ".join(f"{name} {mean:.5g}" for name, mean in status.means.items())
        lines.append(f"Recorded at step {status.means_step}: {means}")
    if (saved := status.checkpoint) is not None:
        age = (
            f"{status.time - saved.time:.0f} s ago" if saved.time else "which the job resumed from"
        )
        lines.append(f"Last checkpoint: step {saved.step}, {age}")
    if status.checkpoint_failure not in status.summary:
        lines.append(f"Not saving: {status.checkpoint_failure}")
    if status.fault_cost_s or status.setbacks:
        costs = sorted(status.cost_by_cause.items(), key=lambda pair: -pair[1])
        causes = ", ".join(f"{cause} {s:.1f} s" for cause, s in costs if cause != "pause")
        lines.append(
            f"Faults have cost {status.fault_cost_s:.1f} s{f' ({causes})' if causes else ''}; "
            f"steps: {status.mended_steps} mended, {status.dropped_steps} dropped, "
            f"{status.undone_steps} undone"
        )
    return lines


def _replica_row(row: ReplicaStatus) -> tuple[str, ...]:
    return (
        *(row.replica_id, row.state, str(row.step), f"{row.last_heartbeat_s:.1f} s ago"),
        "-" if row.batch_s is None else f"{row.batch_s:.3g} s",
        "-" if row.quota is None else str(row.quota),
        "-" if row.waiting_share is None else f"{row.waiting_share:.0%}",
        *(row.job, row.note),
    )


def _setback_row(setback: Setback) -> tuple[str, ...]:
    cost = f"{setback.lost_s + setback.short_handed_s:.1f} s{' so far' if setback.ongoing else ''}"
    return _clock(setback.time), setback.cause, str(setback.step), cost, setback.text


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    cells = [list(map(console.printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)]


def _clock(unix_time: float) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(unix_time))
