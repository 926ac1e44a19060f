"""Feeds the script's calls to the step machine, and performs its effects."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor

from ftrt import _marks
from ftrt._on_error import OnError
from ftrt.comm import ProcessGroup
from ftrt.comm.work import Work
from ftrt.coord.messages import Claim, Receive, RemarkKind, Task
from ftrt.errors import Retired, StateMismatch
from ftrt.train.core import interlude, machine
from ftrt.train.core.asking import NO_LOADER, Asker, LoaderHooks
from ftrt.train.core.attempt import Attempt
from ftrt.train.core.audit import fingerprint
from ftrt.train.core.client import Client, QuorumTimeoutError
from ftrt.train.core.drain import DrainDue, Drainer
from ftrt.train.core.heal import Healer
from ftrt.train.core.interface import Gradients, Participant, Runtime, Stage
from ftrt.train.core.machine import Effect, Event, Phase
from ftrt.train.core.ranks import Ranks
from ftrt.train.core.registry import Registry
from ftrt.train.core.shortage import Shortage
from ftrt.train.step import StepError

logger = logging.getLogger("ftrt")

MISSED_BOUNDARIES = 5
"""So many in a row are the loop's habit, and no accident."""
NO_STEP = "no step has begun: call start_quorum() or the optimizer's zero_grad() first"
HALF_HEALED = "cannot run on state that a failed heal has half overwritten: train a step first"
_TRAINING = {Event.SYNC, Event.FORWARD, Event.BACKWARD, Event.VOTE} | machine.WORK


@dataclass(frozen=True)
class Request:
    """The arguments of a `start_quorum` whose attempt has not begun yet."""

    allow_heal: bool = True
    shrink_only: bool = False
    timeout_s: float | None = None

    def after(self, earlier: "Request") -> "Request":
        """Such as the optimizer's request, after the script's own."""
        return Request(
            self.allow_heal and earlier.allow_heal,
            self.shrink_only or earlier.shrink_only,
            self.timeout_s or earlier.timeout_s,
        )


class StepRuntime(Runtime):
    def __init__(self, client: Client, ranks: Ranks, registry: Registry, audit_every: int) -> None:
        self.client, self.ranks, self.registry = client, ranks, registry
        self.name, self.key = client.name, client.rank.join.replica_key
        self.settings, self.telemetry = client.settings, client.telemetry
        self.attempt, self.participants, self.gradients = None, [], None
        self.healer = Healer(client, registry, self._after_load, self._updated)
        self.drainer = Drainer(client, ranks)
        self.halted_by: Exception | None = None
        """An error that a restart would only meet again."""
        self._asker = Asker(
            client, self.healer, self.drainer, registry.structure, self.audited, audit_every
        )
        self._state = machine.State()
        self._unstarted: list[Participant] = []
        self._checks: dict[Event, list[Callable[[Event], None]]] = {}
        """Only those that do something, since each of a step's events runs them all."""
        self._warnings: set[str] = set()
        self._thread = threading.get_ident()

        self._request: Request | None = None
        self._early_error: Exception | None = None
        """Reported after the request, and before its attempt began."""
        self._caller: object = None
        self._callers: set[object] = set()
        """Who has made a request since the last vote. None stands for the script itself."""
        self._restarter: list[object] = []
        """Whose request counts for the next attempt, if the script turns out to start over."""
        self._reports_fed = 0
        self._missed_boundaries = 0
        self._shortage = Shortage(client, ranks)
        self._chosen_after: Attempt | None = None
        """After it the script asked who is first, most likely to let only that one save."""

    # What the wrappers call.

    @property
    def closed(self) -> bool:
        return self._state.phase is Phase.CLOSED

    @property
    def is_joining(self) -> bool:
        answer = self.client.rank.answer
        return isinstance(answer, Receive) and answer.version.step > 0

    def add(self, participant: Participant) -> None:
        self.participants = sorted([*self.participants, participant], key=lambda p: p.stage)
        self._unstarted = sorted([*self._unstarted, participant], key=lambda p: p.stage)
        checking = [p for p in self.participants if type(p).check is not Participant.check]
        self._checks = {e: [p.check for p in checking if e in p.checked] for e in Event}
        if isinstance(participant, Gradients):
            self.gradients = participant

    def send(
        self, event: Event, block: bool = False, timeout_s: float | None = None
    ) -> Attempt | None:
        self._check(event)
        while effects := self._advance(event):
            try:
                for effect in effects:
                    self._move(self._perform(effect, block, timeout_s))
            except DrainDue:
                self._drain()
            except BaseException as error:
                self._move(Event.RAISED)
                self._save_before(error)
                raise
        if self.registry.unclaimed and event in _TRAINING:
            self._require_whole_state()
        return self.attempt

    def begin_share(self, claim: Callable[[], Claim | None], meanwhile: Callable[[], None]) -> None:
        self._asker.loader = LoaderHooks(claim, meanwhile)
        try:
            self.send(Event.SHARE, block=True)
        finally:
            self._asker.loader = NO_LOADER

    def mend(self, claim: Claim) -> None:
        self._asker.loader = LoaderHooks(lambda: claim)
        try:
            self.send(Event.MEND)
        finally:
            self._asker.loader = NO_LOADER

    def remark(self, kind: RemarkKind, text: str) -> None:
        self.client.tell(kind, text)
        with self.client.link as rank:
            rank.remark(kind, text)

    def halt(self, error: Exception) -> NoReturn:
        if (attempt := self.open_attempt) is not None:
            attempt.resign("it has a bad batch")
            self.send(Event.MOVE_ON)
        self._restore_scalers()
        for participant in self.participants:
            participant.at_halt()
        self.halted_by = error
        raise error

    def retire(self, reason: str) -> NoReturn:
        self.ranks.gather(None, "retired")  # or the first to leave would end the others
        self.client.leave(None, done=False)
        raise Retired(f"{self.name}: {reason}")

    def between_inner_steps(self) -> None:
        try:
            self.drainer.go_on(self.client.rank.begin_inner_step, may_leave=True)
        except DrainDue:
            self._drain()

    def joined(self) -> Attempt | None:
        attempt = self.send(Event.QUESTION)
        if attempt is not None:
            attempt.join()
            if attempt.fatal is not None:
                if self._state.phase in machine.OPEN:
                    self._end(attempt)
                    self._move(Event.RAISED)
                    self._save_before(attempt.fatal)
                raise attempt.fatal
        return attempt

    def request_as(self, caller: object, repeats: bool, start_quorum: Callable[[], None]) -> None:
        if repeats:
            self._callers.add(caller)
        self._caller = caller
        try:
            start_quorum()
        finally:
            self._caller = None

    def warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            logger.warning("%s: %s", self.name, text)

    def interlude(
        self,
        text: str,
        fn: object,
        parts: int,
        work: interlude.Work,
        merge: interlude.Merge,
        exclusive: bool = False,
    ) -> list[str]:
        rank, call = self.client.rank, interlude.call_of(fn, sys._getframe(2))
        if self._state.phase in machine.OPEN and (attempt := self.joined()):
            attempt.exchanged = True
        step = self.current_step()
        self.send(Event.INTERLUDE)
        self._chosen_after = None  # what it asked for was only to log, then
        try:
            if not all(self.ranks.gather(rank.valid)):
                raise RuntimeError(f"{self.name}: {text} {HALF_HEALED}")
            state: object = None
            if not exclusive and rank.interlude.has_trained:
                state = rank.version.history
            elif not exclusive:  # before the first round, equal weights have unrelated versions
                state = self.ranks.gather(fingerprint(self.audited()))
            topic = rank.interlude.next_topic(exclusive, step, state, call)
            task = Task(topic, text, step, parts, exclusive)
            return interlude.Interlude(self.client, self.ranks, task).run(work, merge)
        finally:
            self._move(Event.INTERLUDE_OVER)

    def current_step(self) -> int:
        """A loop that tests the step number must see that of the checkpoint that it resumes."""
        if self._unstarted and self.attempt is None and threading.get_ident() == self._thread:
            self._start()
        return self.client.rank.version.step

    def audited(self) -> list[Tensor]:
        apart = [participant for participant in self.participants if participant.trains_apart]
        tensors = [t for participant in apart or self.participants for t in participant.audited()]
        if not (tensors or apart):
            tensors = list(self.registry.parameters())
        ignored = self.gradients.ignored if self.gradients else ()
        return list({id(t): t for t in tensors if id(t) not in ignored}.values())

    def request_audit(self) -> bool:
        """Have this step's rounds compare the replicas. False if audits are turned off."""
        return self._asker.request_audit()

    def fingerprint(self) -> int | None:
        """None if audits are turned off, or nothing must be equal just now."""
        return self._asker.fingerprint()

    def updating(self) -> contextlib.AbstractContextManager[None]:
        return OnError(self.client.update_broke_off)

    def give_up(self, error: Exception) -> NoReturn:
        self.client.give_up(error)

    # What the Manager calls.

    def request(self, request: Request) -> None:
        self._request = request.after(self._request) if self._request else request
        try:
            self.send(Event.REPEAT if self._caller in self._callers else Event.REQUEST)
        finally:
            waits = self._state.phase in machine.WAITING or self._state.phase is Phase.RESTARTING
            self._request = (self._request or request) if waits else None
        self._callers.add(self._caller)
        self._restarter = [self._caller] if self._state.phase is Phase.RESTARTING else []
        self._restore_scalers()

    def for_work(self, event: Event) -> Attempt:
        """The attempt whose group a collective uses: after a vote, still that vote's."""
        unasked = self.attempt is None and self._state.phase is Phase.IDLE
        if unasked and all(parameter.grad is None for parameter in self.audited()):
            raise RuntimeError(NO_STEP)
        if (attempt := self.send(event)) is None:
            raise RuntimeError(NO_STEP)
        attempt.exchanged = True
        return attempt

    def allreduce(self, tensor: Tensor, reduce_op: Any, quantize: bool) -> Work:
        attempt = self.for_work(Event.ALLREDUCE)
        return attempt.allreduce(tensor, reduce_op, quantize, self._no_vote_follows(attempt))

    def collective(self, start: Callable[[ProcessGroup], Any], default: Any) -> Work:
        attempt = self.for_work(Event.COLLECTIVE)
        return attempt.collective(start, default, self._no_vote_follows(attempt))

    def _no_vote_follows(self, attempt: Attempt) -> bool:
        return attempt.committed is not None or self.past_end_of_data

    def vote(self, timeout_s: float | None) -> bool:
        if self.registry.unclaimed:
            self._require_whole_state()
        attempt = self.send(Event.VOTE, timeout_s=timeout_s)
        return attempt is not None and bool(attempt.committed) and not attempt.vetoed

    def report(self, error: Exception) -> None:
        if self._state.phase in machine.WAITING:
            self._early_error = self._early_error or error
            self._move(Event.REPORT)
        elif self.attempt is not None:
            self.attempt.report(error)

    def participating_rank(self) -> int | None:
        attempt = self.joined()
        if attempt is not None and self._no_vote_follows(attempt):
            self._chosen_after = attempt
        return attempt.contributor if attempt else None

    def error(self) -> StepError | None:
        if self._state.phase in machine.WAITING:
            return StepError(self._early_error) if self._early_error else None
        return self.attempt.error() if self.attempt else None

    @property
    def past_end_of_data(self) -> bool:
        """Whether the open attempt is one that nobody trains, so that leaving it aborts nothing."""
        return self._state.phase is Phase.PAST_END

    @property
    def drained(self) -> bool:
        return self._state.phase is Phase.DRAINED

    def is_in_step(self) -> bool:
        """For any thread."""
        return self._state.phase in (machine.OPEN | machine.BUSY) - {Phase.PAST_END}

    def finish(self, succeeded: bool) -> None:
        """The script is exiting. `succeeded`: with status 0, which alone can end the job."""
        if self.drained:
            return
        if self.drainer.script_knows() and not self.past_end_of_data:
            self._wind_up()
            self.send(Event.DRAIN)
        elif succeeded:
            _marks.put("left")
            if self.attempt is not None and self.attempt is self._chosen_after:
                _marks.put("chosen" if self.attempt.contributor == 0 else "passed_over")
            self._wind_up()

    def _wind_up(self) -> None:
        """A collective after the last vote may still be in flight."""
        if self.attempt is not None and (self.open_attempt is None or self.past_end_of_data):
            self.attempt.wait()
            self._restore_scalers()
        for participant in self.participants:
            participant.at_exit()

    def close(self) -> None:
        self._move(Event.SHUTDOWN)
        self._checks = {}
        participants, self.participants, self._unstarted = self.participants, [], []
        with contextlib.ExitStack() as stack:  # so that all close, even if one raises
            stack.callback(self.drainer.close)
            for participant in participants:
                stack.callback(participant.close)

    # The machine.

    def _check(self, event: Event) -> None:
        for check in self._checks.get(event, ()):
            check(event)

    def _move(self, event: Event) -> None:
        self._state, _ = machine.advance(self._state, event)

    def _advance(self, event: Event) -> tuple[Effect, ...]:
        # Errors are reported from any thread, so the machine hears of them here.
        attempt = self.attempt
        if attempt and attempt.reports > self._reports_fed and attempt.committed is None:
            self._reports_fed = attempt.reports
            self._move(Event.REPORT)
        before = self._state
        state, effects = machine.advance(before, event)
        if effects and Effect.VOTE_WITHOUT_UPDATE in effects and event is not Event.MOVE_ON:
            self._check(Event.MOVE_ON)
        if state != before:  # or another thread's question could write back a stale state
            self._state = state
        return effects

    def _perform(self, effect: Effect, block: bool, timeout_s: float | None) -> Event:
        if effect is Effect.BEGIN or effect is Effect.BEGIN_LATE:
            self._begin(effect is Effect.BEGIN, block)
            return Event.BEGUN
        if effect is Effect.LEAVE:
            if (unfinished := self.open_attempt) is not None:
                self._end(unfinished)
            self.drainer.leave(self._hand_over)
            return Event.DECIDED
        attempt = self.attempt
        assert attempt is not None
        if effect is Effect.MEND:
            with OnError(lambda _: self._end(attempt)):
                self._asker.mend(attempt)
            return Event.BEGUN
        try:
            if effect is Effect.VOTE:
                self._request, self._restarter = None, []
                attempt.vote(stepped=True, all_skip=False, timeout_s=timeout_s)
            elif attempt.fatal is None:
                attempt.vote(False, all_skip=self.registry.scalers.overflowed(), timeout_s=None)
        finally:
            self._end(attempt)
        return Event.DECIDED

    def _begin(self, can_move: bool, block: bool) -> None:
        client, last = self.client, self.attempt
        request, error = self._request or Request(), self._early_error
        self._request = self._early_error = None
        self._callers.update(self._restarter)
        self._restarter = []
        self._restore_scalers()
        if last is not None:
            last.wait()
            self._shortage.wait_after(last)
        self._count_boundary(passed=can_move)
        if can_move:
            self._start()
            self.registry.at_boundary()
            if client.rank.valid:
                for participant in self.participants:
                    participant.at_boundary()
        self.registry.before_attempt()

        deadline = None if request.timeout_s is None else time.monotonic() + request.timeout_s
        block = can_move and (block or not self.settings.overlap or client.rank.must_block)
        moves = block and request.allow_heal
        may_leave = can_move or self._missed_boundaries >= MISSED_BOUNDARIES
        self._asker.begin(moves, request.shrink_only, may_leave, self._resume, deadline)
        attempt = self.attempt = Attempt(client, last, deadline)
        self._reports_fed = 0
        if error is not None:
            attempt.report(error)
        if block:
            attempt.join()
            if attempt.fatal is not None:
                self._end(attempt)
                raise attempt.fatal

    def _end(self, attempt: Attempt) -> None:
        self._callers.clear()
        if attempt.committed is None:
            attempt.close(committed=False)
        if not attempt.committed:
            for participant in self.participants:
                participant.discard()

    def _drain(self) -> NoReturn:
        self.send(Event.DRAIN)
        raise self.drainer.exit() from None

    def _hand_over(self, saves: bool) -> None:
        can_save = any(participant.stage is Stage.CHECKPOINT for participant in self.participants)
        if can_save and self._missed_boundaries < MISSED_BOUNDARIES:
            for participant in self.participants:
                participant.at_drain(saves)
        elif saves:
            logger.warning(
                "%s: no other replica is known to hold step %d, and no Checkpointer can save it",
                *(self.name, self.client.rank.version.step),
            )

    def _resume(self) -> None:
        for participant in self.participants:
            participant.at_resume()

    def _start(self) -> None:
        while self._unstarted:
            self._unstarted.pop(0).at_start()

    def _after_load(self) -> None:
        for participant in self.participants:
            participant.after_load()

    def _updated(self) -> list[Tensor]:
        own = [tensor for participant in self.participants for tensor in participant.updated()]
        return [*own, *self.registry.parameters()]

    def _require_whole_state(self) -> None:
        try:
            self.registry.require_all_claimed()
        except StateMismatch as error:
            self.give_up(error)

    def _restore_scalers(self) -> None:
        if self.attempt is not None and self.attempt.committed is False:
            self.registry.scalers.restore()

    def _count_boundary(self, passed: bool) -> None:
        self._missed_boundaries = 0 if passed else self._missed_boundaries + 1
        if self._missed_boundaries == MISSED_BOUNDARIES:
            logger.warning(
                "%s: the last %d steps each began after their forward pass, too late for state to "
                "move, so no checkpoint is written or resumed and no replica can heal. Call the "
                "wrapped model, or the ftrt.Optimizer's zero_grad() or manager.start_quorum() "
                "before the forward pass",
                *(self.name, MISSED_BOUNDARIES),
            )

    def _save_before(self, error: BaseException) -> None:
        """A quorum timeout ends the script, and this replica may be the last to hold the state."""
        can_save = any(participant.stage is Stage.CHECKPOINT for participant in self.participants)
        if can_save and isinstance(error, QuorumTimeoutError) and not self._missed_boundaries:
            self._restore_scalers()
            if self._shortage.all_ranks_can_save():
                for participant in self.participants:
                    participant.at_timeout()
