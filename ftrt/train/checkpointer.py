"""Checkpoints on disk, for when every replica dies: when one is due, and who writes it."""

import importlib
import logging
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from ftrt import _args
from ftrt.ckpt.disk.claim import RENEW_S, Claim, Holder
from ftrt.ckpt.disk.directory import CheckpointDirectory
from ftrt.ckpt.disk.roll_call import RollCall
from ftrt.ckpt.disk.storage import Source
from ftrt.coord.messages import Train
from ftrt.coord.version import Version, digest
from ftrt.errors import ConfigError
from ftrt.train.core import compare
from ftrt.train.core.connect import job_name
from ftrt.train.core.interface import Participant, Stage, runtime_of
from ftrt.train.core.sigterm import Handler, sigterm
from ftrt.train.manager import Manager
from ftrt.train.saving.overdue import OverdueWatch
from ftrt.train.saving.resume import Resumer
from ftrt.train.saving.writer import Writer

logger = logging.getLogger("ftrt")

T = TypeVar("T")

_WATCHERS = 3
"""So many replicas keep the directory marked as in use, and watch for overdue checkpoints."""
_POLL_S = 0.05

_Period = tuple[int, str]
"""An interval of `every` steps, and a quorum. A checkpoint can fall due only as either changes."""


@dataclass
class _Audit:
    """One that the coming round will hold."""

    version: Version
    period: _Period
    passed: bool = False
    over: threading.Event = field(default_factory=threading.Event)


class Checkpointer(Participant):
    """Saves the manager's registered state every `every` committed steps, and resumes from it.

    Every rank of every replica makes one, before the first step, on a directory that all share.
    The replica that has trained longest writes, in the background, once the replicas' parameters
    have been compared. The newest `keep` checkpoints stay.
    """

    stage = Stage.CHECKPOINT

    def __init__(
        self,
        manager: Manager,
        directory: str | os.PathLike[str],
        every: int,
        keep: int = 3,
        *,
        allow_pickle: bool = False,
    ) -> None:
        self._every, keep = _args.whole("every", every, 1), _args.whole("keep", keep, 1)
        if runtime_of(manager, "Checkpointer").attempt is not None:
            raise ConfigError("make the Checkpointer before the first step, so that it can resume")
        runtime = self._runtime = manager.ftrt_runtime
        self._rank, self._ranks = runtime.client.rank, runtime.ranks
        place = self._directory = CheckpointDirectory(directory, runtime.settings.timeout_s)
        # Now, because it is slow, and fails once the interpreter is exiting.
        importlib.import_module("torch.distributed.checkpoint")

        self._audited: _Period | None = None
        self._audit: _Audit | None = None
        self._resumed: Version | None = None
        self._saves: Counter[tuple[int, int]] = Counter()
        """How often the script has called `save()` at the present version."""
        self._as_saved: tuple[Version, dict[str, object]] | None = None
        self._job = job_name()
        leads = self._ranks.index == 0
        self._claim = Claim(place.storage, self._holder, self._watches) if leads else None
        self._resumer = Resumer(manager, place, self._claim, allow_pickle)
        self._writer = Writer(manager, place, self._claim, keep, allow_pickle)
        self._overdue = OverdueWatch(runtime, place, self._every)
        runtime.add(self)

    def save(self) -> None:
        """Between steps, in every rank: write this step, and return once it is stored.

        Of the replicas that call it, one writes. If that one fails or dies, the next does.
        """
        runtime = self._runtime
        if sigterm.in_handler:  # the step may be half applied
            logger.warning("%s: save() in a SIGTERM handler is left to the drain", runtime.name)
            return
        if runtime.closed:
            raise ConfigError("the Manager has shut down: call save() before that")
        apart = any(participant.trains_apart for participant in runtime.participants)
        if runtime.open_attempt is not None and not (runtime.past_end_of_data or apart):
            raise ConfigError("call save() between steps, after the optimizer's step()")
        step = runtime.current_step()
        if not all(self._ranks.gather(self._rank.valid)):
            logger.warning("%s: save() wrote nothing: this replica needs a heal", runtime.name)
            return
        self._write_now(step)
        if not apart:
            self._as_saved = self._rank.version, self._digests()

    def _write_now(self, step: int) -> None:
        runtime = self._runtime
        self._end_audit()
        identity, roster = self._rank.version.identity, self._rank.roster
        self._saves = Counter({identity: self._saves[identity] + 1})
        tag = digest(identity, roster.id if roster else runtime.key, self._saves[identity])
        call = self._roll_call(tag)
        failure = "the replicas that the audit found right did not write it"
        for key in self._attend(call):
            if key != runtime.key:
                self._in_rank_0(lambda: call.await_writer(key))  # noqa: B023 (called at once)
            elif problem := self._write_for(call):
                failure = problem
            else:
                return
            if self._in_rank_0(lambda: call.stored):
                return
        if not self._in_rank_0(lambda: call.stored):
            location = self._directory.location
            raise OSError(f"no checkpoint of step {step} was written to {location}: {failure}")

    def _write_for(self, call: RollCall) -> str | None:
        """Write while other replicas wait. Returns what went wrong, if anything did."""
        writer, leads = self._writer, self._ranks.index == 0
        writer.snapshot(call.source)
        writer.start()
        while not all(self._ranks.gather(writer.wait(RENEW_S))):
            if leads:
                call.testify()
        failure = next(filter(None, self._ranks.gather(writer.failure)), None)
        if failure is None and not self._in_rank_0(self._has_this_step):
            failure = "the ranks do not share this directory"
        if failure is not None and leads:
            call.decline()
        return failure

    def _digests(self) -> dict[str, object]:
        return dict(compare.digests(self._runtime.registry.save()))

    def _warn_of_changes_since_save(self) -> None:
        """A resumed script starts with the next step, so it never makes them."""
        saved, self._as_saved = self._as_saved, None
        if saved is None or saved[0] is not self._rank.version:
            return
        if changed := [key for key, now in self._digests().items() if saved[1].get(key) != now]:
            logger.warning(
                "%s: %s changed after save() and before the next step, so a job that resumes from "
                "step %d misses that change: call save() last",
                *(self._runtime.name, changed, saved[0].step),
            )

    # What the runtime calls. All ranks of a replica decide alike: save hooks may hold collectives.

    def at_start(self) -> None:
        try:
            if self._resumer.resume():
                self._resumed = self._rank.version
        except Exception as error:
            self._runtime.give_up(error)

    def at_resume(self) -> None:
        self.at_start()

    def at_boundary(self) -> None:
        runtime, step = self._runtime, self._rank.version.step
        self._warn_of_changes_since_save()
        if runtime.attempt is None or not runtime.attempt.committed:
            return
        self._end_audit()
        if self._ranks.index == 0 and self._watches():
            self._overdue.at_step(step)
        if (period := self._period()) == self._audited:
            return
        order = self._order()
        writes = order[0] == runtime.key or self._stands_in(order.index(runtime.key))
        if step < self._every:
            self._audited = period
        elif len(order) == 1 or not runtime.request_audit():
            self._audited = period
            if writes and self._is_due():
                self._writer.snapshot(Source(tag=self._rank.version.history))
                self._writer.start()
        elif isinstance(self._rank.answer, Train) and self._rank.answer.unchecked:
            self._audited = period  # the lighthouse is away
            self._snapshot_if_chosen()
            self._writer.start()
        else:
            audit = self._audit = _Audit(self._rank.version, period)
            if writes and self._is_due():
                self._writer.snapshot(Source(tag=audit.version.history))
                self._writer.start(lambda: self._passes(audit))
        if writes:
            self._writer.reserve()
        else:
            self._writer.release()

    def at_exit(self) -> None:
        """No round follows the last step. It is written in `close`, when nobody waits for us."""
        runtime, rank = self._runtime, self._rank
        if self._audit is not None and runtime.open_attempt is not None:
            runtime.client.link.wait(lambda: rank.answer or rank.ended, runtime.settings.timeout_s)
        self._end_audit()
        last = runtime.attempt
        if last is None or not (last.committed or runtime.past_end_of_data) or not rank.valid:
            return
        if self._period() == self._audited or rank.version is self._resumed:
            return
        if rank.version.step >= self._every and not _may_be_exiting_on_a_signal():
            try:
                self._snapshot_if_chosen()
            except RuntimeError as error:  # another rank has left without taking part
                logger.error("%s: no checkpoint of the last step: %s", runtime.name, error)

    def at_drain(self, saves: bool) -> None:
        self._end_audit()
        self._writer.wait()
        version = self._rank.version
        if version.step and version is not self._resumed:
            call = self._roll_call(version.history)
            if not saves:  # the others may be draining too, and the last one needs an audit
                self._in_rank_0(call.testify)
            elif self._runtime.key in self._attend(call):
                self._writer.snapshot(call.source)
                self._writer.finish()

    def at_halt(self) -> None:
        version = self._rank.version
        if version.step and version is not self._resumed:
            try:
                self._write_now(version.step)
            except OSError as error:  # the error that halts the job matters more
                logger.error("%s: %s", self._runtime.name, error)

    def at_timeout(self) -> None:
        self._end_audit()
        self._writer.wait()
        if self._in_rank_0(self._is_ahead_of_storage):
            self.at_halt()

    def close(self) -> None:
        try:
            self._end_audit()
            self._writer.finish()
            self._writer.release()
        finally:
            if self._claim is not None:
                self._claim.release()

    # When, and who.

    def _period(self) -> _Period:
        roster = self._rank.roster
        return self._rank.version.step // self._every, roster.id if roster else ""

    def _order(self) -> list[str]:
        """Who writes. The senior comes first, so a replica that keeps crashing never does."""
        if (roster := self._rank.roster) is None:
            return [self._runtime.key]
        keys, senior = roster.keys, roster.senior
        return [keys[senior], *keys[:senior], *keys[senior + 1 :]]

    def _watches(self) -> bool:
        return self._runtime.key in self._order()[:_WATCHERS]

    def _stands_in(self, place: int) -> bool:
        """The usual writer may train well and yet be unable to write, as on a bad mount."""
        if place >= _WATCHERS:
            return False
        called = self._overdue.calls_on(place, self._rank.version.step)
        topic, timeout_s = f"stand-in/{self._rank.turn}", self._runtime.settings.timeout_s
        try:
            return any(self._ranks.gather(called, topic, timeout_s))
        except TimeoutError:  # a rank that gave up on the verdict has not committed, and never asks
            return False

    def _holder(self) -> Holder:
        step = self._rank.version.step if self._rank.roster else None
        return Holder(self._job, *self._runtime.client.link.server, self._runtime.name, step)

    def _is_due(self) -> bool:
        """Between multiples of `every`, if the last writer died or failed its audit."""
        interval, past = divmod(self._rank.version.step, self._every)
        return not past or self._in_rank_0(self._newest) // self._every < interval

    def _newest(self) -> int:
        steps, step = [self._writer.writing_step], self._rank.version.step
        try:
            steps += [saved.step for saved in self._directory.look().checkpoints]
        except OSError as error:
            logger.debug("%s: cannot list the checkpoints: %s", self._runtime.name, error)
        return max((found for found in steps if found <= step), default=0)

    def _is_ahead_of_storage(self) -> bool:
        try:
            return all(s.step < self._rank.version.step for s in self._directory.checkpoints())
        except OSError:  # the write says what is wrong
            return True

    def _has_this_step(self) -> bool:
        return self._rank.version.step in {saved.step for saved in self._directory.checkpoints()}

    def _in_rank_0(self, function: Callable[[], T]) -> T:
        result: T = self._ranks.gather(function() if self._ranks.index == 0 else None)[0]
        return result

    # The audit: by the lighthouse if a round follows, and otherwise by a roll call.

    def _passes(self, audit: _Audit) -> bool:
        """In the background. A heal, even to the same step, makes another version object."""
        while not audit.over.is_set():
            if self._rank.checked is audit.version:
                return True
            audit.over.wait(_POLL_S)
        return audit.passed

    def _end_audit(self) -> None:
        """One that has not passed is asked for again at the next step."""
        audit, self._audit = self._audit, None
        if audit is not None:
            if self._rank.checked is audit.version:
                audit.passed, self._audited = True, audit.period
            audit.over.set()

    def _snapshot_if_chosen(self) -> None:
        if self._is_due():
            call = self._roll_call(self._rank.version.history)
            if self._attend(call)[:1] == [self._runtime.key]:
                self._writer.snapshot(call.source)

    def _roll_call(self, tag: int) -> RollCall:
        runtime, order = self._runtime, self._order()
        fingerprint = digest(self._ranks.gather(runtime.fingerprint())) if len(order) > 1 else 0
        step = self._rank.version.step
        return RollCall(self._directory, step, tag, order, runtime.key, fingerprint)

    def _attend(self, call: RollCall) -> list[str]:
        """Who may write, unless one has. Only rank 0's `call` learns more."""

        def attend() -> list[str]:
            call.attend()
            if call.disputed:
                right = call.confirmed or self._runtime.key not in call.writers
                logger.warning(
                    "%s: at step %d the replicas' parameters differ, so the checkpoint %s",
                    *(self._runtime.name, self._rank.version.step),
                    "is left to those that agree" if right else "may be wrong",
                )
            return [] if call.stored else call.writers

        return self._in_rank_0(attend)


def _may_be_exiting_on_a_signal() -> bool:
    """A handler's `sys.exit()` looks clean, but can land in the middle of an optimizer's step."""
    if sys.exception() is None and threading.main_thread().is_alive():
        return False  # the script itself is closing the manager
    # ftrt's own handler holds the script's exit back until the step is over.
    handlers = (h for h in map(signal.getsignal, signal.valid_signals()) if type(h) is not Handler)
    return any(callable(h) and h is not signal.default_int_handler for h in handlers)
