"""Decides which replicas to start, and when and how the job has ended.

It is told of exits, of what the lighthouse sees and of the time, and does no I/O of its own.
`ftrt run` and `ftrt slurm` differ only in the `Replicas` that carry out its decisions.
"""

import math
import signal
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import msgspec

from ftrt._grace import DRAINED_STATUS
from ftrt._marks import Mark
from ftrt.coord.machines.members import first_few
from ftrt.errors import RETIRED_STATUS
from ftrt.launch.console import count
from ftrt.launch.options import Care

FRUITLESS_RESTARTS = 3
"""Without `--max-restarts`: restarts in a row in which a replica gets the job no further."""
LONGEST_BACK_OFF_S = 30.0
MANAGER_PATIENCE_S = 120.0
"""How long replicas may run, loading a model say, before the lack of a Manager is suspect."""
_STEP_LAG = 2
"""How far the lighthouse's idea of the step may trail the replicas'."""
_LEFT_EARLY = -_STEP_LAG - 1
"""The step of a finished replica that cannot vouch for the job's end."""
_DRAINED_CODES = (0, DRAINED_STATUS, -signal.SIGTERM)
_RETIRED = "was retired for computing bad gradients from sound batches"
_ALL_DRAINED = "the job is not finished: its replicas were drained"
_ENDED_ELSEWHERE = "the job ended without these replicas: see its other launchers"
_SEPARATE_COPIES = (
    "each replica is a separate copy that shares nothing with the others: make a Manager, or use "
    "a trainer from ftrt.integrations"
)


def back_off_s(tries: int) -> float:
    return min(0.25 * ((1 << min(tries, 10)) - 1), LONGEST_BACK_OFF_S)


class Attempt(NamedTuple):
    replica: int
    number: int

    def next(self) -> "Attempt":
        return Attempt(self.replica, self.number + 1)

    def stem(self, folder: Path) -> Path:
        """What the paths of its marks begin with."""
        return folder / f"replica_{self.replica}.{self.number}"


class Exit(NamedTuple):
    replica: int
    code: int
    how: str
    came_late: bool = False
    committed: bool = False
    left: bool = False
    drained: bool = False
    dismissed: bool = False
    chosen: bool | None = None
    """None if its script did not choose a replica after the last step."""
    retired: bool = False
    bad_batch: bool = False

    @classmethod
    def killed(cls, replica: int, how: str = "was killed") -> "Exit":
        return cls(replica, -signal.SIGKILL.value, how)

    def with_marks(self, marks: Collection[Mark]) -> "Exit":
        if "retired" in marks or self.code == RETIRED_STATUS:  # whatever its script did next
            return Exit(self.replica, RETIRED_STATUS, _RETIRED, retired=True)
        if "hung" in marks and self.code != 0:
            return Exit.killed(self.replica, "hung")._replace(committed="committed" in marks)
        unfinished = "left" not in marks and "late" not in marks
        return self._replace(
            bad_batch="bad_batch" in marks,
            came_late="late" in marks,
            committed="committed" in marks,
            left="left" in marks,
            # Any other status is a failure: srun also sends SIGTERM to the ranks beside a crash.
            drained=unfinished and "drained" in marks and self.code in _DRAINED_CODES,
            dismissed=unfinished and "dismissed" in marks,
            chosen=True if "chosen" in marks else False if "passed_over" in marks else None,
        )

    @property
    def is_done(self) -> bool:
        return self.code == 0 and (self.left or self.came_late)

    @property
    def is_bare(self) -> bool:
        """Status 0 with no sign of a Manager, as when a handler exits before there is one."""
        return self.code == 0 and not (self.left or self.committed or self.came_late)

    @property
    def status(self) -> int:
        """As a shell gives it."""
        return self.code if self.code >= 0 else 128 - self.code


class Sighting(NamedTuple):
    """What the lighthouse knows of this job."""

    step: int
    alive: int
    up_to_date: int
    finished: bool


class Replicas(Protocol):
    poll_interval_s: float
    care: Care
    folder: Path
    """Holds the attempts' marks."""

    def start(self, attempt: Attempt, variables: dict[str, str]) -> str:
        """Start it, and say in a few words where it runs."""

    def poll(self, attempts: list[Attempt]) -> list[Exit]: ...

    def is_idle(self, attempt: Attempt) -> bool:
        """Whether it is queued, or frozen before it left, and so cannot learn of the end."""

    def abort(self, attempt: Attempt) -> None:
        """Have its ranks dump their stacks and die. `poll` then reports that as usual."""

    def cancel(self, attempt: Attempt) -> None: ...


class Slot(msgspec.Struct):
    state: Literal["due", "running", "finished", "late", "given up", "dismissed"] = "due"
    attempts: int = 0
    restarts: int = 0
    """Those that count against the limit."""
    fruitless: int = 0
    due_at: float = 0.0
    step: int = 0
    """While it runs, the job's record step when it started. Once finished, the job's step then."""
    failure: str = ""
    """How it last ended, if that was a failure."""
    failure_after_leaving: tuple[Exit, int] | None = None
    """With the job's step then. If training goes no further, it was a failure after the end."""
    bare_exit: bool = False
    chosen: bool | None = None


class Ledger(msgspec.Struct):
    """All that a supervisor knows. `ftrt slurm` stores it, to go on after a restart."""

    name: str
    slots: dict[int, Slot]
    generation: int = 0
    """How often all replicas were lost."""
    step: int = 0
    record_step: int = 0
    """The highest step of any generation."""
    failed_in_generation: bool = False
    last_failure_code: int = 1
    failure_after_end: Exit | None = None
    """A script's own error after all had left the job, such as in saving the result."""
    has_drained: bool = False
    """Replicas get signals, so a bare status 0 does not show that training has ended."""

    @property
    def job(self) -> str:
        return f"{self.name}+{self.generation}" if self.generation else self.name


class Supervisor:
    def __init__(
        self,
        ledger: Ledger,
        say: Callable[[str], None],
        *,
        max_restarts: int | None = None,
        min_replicas: int = 1,
        elsewhere: int = 0,
        can_change_machines: bool = False,
    ) -> None:
        """`elsewhere` counts the job's replicas that other launchers run."""
        self.ledger = ledger
        self._say = say
        self._max_restarts = max_restarts
        self._min_replicas = min_replicas
        self._elsewhere = elsewhere
        self._can_change_machines = can_change_machines
        self._seen = Sighting(ledger.step, alive=1, up_to_date=0, finished=False)
        self._pardons: list[None] = []
        # In a job that is taken up, these may have left at any step while nobody watched.
        self._unwatched = set(self._in("running", "finished"))
        self._has_seen_job = self._has_seen_failure = False
        self._manager_due_at: float | None = None

    def pardon(self) -> None:
        """The next failure is a rehearsal, and counts against no limit. For any thread."""
        self._pardons.append(None)

    def running(self) -> list[Attempt]:
        return [Attempt(i, self.ledger.slots[i].attempts - 1) for i in self._in("running")]

    def alive(self) -> int:
        return self._seen.alive

    def expected(self) -> int:
        """How many replicas the job's first round should wait for."""
        return len(self._in("due", "running")) + self._elsewhere

    def observe(self, seen: Sighting) -> None:
        self._seen = seen
        ledger = self.ledger
        ledger.step = max(ledger.step, seen.step)
        ledger.record_step = max(ledger.record_step, seen.step)
        self._has_seen_job |= seen.alive > 0

    def expect_manager(self, now: float, is_idle: Callable[[Attempt], bool]) -> None:
        """Warn once if replicas have run for long, and none has reached the lighthouse."""
        if self._has_seen_job or self.ledger.record_step or all(map(is_idle, self.running())):
            return
        if self._manager_due_at is None:
            self._manager_due_at = now + MANAGER_PATIENCE_S
        elif now >= self._manager_due_at:
            self._manager_due_at = math.inf
            self._say(
                f"warning: no replica has made an ftrt.Manager in {MANAGER_PATIENCE_S:g} s. If the "
                f"script is training by now, {_SEPARATE_COPIES}"
            )

    def exited(self, exit: Exit, now: float) -> None:
        slot = self.ledger.slots[exit.replica]
        if exit.drained or exit.dismissed or (exit.is_bare and self.ledger.has_drained):
            self._drained(slot, exit, now)
        elif exit.code != 0:
            self._failed(slot, exit, now)
        elif exit.came_late:
            slot.state = "late"
            self._say(f"replica {exit.replica} came after the others had left")
        else:
            slot.state, slot.step, slot.failure = "finished", self.ledger.step, ""
            slot.failure_after_leaving, slot.bare_exit = None, exit.is_bare
            slot.chosen = exit.chosen
            all_bare = all(other.bare_exit for other in self.ledger.slots.values())
            if all_bare and not (self._has_seen_job or self.ledger.record_step):
                self._say(f"warning: no replica made an ftrt.Manager, so {_SEPARATE_COPIES}")
            self._doubt_unwatched()

    def stopped(self, exit: Exit) -> None:
        """It ended after the launcher's own signal, so it starts again when the job is taken up."""
        if exit.is_done or exit.retired:
            self.exited(exit, 0.0)
        else:
            slot = self.ledger.slots[exit.replica]
            slot.state, slot.due_at = "dismissed" if exit.dismissed else "due", 0.0
            self.ledger.has_drained = True

    def cancelled(self, attempt: Attempt) -> None:
        slot = self.ledger.slots[attempt.replica]
        slot.state, slot.failure = "late", slot.failure or "was not running at the end"

    def is_over(self) -> bool:
        """Whether training has really ended: all have left, and one of the last with status 0."""
        emptied = self._has_dissolved() or (self.ledger.step > 0 and not self._seen.alive)
        return emptied and self._is_vouched_for()

    def is_at_end(self, step: int) -> bool:
        return step + _STEP_LAG >= self.ledger.step

    def due(self, now: float) -> list[Attempt]:
        """The attempts to start now, which count as running from here on."""
        if self._has_seen_job:
            self._unwatched -= set(self._in("running"))
        if self.is_over() or self.verdict() is not None:
            return []
        if self._needs_new_generation():
            self._begin_generation()
        if self._has_dissolved():
            return []  # whether that was the end shows when the last replicas exit
        attempts = []
        for index in self._in("due"):
            if (slot := self.ledger.slots[index]).due_at <= now:
                attempts.append(Attempt(index, slot.attempts))
                slot.state, slot.step = "running", self.ledger.record_step
                slot.attempts += 1
                self._unwatched.discard(index)
        return attempts

    def verdict(self) -> tuple[int, str] | None:
        """The launcher's exit status and last line, once the job has ended."""
        ledger = self.ledger
        if self.is_over() or len(self._in("finished")) == len(ledger.slots):
            if self._in("running"):
                return None
            if error := self._failure_after_end():
                return error.status, f"training ended, but then replica {error.replica} {error.how}"
            missed = [f"replica {i} {s.failure}" for i, s in ledger.slots.items() if s.failure]
            if missed and self._has_lost_the_chosen():
                return ledger.last_failure_code, (
                    f"training ended, but {' and '.join(missed)}, and the others had left the "
                    "last work to the one whose participating_rank() was 0: use manager.once()"
                )
            return 0, "the job finished" + (f", but {' and '.join(missed)}" if missed else "")
        left = len(ledger.slots) - len(self._in("given up", "dismissed")) + self._elsewhere
        if 0 < left < self._min_replicas and not self._has_dissolved():
            reason = f"{count(left, 'replica')} left, and --min-replicas is {self._min_replicas}"
        elif self._in("running"):
            return None
        elif not self._in("due", "late"):
            reason = "no replica is left to restart"
            if self._in("dismissed") and not self._in("given up"):
                return DRAINED_STATUS, _ALL_DRAINED
        elif self._has_dissolved() and self._elsewhere:
            return ledger.last_failure_code, _ENDED_ELSEWHERE
        elif self._has_dissolved() and not ledger.failed_in_generation:
            reason = f"the lighthouse says that a job named {ledger.job!r} has finished before"
        else:
            return None
        return ledger.last_failure_code, f"the job failed: {reason}"

    def failure(self) -> str | None:
        """The verdict with its causes, if it is that the job has failed."""
        status, last_line = self.verdict() or (0, "")
        if status == 0 or last_line in (_ALL_DRAINED, _ENDED_ELSEWHERE):
            return None
        ends = (f"replica {i} {s.failure}" for i, s in self.ledger.slots.items() if s.failure)
        untold = first_few([end for end in ends if end not in last_line])
        return f"{last_line} ({untold})" if untold else last_line

    def _in(self, *states: str) -> list[int]:
        return [index for index, slot in self.ledger.slots.items() if slot.state in states]

    def _has_dissolved(self) -> bool:
        """Whether the lighthouse calls the job finished, as it also does after `sys.exit(1)`."""
        return self._seen.finished or bool(self._in("late"))

    def _is_vouched_for(self) -> bool:
        slots = (self.ledger.slots[index] for index in self._in("finished"))
        doubt = self.ledger.has_drained
        return any(self.is_at_end(slot.step) and not (doubt and slot.bare_exit) for slot in slots)

    def _doubt_unwatched(self) -> None:
        if self._has_seen_failure:
            for index in self._unwatched.intersection(self._in("finished")):
                self.ledger.slots[index].step = _LEFT_EARLY

    def _has_lost_the_chosen(self) -> bool:
        said = {self.ledger.slots[index].chosen for index in self._in("finished")}
        return False in said and True not in said and not self._elsewhere

    def _failure_after_end(self) -> Exit | None:
        failures = filter(None, (s.failure_after_leaving for s in self.ledger.slots.values()))
        at_end = (exit for exit, step in failures if self.is_at_end(step))
        return self.ledger.failure_after_end or next(at_end, None)

    def _drained(self, slot: Slot, exit: Exit, now: float) -> None:
        """No fault of the script's, so only restarts that lead nowhere are limited."""
        ledger = self.ledger
        ledger.has_drained, ledger.last_failure_code = True, DRAINED_STATUS
        if not self._has_dissolved():  # its replacement goes on under the same name
            ledger.failed_in_generation = False
        self._has_seen_failure = True
        self._doubt_unwatched()
        self._credit_progress(slot, exit)
        slot.failure = "drained" if exit.code in _DRAINED_CODES else f"drained and {exit.how}"
        news = f"replica {exit.replica} {slot.failure}"
        if exit.dismissed:
            slot.state = "dismissed"
            self._say(f"{news} at an operator's request")
        elif slot.fruitless >= max(FRUITLESS_RESTARTS, self._max_restarts or 0):
            slot.state = "given up"
            self._say(f"{news}; giving up on it after {slot.fruitless} restarts without progress")
        else:
            self._restart(slot, news, now)

    def _credit_progress(self, slot: Slot, exit: Exit) -> None:
        if exit.committed and self.ledger.record_step > slot.step:
            slot.fruitless = 0

    def _restart(self, slot: Slot, news: str, now: float) -> None:
        wait_s = back_off_s(slot.fruitless)
        slot.state, slot.due_at = "due", now + wait_s
        slot.fruitless += 1
        if not self._has_dissolved():
            news += "; restarting it" + (f" in {wait_s:g} s" if wait_s else "")
        self._say(news)

    def _failed(self, slot: Slot, exit: Exit, now: float) -> None:
        self._has_seen_failure = True
        self._doubt_unwatched()
        self.ledger.failed_in_generation = True
        self.ledger.last_failure_code = exit.status
        slot.failure = exit.how
        self._credit_progress(slot, exit)
        if exit.left and not exit.came_late:
            slot.failure_after_leaving = exit, self.ledger.step
        if exit.code > 0 and self._has_dissolved() and not exit.retired:
            self.ledger.failure_after_end = exit
        news = f"replica {exit.replica} {exit.how}"
        if self.is_over():
            slot.state = "given up"
            self._say(f"{news} after training had ended")
        elif exit.bad_batch:
            slot.state = "given up"
            self._say(f"{news}; it is not restarted, since it would meet the same bad batch")
        elif exit.retired and not self._can_change_machines:
            slot.state = "given up"
            self._say(f"{news}; it is not restarted, since this machine may be faulty")
        elif self._pardons:
            slot.state, slot.due_at = "due", now
            self._pardons.pop()
            self._say(news + ("" if self._has_dissolved() else "; restarting it"))
        elif self._max_restarts is not None and slot.restarts >= self._max_restarts:
            slot.state = "given up"
            self._say(f"{news}; giving up on it, as --max-restarts is {self._max_restarts}")
        elif self._max_restarts is None and slot.fruitless >= FRUITLESS_RESTARTS:
            slot.state = "given up"
            self._say(f"{news}; giving up on it after {slot.fruitless} restarts without progress")
        else:
            slot.restarts += 1
            self._restart(slot, news, now)

    def _needs_new_generation(self) -> bool:
        if self._in("running") or self._elsewhere or not self.ledger.failed_in_generation:
            return False
        return self._has_dissolved() or not self._is_vouched_for()

    def _begin_generation(self) -> None:
        ledger = self.ledger
        for slot in ledger.slots.values():
            slot.failure_after_leaving = None
            if slot.state == "late":
                slot.state = "due"
            elif slot.state == "finished":
                slot.step = _LEFT_EARLY
        if ledger.step:
            self._say(
                f"all replicas were lost near step {ledger.step}; they start again from their "
                "newest checkpoint, or from step 0 if they keep none"
            )
        ledger.generation += 1
        ledger.step, ledger.failed_in_generation, ledger.failure_after_end = 0, False, None
        self._seen = Sighting(0, alive=0, up_to_date=0, finished=False)
