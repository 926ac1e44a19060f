"""The headline: how the job is doing, in a word and a sentence. The worst news comes first."""

import math

from ftrt.coord.machines.job import Job
from ftrt.coord.machines.members import first_few, listed
from ftrt.coord.monitor.holdups import Holdups, all_are_mid_step
from ftrt.coord.monitor.ledger import Ledger
from ftrt.coord.status import Health, Status

DROPS_IN_A_ROW = 2
RECENT_RETRIES = 3
"""Either is more than one fault accounts for."""


def judge(
    status: Status, job: Job, ledger: Ledger, holdups: Holdups, now: float
) -> tuple[Health, str]:
    idle = f"no step for {ledger.since_commit_s(now):.0f} s"
    waiting = f"waiting for {status.waiting_for}"
    if not ledger.is_running:
        return "waiting", waiting
    if not status.replicas:
        if status.gone and status.gone[-1].state == "left":
            return "stopped", f"every replica has left at step {status.step}, before the job's end"
        return "down", f"no replica is alive: {idle}"
    if job.ending:
        return "finishing", f"replicas are leaving at step {status.step}"
    if sum(row.state != "absent" for row in status.replicas) < status.min_replicas:
        return "starved", f"{idle}, {waiting}"
    overdue, timed = ledger.is_overdue(now), ledger.pace.usual_s < math.inf
    if holdups.present is not None:
        return "stalled" if overdue or not timed else "slowed", holdups.present.text
    if job.healing:
        return "healing", waiting
    if job.aside:
        return "paused", waiting
    if (drops := ledger.drops_in_a_row) >= DROPS_IN_A_ROW:
        return "dropping", f"step {status.step} was dropped {drops} times{_last_failure(status)}"
    if overdue:
        usual = f"{idle}, where one usually takes {ledger.pace.usual_s:.2g} s"
        return "stalled", f"{usual}; {waiting if status.waited_s else _all_busy(job)}"
    if timed and (drops := ledger.recent("drop", now)) >= RECENT_RETRIES:
        return "dropping", f"{drops} recent steps were dropped{_last_failure(status)}"
    if status.checkpoint_failure:
        return "unsaved", f"training goes on, but {status.checkpoint_failure}"
    if not timed:
        return "starting", f"the first step has taken {ledger.since_commit_s(now):.0f} s so far"
    training = sum(row.up_to_date for row in status.replicas)
    slow = holdups.chronic.text if holdups.chronic else ""
    if (mends := ledger.recent("mend", now)) >= RECENT_RETRIES:
        slow = f"{mends} recent steps had to be mended{_last_failure(status)}"
    if missing := ledger.missing:
        names = first_few([name for name, _ in missing if name]) or "those that never came"
        short = f"{training} of {training + len(missing)} replicas train, without {names}"
        return "short-handed", f"{short}; {slow}" if slow else short
    if slow:
        return "slowed", slow
    return "training", f"{training} {'replica trains' if training == 1 else 'replicas train'}"


def _last_failure(status: Status) -> str:
    faults = (e.text for e in reversed(status.events) if e.kind in ("failure", "death", "blame"))
    return next((f"; the last cause: {text}" for text in faults), "")


def _all_busy(job: Job) -> str:
    if job.incumbents and all(member.heartbeat.blocked_s for member in job.incumbents):
        return "every replica is waiting in a collective, so suspect the network"
    if all_are_mid_step(job):
        return f"step {job.step} has not ended in {listed(job.incumbents)}"
    return "no replica is waiting for another"
