"""Work between steps, as `once` and `evaluate` do it. Pure, like the machines that hold these.

The lighthouse deals the work out in parts, and gives everyone the same results. A report carries
all that its replica has done so far, so a lighthouse that restarts learns the work again.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from ftrt.coord.machines.job import Job
from ftrt.coord.machines.members import Member, listed
from ftrt.coord.messages import Compute, Deal, Interlude, Outcome, Quit, Task, Train
from ftrt.coord.version import digest

REMEMBERED_TASKS = 16
"""So many results wait for replicas that come late."""


class RankInterlude:
    """Rank 0 speaks for its replica. Each report gets one reply."""

    def __init__(self, send: Callable[[Interlude | Quit], None]) -> None:
        self._send = send
        self._attempt: tuple[str, int] | None = None
        self._topics = self._serial = 0
        self.reply: Deal | Outcome | None = None

    def trains(self, answer: Train | Compute) -> None:
        if isinstance(answer, Train):
            self._attempt, self._topics = (answer.quorum_id, answer.attempt), 0
        else:
            self._attempt, self._topics = (answer.name, 0), 0

    @property
    def has_trained(self) -> bool:
        return self._attempt is not None

    def next_topic(self, *facts: object) -> int:
        """Counted from the latest round, since a joiner has missed the interludes before it."""
        self._topics += 1
        return digest(self._attempt, self._topics, *facts)

    def report(self, task: Task, results: dict[int, str], error: str | None) -> None:
        self._serial, self.reply = self._serial + 1, None
        self._send(Interlude(self._serial, task, tuple(results.items()), (), error))

    def end(self) -> None:
        """If that is early, its parts go to other replicas."""
        if self._serial and not isinstance(self.reply, Outcome):
            self._serial += 1
            self._send(Quit(self._serial))

    def receive(self, reply: Deal | Outcome) -> None:
        if reply.serial == self._serial:
            self.reply = self.reply or reply


def to_repeat(report: Interlude | Quit | None, reply: Deal | Outcome) -> Interlude | Quit | None:
    """What the manager server says on a new connection, once `reply` has come."""
    if not isinstance(report, Interlude) or report.serial != reply.serial or report.taken:
        return report
    return replace(report, taken=reply.parts) if isinstance(reply, Deal) else None


@dataclass
class _Board:
    task: Task
    began: float
    results: dict[int, str] = field(default_factory=dict)

    @property
    def complete(self) -> bool:
        return len(self.results) == self.task.parts


class Interludes:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._boards: dict[int, _Board] = {}
        self._at_rest = True
        """Only finished tasks are left, so that a steady round need not look at them."""

    def heard(self, member: Member, report: Interlude | Quit) -> None:
        job = self._job
        if report.serial <= member.reports:
            if member.reply is not None and member.reply.serial == report.serial:
                job.send(member, member.reply)
            return
        member.reports, member.reply = report.serial, None
        job.aside.pop(member, None)
        if isinstance(report, Quit):
            return
        task = report.task
        board = self._boards.setdefault(task.topic, _Board(task, job.now))
        if board.task != task:
            other = f"the other replicas run {board.task.text}, but this one runs {task.text}"
            self._reply(member, Outcome(report.serial, (), other))
            return
        for part, result in report.results:
            if part < task.parts:
                board.results.setdefault(part, result)
        job.aside[member] = report

    def settle(self) -> None:
        job = self._job
        if not self._boards or (self._at_rest and job.members and not job.aside):
            return
        self._at_rest = not job.aside
        present: dict[int, list[Member]] = {}
        for member, report in job.aside.items():
            present.setdefault(report.task.topic, []).append(member)
        for topic, members in present.items():
            # A later topic's end may have released the members of this one.
            if members := [member for member in members if member in job.aside]:
                self._settle(self._boards[topic], sorted(members, key=lambda m: m.order))
        over = [t for t, board in self._boards.items() if board.complete and t not in present]
        kept = present.keys() | (over[-REMEMBERED_TASKS:] if job.members else [])
        self._boards = {topic: board for topic, board in self._boards.items() if topic in kept}

    def _settle(self, board: _Board, members: list[Member]) -> None:
        job, task = self._job, board.task
        idle = [member for member in members if not job.aside[member].taken]
        able = [member for member in idle if job.aside[member].error is None]
        if board.complete:
            self._end(idle, tuple(board.results[part] for part in range(task.parts)))
            if task.exclusive:  # what an older state would have written is out of date now
                self._end([m for m in job.aside if self._waits_behind(m, task.step)], ())
        elif not able:
            if len(idle) == len(members) and self._all_heard(board, members):
                cause = job.aside[members[0]].error
                self._end(idle, (), f"{task.text} failed in {listed(members)}: {cause}")
        elif not task.exclusive:
            self._deal(board, members, able)
        elif ahead := [m for m in job.members.values() if self._step(m) > task.step]:
            if job.aside.keys().isdisjoint(ahead):  # the job has passed this point
                self._end(idle, ())
        elif self._all_heard(board, members) and not any(
            report.taken and report.task.exclusive for report in job.aside.values()
        ):
            self._deal(board, members, able)

    def _deal(self, board: _Board, members: list[Member], able: list[Member]) -> None:
        """In ever smaller runs: long ones let a loader read ahead, and short ones end together."""
        job = self._job
        taken = {part for member in members for part in job.aside[member].taken}
        left = sorted(set(range(board.task.parts)) - board.results.keys() - taken)
        for member in able[: len(left)]:
            expected = max(len(job.members), member.profile.expected_replicas)
            count = math.ceil(len(left) / (2 * expected))
            parts, left = tuple(left[:count]), left[count:]
            job.aside[member] = report = replace(job.aside[member], taken=parts)
            self._reply(member, Deal(report.serial, parts))

    def _all_heard(self, board: _Board, members: list[Member]) -> bool:
        """Another replica may be about to come, with a later step or with the work in hand."""
        job = self._job
        if job.now >= board.began + job.settings.join_timeout_s:
            return True
        expected = () if job.incumbents.isdisjoint(members) else job.incumbents
        return job.now >= job.settled_at and all(
            member not in job.absent and (member in job.aside or member in job.asking)
            for member in expected
        )

    def _step(self, member: Member) -> int:
        if report := self._job.aside.get(member):
            return report.task.step
        return member.version.step if member.version else 0

    def _waits_behind(self, member: Member, step: int) -> bool:
        report = self._job.aside[member]
        return report.task.exclusive and report.task.step < step and not report.taken

    def _end(
        self, members: list[Member], results: tuple[str, ...], error: str | None = None
    ) -> None:
        for member in members:
            if report := self._job.aside.pop(member, None):
                self._reply(member, Outcome(report.serial, results, error))

    def _reply(self, member: Member, reply: Deal | Outcome) -> None:
        member.reply = reply
        self._job.send(member, reply)
