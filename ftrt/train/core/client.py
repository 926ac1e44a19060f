"""This rank's side of the protocol: it asks, waits, votes, and keeps the process group current."""

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from ftrt.ckpt import CheckpointTransport
from ftrt.comm import ProcessGroup
from ftrt.coord.machines.recovery import KEEPS_DIVERGING
from ftrt.coord.machines.turns import WITHDRAWN
from ftrt.coord.messages import (
    Answer,
    Claim,
    Fault,
    FaultKind,
    Finished,
    Receive,
    Refusal,
    Roster,
    Send,
    SitOut,
    Train,
    Verdict,
)
from ftrt.coord.net.link import Link
from ftrt.errors import JobFinished, RuntimeTimeoutError, describe
from ftrt.telemetry import EventKind, Telemetry
from ftrt.train.core.reporter import Reporter
from ftrt.train.core.settings import Settings

logger = logging.getLogger("ftrt")

FIRST_REPORT_S = 5.0
LONGEST_LEAVE_S = 10.0
BRIEF_LEAVE_S = 1.0
_CHECK_S = 0.1


class QuorumTimeoutError(RuntimeTimeoutError):
    """No round could begin within the quorum timeout. The state is as the last step left it."""


class Client:
    def __init__(
        self,
        settings: Settings,
        name: str,
        link: Link,
        group: ProcessGroup,
        transport: CheckpointTransport[object],
        telemetry: Telemetry,
    ) -> None:
        self.settings, self.name, self.link = settings, name, link
        self.group, self.transport, self.telemetry = group, transport, telemetry
        self.rank = link.rank
        """Read it freely; change it only under `with link`."""
        self.batches_committed = 0
        self.audit_finding: str | None = None
        """What the last heal that an audit ordered found to differ."""
        self.reporter = Reporter(link)
        self._configured: str | None = None
        self.turning = threading.Lock()
        """Keeps an abort that belongs to one turn from landing in the next."""
        self._blocked: dict[int, float] = {}
        """Since when each thread has waited for the other replicas."""
        self._round_since = math.inf
        self._waited_s = 0.0
        """In the rounds and collectives that are over."""
        self.deadline: float | None = None
        """One call's own, which cuts those waits shorter than the timeout."""
        self._unmeasured = False
        self._left = False
        link.start(self._watch)

    def ask(
        self, can_move: bool, shrink_only: bool, fingerprint: int | None, claim: Claim | None
    ) -> None:
        """Call it under `turning` and the link."""
        self.rank.ask(can_move, shrink_only, fingerprint, claim)
        self._unmeasured = True

    def await_answer(self, deadline: float | None) -> Answer:
        rank = self.rank
        if self._unmeasured:  # the time that training is held up, once for each round
            self._unmeasured = False
            profiled, began = self.telemetry.begin_range("ftrt::round"), time.monotonic()
            try:
                if rank.answer is None:
                    self._round_since = began
                    self._await_round(deadline)
            finally:
                self._round_since, round_s = math.inf, time.monotonic() - began
                self._waited_s += round_s
                self.telemetry.end_range(profiled)
            self.telemetry.record("round_seconds", round_s)
        assert rank.answer is not None
        return rank.answer

    def _await_round(self, deadline: float | None) -> None:
        """If the quorum timeout ends one rank's wait, it ends all, so that they can save."""
        try:
            starved_of = self.wait_for(lambda: self.rank.answer, deadline, "no quorum")
        except RuntimeTimeoutError as error:
            raise error if deadline is not None else QuorumTimeoutError(str(error)) from None
        answer = self.rank.answer
        withdrawn = isinstance(answer, SitOut) and answer.reason.endswith(WITHDRAWN)
        if withdrawn and starved_of and deadline is None:
            raise QuorumTimeoutError(f"{self.name}: no quorum in time, waiting for {starved_of}")

    def vote(self, deadline: float | None, reduced: bool = True) -> Verdict:
        with self.link as rank:
            rank.vote(reduced)
        if rank.verdict is None:
            self.wait_for(lambda: rank.verdict, deadline, "no verdict")
        assert rank.verdict is not None
        return rank.verdict

    def fail(self, kind: FaultKind, cause: str, waited_s: float = 0.0) -> None:
        """Tell the others first, and then abort: they should hear the cause before its effect."""
        with self.link as rank:
            rank.fail(Fault.of(kind, cause), waited_s)
        self._interrupt()

    def update_broke_off(self, error: BaseException) -> None:
        """The step has committed, but the state is not that version."""
        with self.link as rank:
            rank.overwriting()
            rank.group_replaced()

    def guarded(self, wait: Callable[[], object]) -> Exception | None:
        """Wait for the other replicas, up to the timeout. An error fails the turn."""
        thread, since = threading.get_ident(), time.monotonic()
        self._blocked[thread] = since
        try:
            wait()
        except Exception as error:
            kind: FaultKind = "timeout" if isinstance(error, TimeoutError) else "collective"
            self.fail(kind, describe(error), time.monotonic() - since)
            # Its frames would keep the step's gradients in a cycle, until the next full collection.
            return error.with_traceback(None)
        finally:
            self._blocked.pop(thread, None)
            self._waited_s += time.monotonic() - since
        return None

    def meet(self, roster: Roster) -> None:
        """Configure the process group over `roster`, unless it is."""
        if self._configured == roster.id:
            return
        self._configured, settings = roster.id, self.settings
        ranks = range(settings.rank, len(roster.keys) * settings.world_size, settings.world_size)
        self.group.configure(
            f"{roster.store_address}/{roster.id}/{settings.rank}",
            self.name,
            self.place_in(roster),
            len(roster.keys),
            roster.number,
            settings.rank,
            settings.world_size,
            list(ranks),
        )

    def is_configured(self, roster: Roster) -> bool:
        return self._configured == roster.id

    def place_in(self, roster: Roster) -> int:
        return roster.keys.index(self.rank.join.replica_key)

    def has_ended(self) -> bool:
        return self.rank.ended is not None

    def raise_if_ended(self) -> None:
        if isinstance(ended := self.rank.ended, Refusal):
            explains = self.audit_finding and ended.reason.endswith(KEEPS_DIVERGING)
            finding = f". Before that heal {self.audit_finding}" if explains else ""
            self.give_up(RuntimeError(f"{self.name}: {ended.reason}{finding}"))
        self.raise_if_finished()

    def raise_if_finished(self) -> None:
        if isinstance(ended := self.rank.ended, Finished):
            logger.warning("%s: JobFinished: the job %r has already ended", self.name, ended.job)
            raise JobFinished(f"the job {ended.job!r} has already ended")

    def give_up(self, error: Exception) -> NoReturn:
        """Leave at once, so that nobody waits for a replica whose script handles the error."""
        self.leave(describe(error))
        raise error

    def leave(self, cause: str | None, idle: bool = False, done: bool = True) -> None:
        """With no cause, also give the others a bounded time to finish the last step."""
        if self._left:
            return
        self._left = True
        self.reporter.flush()
        with self.link as rank:
            rank.leave(cause, idle, done)
        bound_s = LONGEST_LEAVE_S if cause is None and self.link.connected else BRIEF_LEAVE_S
        self.link.wait(
            lambda: (rank.released or cause) and self.link.may_close,
            min(self.settings.timeout_s, bound_s),
        )

    def wait_for(self, ready: Callable[[], object], deadline: float | None, failure: str) -> str:
        """Without a deadline, the quorum timeout runs, but only while waiting cannot help.

        If it was running at the end, this returns what was lacking.
        """
        rank, limit_s = self.rank, self.settings.quorum_timeout_s
        began = checked = time.monotonic()
        starved_s, report_s, reason = 0.0, FIRST_REPORT_S, ""
        remaining = math.inf if deadline is None else deadline - began
        while not self.link.wait(lambda: ready() or rank.ended, min(_CHECK_S, remaining)):
            now, obstacle = time.monotonic(), self.link.obstacle()
            reason = obstacle.reason if obstacle else "the other ranks or replicas"
            # Capped, because time during which this process was frozen is nobody's absence.
            starved_s = starved_s + min(now - checked, 1.0) if obstacle and obstacle.starved else 0
            checked = now
            remaining = math.inf if deadline is None else deadline - now
            if remaining <= 0 or (deadline is None and starved_s >= limit_s):
                with self.link:
                    if ready():
                        return reason
                    rank.withdraw()
                waited = f"{failure} after {now - began:.1f} s"
                raise RuntimeTimeoutError(f"{self.name}: {waited}, waiting for {reason}")
            if now - began >= report_s:
                logger.warning("%s: waiting %.0f s now for %s", self.name, now - began, reason)
                report_s += min(2 * report_s, 60)
        if not ready():
            self.raise_if_ended()
        return reason if starved_s else ""

    def _watch(self) -> None:
        """In the background: time out what the training thread waits for, and abort on faults."""
        while self.link.news:
            self.tell(*self.link.news.popleft())
        waits, now = list(self._blocked.values()), time.monotonic()
        waited_s = now - min(waits, default=now)
        self.link.waits = waited_s, self._waited_s + max(waited_s, now - self._round_since)
        if self.rank.fault is not None:
            self._interrupt()
        elif waits and (waited_s > self.settings.timeout_s or now > (self.deadline or math.inf)):
            self.fail("timeout", f"a collective timed out after {waited_s:.1f} s", waited_s)

    def tell(self, kind: EventKind, text: str) -> None:
        logger.warning("%s: %s", self.name, text)
        quorum = self.rank.roster.number if self.rank.roster else 0
        self.telemetry.event(kind, quorum, self.rank.version.step, cause=text)

    def _interrupt(self) -> None:
        with self.turning:
            answer, fault = self.rank.answer, self.rank.fault
            if fault is None:
                return
            healing = isinstance(answer, Send | Receive)
            if healing:
                self.transport.abort()
            if isinstance(answer, Train) or (healing and self.transport.uses_process_group):
                self.group._explain_abort(fault.cause)
                self.group.abort()
