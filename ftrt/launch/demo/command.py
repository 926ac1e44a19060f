"""`ftrt demo`: three replicas train through a kill, and end where a run without one ends."""

import argparse
import itertools
import statistics
import sys
import tempfile
import threading
from collections import defaultdict

import msgspec

from ftrt import _net
from ftrt.coord.monitor import dashboard
from ftrt.errors import ConfigError
from ftrt.launch import console, job, options
from ftrt.launch.demo.plan import REPLICAS, SYNC_EVERY, Plan, Progress
from ftrt.launch.demo_text import load_text
from ftrt.launch.run import run_here
from ftrt.launch.supervisor import Ledger, Slot, Supervisor

TOLERANCE = 1e-9
"""What the order of summation may change in a float64 weight."""
_VICTIM = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--text", metavar="FILE", help="what to train on (default: Python's language reference)")
    add("--algorithm", choices=("ddp", "diloco", "local-sgd"), default="ddp", help="default: ddp")
    add("--fp8", action="store_true", help="send gradients in FP8 (with ddp or diloco)")
    add(
        "--steps",
        type=options.whole_number(4 * SYNC_EVERY),
        default=180,
        metavar="N",
        help="the fewest steps; it goes on until the killed replica is back (default: 180)",
    )
    dashboard.add_argument(parser)


def run(args: argparse.Namespace) -> int:
    if args.fp8 and args.algorithm == "local-sgd":
        raise ConfigError("--fp8 needs --algorithm ddp or diloco: local-sgd sends whole weights")
    job.check_variables()
    text = load_text(args.text)
    bind = _net.join_address(_net.LOOPBACK, 0)
    with (
        tempfile.TemporaryDirectory(prefix="ftrt-demo-") as folder,
        job.lighthouse(None, bind, args.dashboard) as address,
    ):
        plan = Plan(folder, args.algorithm, args.fp8, args.steps, REPLICAS, _VICTIM)
        plan.text_file.write_text(text, encoding="utf-8-sig")
        console.show(
            f"{REPLICAS} replicas train a transformer on {len(text):,} characters, with "
            f"{plan.algorithm}{' in FP8' if plan.fp8 else ''}. "
            f"Replica {_VICTIM} gets SIGKILL in the middle of step {plan.kill_at + 1}."
        )
        story = _Story(plan, narrate=True)
        if code := _train(plan, story, address):
            return code
        story.summarise()
        if (spread := _difference(plan, plan)) != 0:
            console.show(f"FAILED: the replicas' weights differ, by up to {spread:.1e}")
            return 1
        agreement = f"The weights of all {REPLICAS} replicas are identical"
        if not plan.is_exact:
            console.show(f"{agreement}. (Only ddp without FP8 also equals a failure-free run.)")
            return 0
        console.show(f"{agreement}. Now the same {story.step} steps in one process, undisturbed.")
        reference = msgspec.structs.replace(plan, steps=story.step, replicas=1, victim=None)
        if code := _train(reference, _Story(reference, narrate=False), address):
            return code
        difference = _difference(plan, reference)
    matches = difference <= TOLERANCE
    console.show(
        f"{'The weights equal' if matches else 'FAILED: the weights differ from'} the "
        f"failure-free run's: largest difference {difference:.1e} (tolerance {TOLERANCE:.0e})"
    )
    return 0 if matches else 1


def _train(plan: Plan, story: "_Story", address: str) -> int:
    supervisor = Supervisor(
        Ledger(job.new_name(), {index: Slot() for index in range(plan.replicas)}),
        console.say,
        min_replicas=plan.replicas,  # the demo ends only with all, so it fails if one is given up
    )
    command = [sys.executable, "-m", "ftrt.launch.demo.replica", msgspec.json.encode(plan).decode()]
    code, last_line = run_here(
        supervisor, command, address, plan.replicas, 1, options.Care(), story.hear
    )
    if code or any(slot.state != "finished" for slot in supervisor.ledger.slots.values()):
        console.say(last_line)
        return code or 1
    return 0


def _difference(plan: Plan, other: Plan) -> float:
    """The largest, between a replica of `plan` and the first of `other`; NaN if any weight is."""
    import numpy as np

    weights = np.stack([np.load(plan.weights_file(index)) for index in range(plan.replicas)])
    return float(np.abs(weights - np.load(other.weights_file(0))).max())


class _Story:
    """Turns the replicas' reports into a few lines."""

    def __init__(self, plan: Plan, narrate: bool) -> None:
        self.step = 0
        self._plan = plan
        self._narrate = narrate
        self._every = max(plan.steps // 12, 20)
        self._reports: dict[int, list[Progress]] = defaultdict(list)
        self._losses: list[float] = []
        self._shown = 0
        self._lock = threading.Lock()

    def hear(self, replica: int, rank: int, descriptor: int, line: bytes) -> None:
        try:
            progress = msgspec.json.decode(line, type=Progress)
        except msgspec.DecodeError:
            console.write(descriptor, f"[replica {replica}] ".encode() + line)
            return
        with self._lock:
            reports = self._reports[replica]
            if reports and progress.step > reports[-1].step + 1 and replica == self._plan.victim:
                console.show(f"Replica {replica} is back, healed, in step {progress.step}.")
            reports.append(progress)
            self._losses.append(progress.loss)
            if self._narrate and progress.step // self._every > self.step // self._every:
                loss = statistics.fmean(self._losses[self._shown :] or self._losses)
                self._shown = len(self._losses)
                console.show(
                    f"step {progress.step:4}  loss {loss:.3f}  replicas {progress.participants}"
                )
            self.step = max(self.step, progress.step)

    def summarise(self) -> None:
        window = 5 * REPLICAS
        first, last = map(statistics.fmean, (self._losses[:window], self._losses[-window:]))
        console.show(f"The loss fell from {first:.2f} to {last:.2f} in {self.step} steps.")
        steps_s, at_kill, at_return = [], [0.0], [0.0]
        for replica, reports in self._reports.items():
            if replica == self._plan.victim:
                continue
            for earlier, later in itertools.pairwise(reports):
                steps_s.append(later.time - earlier.time)
                if later.participants < earlier.participants:
                    at_kill.append(steps_s[-1])
                elif later.participants > earlier.participants:
                    at_return.append(steps_s[-1])
        console.show(
            f"The survivors' pause, from one step to the next: {max(at_kill) * 1000:.0f} ms at "
            f"the kill and {max(at_return) * 1000:.0f} ms at the return. An ordinary step took "
            f"{statistics.median(steps_s) * 1000:.0f} ms."
        )
