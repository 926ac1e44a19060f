"""One attempt at one step. It owns that attempt's collectives and its error."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ReduceOp

from ftrt import _marks
from ftrt.ckpt import dtensor
from ftrt.comm import ProcessGroup
from ftrt.comm.work import Work
from ftrt.coord.messages import Allotment, Compute, Need, Review, Roster, SitOut, Train
from ftrt.errors import describe
from ftrt.telemetry import EventKind
from ftrt.train.core import reduction
from ftrt.train.core.batch import Tally
from ftrt.train.core.client import Client
from ftrt.train.step import StepError

logger = logging.getLogger("ftrt")


class Attempt:
    def __init__(self, client: Client, last: "Attempt | None", deadline: float | None) -> None:
        """The replica has just asked for this attempt's round; `deadline` is for the answer."""
        self._client = client
        self._began_at = client.rank.version
        self._works: list[Work] = []
        self._joining = threading.Lock()  # autograd calls in from its own threads
        self._follows_commit: bool = bool(last and last.committed)
        self._range = client.telemetry.begin_range("ftrt::step")
        self.roster: Roster | None = last.roster if last else None
        self._place: int = last._place if last else 0
        self.contributors: int = last.contributors if last else 0
        """How many replicas count in the reductions. Valid after `join`, like `contributor`."""
        self.exchanged = False
        """The script has worked with the other replicas in it, which a mend could not repeat."""
        self.sharing = False
        """A share has begun to give out its batches."""
        self.tally: Tally | None = None
        """Of its share, once that has been reduced."""
        self.vetoed = False
        """All replicas pass the step with no update."""
        self.reports = 0
        """How many errors of this rank's own have been reported."""
        self.committed: bool | None = None
        """None until the vote."""
        self.fatal: Exception | None = None
        """What the round itself raised. It is kept for a caller that may raise."""
        self.begin_turn(deadline)

    def begin_turn(self, deadline: float | None) -> None:
        """An attempt has one turn, and one more for each mend."""
        self._deadline = deadline
        self.turn = self._client.rank.turn
        self._error: Exception | None = None
        self._resignation = ""
        self._joined = self._proved = self._unconfirmed = False
        self.contributor: int | None = None
        """This replica's index among the contributors; None if it is not one."""
        self.training = False
        """Whether the round let this replica train, as a contributor or not."""
        self.grouped = True
        """False while the step overlaps a heal: then it can be computed, but not reduced."""
        self.allotment: Allotment | None = None
        """The batches that the lighthouse has dealt this replica, if it did."""
        self.too_few = False
        self.reduced = False
        """Whether any allreduce, a wrapper's or the script's, came before the vote."""

    @property
    def state_replaced(self) -> bool:
        """Whether the script has loaded other state since it began, which a drop must not undo."""
        return self._client.rank.version is not self._began_at

    @property
    def failed(self) -> bool:
        """Whether further collectives are pointless. It may turn true at any moment."""
        rank = self._client.rank
        if rank.turn != self.turn or self.committed is False or self._error or self.fatal:
            return True
        return rank.fault is not None or isinstance(rank.answer, SitOut)

    def error(self) -> StepError | None:
        rank = self._client.rank
        if self._error is None and rank.turn == self.turn and rank.fault is not None:
            self._error = RuntimeError(rank.fault.cause)
        elif self._error is None and rank.turn == self.turn and isinstance(rank.answer, SitOut):
            self._error = RuntimeError(f"this replica sits the step out: {rank.answer.reason}")
        return StepError(self._error) if self._error else None

    def report(self, error: Exception) -> None:
        self._error = self._error or error
        self.reports += 1
        if self._client.rank.turn == self.turn:
            self._client.fail("own", describe(error))

    def drop(self, cause: str) -> None:
        """Fail it through no fault of this replica's."""
        self._client.fail("others", cause)

    def resign(self, cause: str) -> None:
        """In every rank: do not commit the turn, but leave the other replicas to finish it."""
        self._resignation = cause
        with self._client.link as rank:
            rank.resign()

    def call_in_sick(self) -> None:
        """In every rank: end the step like the other replicas, and then be healed by one."""
        with self._client.link as rank:
            rank.sick = True

    def join(self) -> None:
        """Wait for the round's answer and meet the quorum. It never raises."""
        if self._joined:
            return
        with self._joining:
            if not self._joined:
                self._join()
                self._joined = True

    def _join(self) -> None:
        client, telemetry = self._client, self._client.telemetry
        try:
            answer = client.await_answer(self._deadline)
        except Exception as error:
            self.fatal = error
            return
        roster, settings = client.rank.roster, client.settings
        if isinstance(answer, Compute):
            self.grouped = False
            self._take(answer.allotment)
            number, step = roster.number if roster else 0, client.rank.version.step
            telemetry.event("overlap", number, step, batches=len(answer.allotment.batches))
            return
        if not isinstance(answer, Train) or roster is None:
            self.contributors = max(self.contributors, 1)  # callers divide by it
            return
        if roster is not self.roster:
            self.roster, self._place = roster, client.place_in(roster)
            step, size = client.rank.version.step, len(roster.keys)
            logger.info("%s: quorum %d of %d at step %d", client.name, roster.number, size, step)
            telemetry.event("quorum", roster.number, step, replicas=size)
            if roster.quotas:
                telemetry.event("quota", roster.number, step, batches=roster.quotas[self._place])
        self.training, self.contributors = True, len(roster.keys)
        if settings.spares:
            self.contributors = min(self.contributors, settings.min_replica_size)
        self.contributor = self._place if self._place < self.contributors else None
        self.too_few = self.contributors < settings.min_replica_size
        if (allotment := answer.allotment) is not None:
            self._take(allotment)
            kind: EventKind = "blame" if allotment.retrial else "mend"
            step = client.rank.version.step
            telemetry.event(kind, roster.number, step, batches=len(allotment.batches))
        if not client.is_configured(roster) and not self.failed:
            self._guarded(lambda: client.meet(roster))

    def _take(self, allotment: Allotment) -> None:
        self.training, self.allotment = True, allotment
        self.contributor, self.contributors = allotment.place, allotment.contributors

    def _may_launch(self) -> bool:
        self.join()
        if self.allotment is not None and not (self.sharing and self.grouped) and not self.failed:
            self.drop("a collective before `for batch in share` met a mend or a join")
        return not self.failed

    def allreduce(
        self, tensor: torch.Tensor, reduce_op: Any, quantize: bool, standalone: bool = False
    ) -> Work:
        """No vote vouches for a `standalone` one: it is confirmed alone, or else undone."""
        name = reduction.operation_name(reduce_op, tensor)
        local = dtensor.local(tensor.detach() if tensor.requires_grad else tensor)
        if quantize:
            from ftrt.comm.fp8 import collectives as quantized

            quantized.check_quantizable([local], reduce_op)
        self.reduced = self.reduced or self.committed is None
        if not self._may_launch():
            return Work.done(tensor)
        original = local.clone() if standalone else None
        if self.contributor is None:
            local.fill_(reduction.neutral(name, local.dtype))
        divisor = self.contributors if name == "AVG" and not quantize else 1
        if divisor > 1 and local.dtype == torch.float16:  # its sum could overflow
            local.div_(divisor)
            divisor = 1
        began, telemetry = time.monotonic(), self._client.telemetry

        def start(group: ProcessGroup) -> Any:
            if quantize:
                count = self.contributors if name == "AVG" else None
                return quantized.allreduce_quantized([local], reduce_op, group, divisor=count)
            return group.allreduce([local], _OPTIONS[name])

        def finish(succeeded: bool) -> torch.Tensor:
            if succeeded:
                self._proved = self._proved or local.numel() > 0
                if divisor > 1:
                    local.div_(divisor)
                telemetry.record("reduction_seconds", time.monotonic() - began)
                telemetry.record("reduction_bytes", local.nbytes)
            elif original is not None:
                local.copy_(original)
            return tensor

        return self._launch(start, finish, standalone)

    def collective(
        self, start: Callable[[ProcessGroup], Any], default: Any, standalone: bool = False
    ) -> Work:
        """Any other collective on this step's group. Its value is `default` either way."""
        if not self._may_launch():
            return Work.done(default)
        return self._launch(start, lambda ok: default, standalone)

    def track(self, work: Work) -> Work:
        """Make the vote, or after it the next step, wait for `work`."""
        self._works.append(work)
        return work

    def _launch(
        self, start: Callable[[ProcessGroup], Any], finish: Callable[[bool], Any], standalone: bool
    ) -> Work:
        group = self._client.group
        try:
            inner = start(group)
            if not standalone:
                self._unconfirmed = True
            elif group._needs_confirming():
                inner = Work.all([inner, group._run_in_order(group._confirm)])
        except Exception as error:
            if self.failed or group.errored() is not None:
                self._error = self._error or error
                self._client.fail("collective", describe(error))
            else:
                self.report(error)
            return Work.done(finish(False))
        return self.track(Work(lambda: finish(self._guarded(inner.wait)), report=self.report))

    def _guarded(self, wait: Callable[[], object]) -> bool:
        error = self._client.guarded(wait)
        fault = self._client.rank.fault
        if error is not None and fault is not None and fault.cause == describe(error):
            self._error = self._error or error  # otherwise it is only the effect of an abort
        return error is None

    def wait(self) -> None:
        while self._works:
            works, self._works = self._works, []
            for work in works:
                work.wait()

    def confirm(self) -> None:
        """Wait until the collectives so far are known to have succeeded, or the turn has failed."""
        group = self._client.group
        self.wait()
        if self._unconfirmed and not self.failed and group._needs_confirming():
            self._guarded(group._confirm)
        self._unconfirmed = False
        if self.training and self.grouped and not self.failed and (error := group.errored()):
            self._error = error
            self._client.fail("collective", describe(error))

    def review(self, need: Need, kept: bool, suspect: bool) -> Review:
        """At a share's end: what all ranks of the replica are to do next."""
        client = self._client
        with client.link as rank:
            rank.review(need, kept, suspect)
        if rank.reviewed is None:
            with contextlib.suppress(TimeoutError):  # which drops the step
                client.wait_for(lambda: rank.reviewed, self._vote_deadline(), "no review")
        assert rank.reviewed is not None
        return rank.reviewed

    def vote(self, stepped: bool, all_skip: bool, timeout_s: float | None) -> bool:
        """Wait for the step's work and decide it, together with the replica's other ranks."""
        client, step = self._client, self._client.rank.version.step
        cause = self.end_turn(stepped and not self.vetoed, all_skip or self.vetoed, timeout_s)
        self.close(committed := cause is None)
        number = self.roster.number if self.roster else 0
        client.telemetry.event("commit", number, step, committed=committed)
        if committed:
            if not self._follows_commit:
                _marks.put("committed")
            client.batches_committed += self.contributors
            speaks = self.contributor == 0 and client.settings.rank == 0
            client.reporter.committed(step + 1, self.tally if speaks else None)
        else:
            logger.warning("%s: dropped step %d: %s", client.name, step, cause)
            client.telemetry.event("error", number, step, error=cause)
            client.raise_if_ended()
        return committed

    def end_turn(self, stepped: bool, all_skip: bool, timeout_s: float | None) -> str | None:
        """Vote. Returns why the step did not commit, if it did not."""
        client = self._client
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        if deadline is not None:
            self._deadline = min(deadline, self._deadline or deadline)
        self.join()
        if self.fatal is not None:
            self.close(False)
            raise self.fatal
        client.deadline = deadline
        try:
            self.confirm()
        finally:
            client.deadline = None
        if self.too_few and not self.failed:
            needed = client.settings.min_replica_size
            self.drop(
                f"{self.contributors} replicas are training, and min_replica_size is {needed}"
            )
        try:
            verdict = client.vote(deadline or self._vote_deadline(), self._proved)
        except TimeoutError:
            if deadline is not None:
                self.close(False)
                raise
            assert client.rank.verdict is not None
            verdict = client.rank.verdict
        with client.link as rank:
            if rank.finish_step(stepped, all_skip):
                return None
        return (rank.fault or verdict.fault).cause if verdict.fault else self._resignation

    def _vote_deadline(self) -> float:
        return time.monotonic() + self._client.settings.timeout_s

    def close(self, committed: bool) -> None:
        self.committed = committed
        self._client.telemetry.end_range(self._range)


def _allreduce_options(name: str) -> Any:
    options = torch.distributed.AllreduceOptions()
    options.reduceOp = getattr(ReduceOp, "SUM" if name == "AVG" else name)
    return options


_OPTIONS = {name: _allreduce_options(name) for name in reduction.OPERATIONS}
